"""Other engines doing the plain loop's aggregation. See docs/peers.md.

Each takes the arguments KAFKA REDIS NAME SECONDS, reads the topic NAME-events, stores its state every SECONDS if it
has a choice, keeps its files in the working directory, and stops on SIGTERM. It sends reports to NAME-sums:

    {"part": "any name", "events": 1000, "arms": [["exp-1", "control", [the plain loop's 14 sums]]]}

A report replaces the earlier ones of its part, and the parts add up.
"""
