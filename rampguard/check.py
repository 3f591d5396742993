"""`rampguard check`: validate a plan, and say what it will and will not do."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import starmap

from alerts.pages import some_of
from monitor.metrics import PER_UNIT_KINDS, Condition, Metric, Part
from monitor.plan import Experiment, Plan
from monitor.quantities import ALWAYS, in_words, iso
from monitor.receivers import Action, Receiver
from monitor.schedule import schedule, split_in_words
from rampguard.inputs import load_plan


def caveats(plan: Plan) -> Iterator[str]:
    """What is valid but may surprise."""
    for name, experiment in plan.experiments.items():
        if not experiment.guardrails:
            yield f"{name} has no guardrails, so only its sample ratio is watched"
        later = list(enumerate(experiment.ramp))[experiment.start_stage + 1 :]
        if not experiment.flag and (untimed := [str(number) for number, stage in later if not stage.at]):
            yield f"{name} has no `flag`, so stage {', '.join(untimed)} starts only when you report its split"
        if experiment.start_stage and not (experiment.since or experiment.ramp[experiment.start_stage].at):
            yield f"{name} has `start_stage` but no `since`, so exposures of earlier stages will look like a mismatch"
    yield from _routing_caveats(plan)


def _takers(plan: Plan, action: Action, experiment: Experiment) -> dict[str, Receiver]:
    return {name: receiver for name, receiver in plan.receivers.items() if receiver.wants(action, experiment.owner)}


def _routing_caveats(plan: Plan) -> Iterator[str]:
    takers = {name: _takers(plan, "abort", experiment).values() for name, experiment in plan.experiments.items()}
    if not any(takers.values()):
        yield "no receiver takes aborts, so they would page nobody and show only on /metrics and /api/v1/status"
    elif unpaged := [name for name, receivers in takers.items() if not any(each.is_pager for each in receivers)]:
        yield f"aborts of {some_of(unpaged)} would page nobody: no alertmanager or pagerduty receiver takes them"
    owners = {experiment.owner for experiment in plan.experiments.values()}
    for name, receiver in plan.receivers.items():
        if unknown := [owner for owner in receiver.owners or () if owner not in owners]:
            yield f"receiver {name} lists owners that no experiment has: {some_of(unknown)}"


def _condition(name: str, condition: Condition) -> str:
    words = {"in": "is", "not": "is not", "contains": "contains", "min": "is at least", "max": "is at most"}
    tests = []
    for key, given in condition.model_dump(by_alias=True, exclude_defaults=True).items():
        shown = " or ".join(each or "missing" for each in given) if isinstance(given, list) else f"{given:,.15g}"
        tests.append(f"{words[key]} {shown}")
    return f"{name} {' and '.join(tests)}"


def _definition(metric: Metric | Part) -> str:
    if isinstance(metric, Part) or metric.kind in PER_UNIT_KINDS:
        text = {"conversion": "units with {}", "count": "{} events", "sum": "value of {}"}[metric.kind].format(
            metric.event
        )
        if isinstance(metric, Metric):
            text = f"share of {text}" if metric.kind == "conversion" else f"{text} per unit"
    elif metric.numerator and metric.denominator:
        text = f"({_definition(metric.numerator)}) / ({_definition(metric.denominator)})"
    elif metric.q:
        text = f"p{100 * metric.q:g} of the values of {metric.event}"
    else:
        text = " + ".join(f"{weight:g} * {part}" for part, weight in metric.parts.items()).replace("+ -", "- ")
    return text + (" where " + " and ".join(starmap(_condition, metric.where.items())) if metric.where else "")


def _metrics(plan: Plan) -> Iterator[str]:
    for name, metric in plan.metrics.items():
        window = f", within {in_words(metric.window.total_seconds())} of exposure" if metric.window else ""
        cap = f"a cap of {metric.cap:,.15g}" if isinstance(metric.cap, float) else "an automatic cap"
        yield f"{name}: {_definition(metric)}{window}{f', tested with {cap}' if metric.cap else ''}"
    for each in plan.exclude.where.items():
        yield f"leaves out events where {_condition(*each)}"
    if rate := plan.exclude.rate:
        yield f"leaves out units with over {rate[0]:,} metric events in {in_words(rate[1].total_seconds())}"


def _rules(plan: Plan, name: str, experiment: Experiment) -> Iterator[str]:
    for metric, guardrail in experiment.guardrails.items():
        direction, past = ("falls", "below") if plan.metrics[metric].better == "higher" else ("rises", "above")
        margin = f" by more than {100 * guardrail.tolerance:g}%" if guardrail.tolerance else ""
        limit = "" if guardrail.limit is None else f", or is {past} {guardrail.limit:,.15g}"
        yield f"aborts if {metric} {direction}{margin}{limit}"
    yield from (f"holds if {metric} moves either way" for metric in experiment.invariants)
    mismatch = f"{experiment.on_srm}s on a sample ratio mismatch"
    yield mismatch + (f", and looks for its cause in {', '.join(plan.segments)}" if plan.segments else "")
    proven = ", ".join(metric for metric, guardrail in experiment.guardrails.items() if guardrail.tolerance)
    for position, period in enumerate(schedule(experiment)):
        number = period.number
        if position and not period.is_dated:
            when = "when the gate before it opens" + " and a person approves" * experiment.ramp[number].approval
        else:
            when = f"from {'the first event' if period.start == ALWAYS else iso(period.start)}"
        yield f"stage {number} {when}: {split_in_words(period.split)}"
        if period.treatments(experiment.control) and (proven or experiment.gate == "soak"):
            hold = in_words(plan.least_hold(experiment, number, period.is_change).total_seconds())
            proof = "if nothing holds it, without proof" if experiment.gate == "soak" else f"with proof for {proven}"
            yield f"  its gate opens after {hold}, {proof}"
    if experiment.flag and experiment.moves_flag:
        yield f"moves the flag {experiment.flag.key_for(name)} in {plan.flag_service_of(name)}"
    if experiment.advance_during:
        yield f"advances only on {experiment.advance_during.in_words()}"
    if experiment.mode == "observe":
        yield "only observes: it moves no flag, and sends webhooks no abort"
    for action in ("abort", "hold"):
        if takers := _takers(plan, action, experiment):
            yield f"sends {action}s to {', '.join(takers)}"


def run(arguments: Namespace) -> int:
    plan = load_plan(arguments.plan)
    print(f"{arguments.plan} is valid.")
    if definitions := list(_metrics(plan)):
        print("\nmetrics", *definitions, sep="\n  ")
    for name, experiment in plan.experiments.items():
        print(f"\n{name} (alpha {experiment.alpha:g})", *_rules(plan, name, experiment), sep="\n  ")
    if notes := list(caveats(plan)):
        print("", *(f"Note: {note}." for note in notes), sep="\n")
    if arguments.live:
        from rampguard.check_live import check_flags  # the HTTP client is slow to import

        return 0 if check_flags(plan, arguments.plan.parent) else 1
    return 0
