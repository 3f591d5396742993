"""The status document, for a terminal. Names are users' text, so nothing is read as markup."""

from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from monitor.gate import Gate
from monitor.metrics import Metric
from monitor.plan import Plan
from monitor.quantities import in_words
from monitor.reasons import number
from monitor.status import Status
from rampguard.terminal import plain

MOST_TABLES = 20
_STATE_STYLES = {
    "aborted": "bold red",
    "held": "bold yellow",
    "waiting": "dim",
    "running": "green",
    "completed": "blue",
}
_ACTION_STYLES = {"abort": "bold red", "hold": "bold yellow", "warn": "yellow"}


def describe_decision(decision: dict[str, Any], with_name: bool = False) -> Text:
    name = f" {plain(decision['experiment'])}" if with_name else ""
    return Text.assemble(
        (decision["ts"][:19].replace("T", " ") + " ", "dim"),
        (decision["action"].upper() + name, _ACTION_STYLES.get(decision["action"], "bold")),
        f" after {sum(decision['units'].values()):,} units: {plain(decision['reason'])}",
    )


def print_summary(console: Console, plan: Plan, status: Status, with_decisions: bool = True) -> None:
    """Worst first. In a long plan, an experiment with nothing to report gets one line."""
    order = list(_STATE_STYLES)
    experiments = sorted(status["experiments"].items(), key=lambda each: order.index(each[1]["state"]))
    for name, experiment in experiments:
        units = ", ".join(f"{plain(arm)} {count:,}" for arm, count in experiment["units"].items())
        state = (experiment["state"], _STATE_STYLES[experiment["state"]])
        console.print(Text.assemble((plain(name), "bold"), "  ", state, f"  stage {experiment['stage']}  {units}"))
        if len(experiments) > MOST_TABLES and experiment["state"] not in ("aborted", "held"):
            continue
        lines = [describe_decision(each) for each in experiment["decisions"]] if with_decisions else []
        lines += [Text(plain(note), "yellow") for note in _notes(plan, name, experiment)]
        if any(experiment["units"].values()) and experiment["gate"] and experiment["gate"]["verdict"] != "closed":
            lines.append(_describe_gate(experiment["gate"]))
        for line in lines:
            console.print(Padding.indent(line, 2))
        if any(experiment["units"].values()) and experiment["metrics"]:
            console.print(Padding.indent(_metrics_table(experiment["metrics"]), 2))
        console.print()

    events = status["events"]
    counts = f"{events['read']:,} events read, {events['rejected']:,} rejected, {events['duplicates']:,} duplicates"
    console.print(counts + (f", {events['excluded']:,} excluded" if events["excluded"] else ""))


def _describe_gate(gate: Gate) -> Text:
    units, seconds = gate["units_needed"], gate["seconds_needed"]
    needs = [f"{units:,} more units"] if units else []
    needs += [in_words(seconds) if units else f"{in_words(seconds)} more"] if seconds else []
    outlook = f" It needs about {' and '.join(needs)}." if needs else ""
    verdict = (f"Gate {gate['verdict']}", "green" if gate["verdict"] == "open" else "bold")
    return Text.assemble(verdict, f": {plain(gate['reason'])}{outlook}")


def _notes(plan: Plan, name: str, experiment: dict[str, Any]) -> list[str]:
    notes = []
    if strays := experiment["unknown_variant_exposures"]:
        notes.append(f"{strays:,} exposures name a variant other than {', '.join(plan.experiments[name].arms)}.")
    if mixed := experiment["contaminated_units"]:
        notes.append(f"{mixed:,} units saw more than one variant, and count in their first.")
    if any(experiment["excluded_units"].values()):
        counts = ", ".join(f"{arm} {count:,}" for arm, count in experiment["excluded_units"].items())
        notes.append(f"Units excluded by the rate limit: {counts}.")
    if not any(experiment["units"].values()):
        return [*notes, f"No exposure enrolled a unit in this stage of {name}."]
    for metric, arms in experiment["metrics"].items():
        if lacking := _lacking_event(plan.metrics[metric], {arm["mean"] for arm in arms.values()}):
            notes.append(f"{metric}: no {lacking} followed an exposure.")
    return notes


def _lacking_event(metric: Metric, means: set[float | None]) -> str | None:
    """The event whose absence explains that no arm has a level. An OEC's parts speak for themselves."""
    if any(means) or metric.parts or (metric.q and 0 in means):
        return None
    part = (metric.numerator if 0 in means else metric.denominator) or metric
    with_value = " with a value" if part.kind in ("sum", "quantile") else ""
    properties = ", ".join(metric.where | part.where)
    return f"{part.event!r} event{with_value}{f' that passes the filter on {properties}' if properties else ''}"


def _metrics_table(metrics: dict[str, dict[str, Any]]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ("metric", "variant", "mean", "lift", "interval"):
        table.add_column(heading, justify="right" if heading in ("mean", "lift") else "left", overflow="fold")
    for metric, arms in metrics.items():
        for row, (arm, values) in enumerate(arms.items()):
            mean, lift, interval = values["mean"], values.get("lift"), values.get("interval")
            table.add_row(
                Text("" if row else plain(metric)),
                Text(plain(arm)),
                "" if mean is None else number(mean),
                "" if lift is None else f"{lift:+.1%}",
                f"{interval[0]:+.1%} to {interval[1]:+.1%}"
                if interval
                else "not known yet"
                if "lift" in values
                else "",
            )
            for part, share in values.get("parts", {}).items():
                table.add_row("", Text(f"  {plain(part)}"), "" if share is None else number(share), style="dim")
    return table
