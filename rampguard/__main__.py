from rampguard.cli import main

main()
