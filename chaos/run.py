"""`make chaos`: inject faults into a deployment under load, then check its guarantees. Exits with 1 on a violation."""

import argparse
import shutil
import signal
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import median

from chaos.checks import CHECKS
from chaos.faults import FAULTS, USUAL, Injection, is_fair_takeover, schedule
from chaos.trial import Trial, run_trial

_VIOLATIONS_SHOWN = 8


def _spread(seconds: list[float]) -> str:
    return f"{median(seconds):.1f} / {max(seconds):.1f}" if seconds else ""


def _print_table(injections: list[Injection]) -> None:
    row = "{:<20}{:>10}{:>13}{:>14}{:>14}".format
    print(f"\n{row('Fault', 'Injected', 'Overlapping', 'Takeover', 'Recovery')}")
    for name in [*FAULTS, "all"]:
        if own := [it for it in injections if name in (it.fault, "all") and it.recovery is not None]:
            takeovers = _spread([it.takeover for it in own if is_fair_takeover(it)])
            overlapping = sum(bool(it.beside) for it in own)
            print(row(name, len(own), overlapping, takeovers, _spread([it.recovery for it in own])))
    print("Times are the median and the worst, in seconds.\n")


def report(trial: Trial) -> bool:
    """Whether every guarantee held."""
    outcome = trial.outcome
    made = Counter(f"{each['action']} ({each['cause']})" for each in outcome.log if each["action"] != "reload")
    print(f"Events: {outcome.expected.read:,}, with {outcome.expected.duplicates:,} duplicates")
    print(f"Decisions: {', '.join(f'{count:,} {kind}' for kind, count in sorted(made.items()))}")
    for words, count in Counter(trial.exits).items():
        print(f"Workers that exited and were started again: {count}, with: {words[:300]}")
    print()
    results = {"Every fault heals by itself": trial.stuck} | {
        name: list(each(outcome)) for name, each in CHECKS.items()
    }
    for name, violations in results.items():
        print(f"FAILED  {name}: {len(violations):,}" if violations else f"ok      {name}")
        for violation in violations[:_VIOLATIONS_SHOWN]:
            print(f"          {violation}")
    return not any(results.values())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m chaos.run", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=8 * len(USUAL), help="of faults (default: %(default)s)")
    kinds = f"any of {', '.join(FAULTS)} (default: all but the last)"
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=USUAL, metavar="FAULT", help=kinds)
    options = parser.parse_args()
    if options.count < 1:
        parser.error("--count must be at least 1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers and workers are stopped too

    episodes = schedule(options.seed, options.count, options.faults)
    folder = Path(tempfile.mkdtemp(prefix="rampguard-chaos-"))
    print(f"Seed {options.seed}, {options.count} faults. The logs are in {folder}, and stay if the run fails.")
    trial = run_trial(folder, options.seed, episodes, partial(print, flush=True))
    _print_table([it for episode in episodes for it in episode])
    if not report(trial):
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
