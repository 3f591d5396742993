"""`rampguard check`: validate a plan, and say what it will and will not do."""

from argparse import Namespace
from collections.abc import Iterator

from monitor.plan import Plan
from monitor.quantities import ALWAYS, iso
from rampguard.inputs import load_plan


def caveats(plan: Plan) -> Iterator[str]:
    """What is valid but may surprise."""
    for name, experiment in plan.experiments.items():
        if not experiment.guardrails:
            yield f"{name} has no guardrails, so only its sample ratio is watched"
        later = list(enumerate(experiment.ramp))[experiment.start_stage + 1 :]
        if untimed := [str(number) for number, stage in later if not stage.at]:
            yield f"{name}: stage {', '.join(untimed)} has no `at` and will not start; rampguard moves no flag up"
    if not any(receiver.wants("abort") for receiver in plan.receivers.values()):
        yield "no receiver takes aborts, so they will show only on /metrics and /api/v1/status"


def run(arguments: Namespace) -> int:
    plan = load_plan(arguments.plan)
    print(f"{arguments.plan} is valid.")
    for name, experiment in plan.experiments.items():
        print(f"\n{name} (alpha {experiment.alpha:g})")
        for metric, guardrail in experiment.guardrails.items():
            direction = "falls" if plan.metrics[metric].better == "higher" else "rises"
            margin = f" by more than {100 * guardrail.tolerance:g}%" if guardrail.tolerance else ""
            print(f"  aborts if {metric} {direction}{margin}")
        for number, (start, _) in experiment.schedule().items():
            when = "the first event" if start == ALWAYS else iso(start)
            print(f"  stage {number} from {when}: {experiment.ramp[number].split_in_words()}")
    if notes := list(caveats(plan)):
        print("", *(f"Note: {note}." for note in notes), sep="\n")
    return 0
