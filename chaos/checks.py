"""The guarantees, as checks on what a run left behind. Each yields its violations."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from chaos.recount import Recount

Entry = dict[str, Any]  # of the audit log
LONGEST_TAKEOVER = 15.0  # seconds, like the next
_STALE_AFTER = 5 + 0.5  # what `current` promises, and the time from a look to a request's arrival
_DELIVERED = ("abort", "hold", "resume", "advance", "complete", "warn")


@dataclass
class Outcome:
    expected: Recount
    status: dict[str, Any]
    log: list[Entry]
    archive: list[Entry]
    deliveries: dict[str, list[Entry]]  # by receiver, with repeats
    harmful: list[str]
    flags_on: set[str]
    flag_commands: list[tuple[float, str, str]]  # when, which, and to whose flag
    acknowledged: dict[str, list[tuple[float, float]]]  # for each ramp: an exposure's time, and when Kafka had it
    blind: list[tuple[float, float]]  # when no event could have been counted
    takeovers: list[float]


def _seconds(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def events_count_once(outcome: Outcome) -> Iterator[str]:
    expected, status = outcome.expected, outcome.status
    for key, count in (("read", expected.read), ("duplicates", expected.duplicates), ("rejected", 0)):
        if status["events"][key] != count:
            yield f"events.{key} is {status['events'][key]:,} and should be {count:,}"
    for (name, variant), arm in expected.arms.items():
        reported = status["experiments"][name]
        if reported["units"][variant] != arm.units:
            yield f"{name} has {reported['units'][variant]:,} units in {variant} and should have {arm.units:,}"
        for metric, mean in arm.means.items():
            found = reported["metrics"][metric][variant]["mean"]
            if found is None or not math.isclose(found, mean, rel_tol=1e-9):
                yield f"{metric} of {name} in {variant} is {found} and should be {mean}"


def harm_is_aborted_once(outcome: Outcome) -> Iterator[str]:
    aborts = Counter(each["experiment"] for each in outcome.log if each["action"] == "abort")
    for name in outcome.harmful:
        if aborts[name] != 1:
            yield f"{name} was aborted {aborts[name]} times"
        if (state := outcome.status["experiments"][name]["state"]) != "aborted":
            yield f"{name} is {state}"
        if name in outcome.flags_on:
            yield f"the flag of {name} is on"
        if others := {command for _, command, key in outcome.flag_commands if key == name} - {"switch_off"}:
            yield f"the flag of {name} was told to {others.pop()}"


def decisions_are_made_once(outcome: Outcome) -> Iterator[str]:
    yield from (f"{each} is logged {n} times" for each, n in Counter(e["id"] for e in outcome.log).items() if n > 1)
    advances = Counter((each["experiment"], each["stage"]) for each in outcome.log if each["action"] == "advance")
    yield from (f"{name} began stage {stage} {n} times" for (name, stage), n in advances.items() if n > 1)
    held = set()
    for entry in (each for each in outcome.log if each["action"] in ("hold", "resume")):
        concern = (entry["experiment"], entry["cause"], entry["metric"])
        if (concern in held) == (entry["action"] == "hold"):
            yield f"{entry['experiment']} has a {entry['action']} too many for {entry['cause']}: {entry['id']}"
        (held.add if entry["action"] == "hold" else held.discard)(concern)


def decisions_are_delivered(outcome: Outcome) -> Iterator[str]:
    owed = [each for each in outcome.log if each["action"] in _DELIVERED]
    copies = {f"the receiver {name}": (owed, got) for name, got in outcome.deliveries.items()}
    for holder, (wanted, got) in (copies | {"the decisions topic": (outcome.log, outcome.archive)}).items():
        logged, ids = {each["id"]: each for each in wanted}, {each["id"] for each in got}
        yield from (f"{holder} lacks {_named(each)}" for each in wanted if each["id"] not in ids)
        for each in got:
            if each["id"] not in logged:
                yield f"{holder} has {_named(each)}, which the log lacks"
            elif any(logged[each["id"]][key] != value for key, value in each.items()):
                yield f"{holder} has another version of {_named(each)}"


def _named(entry: Entry) -> str:
    return f"the {entry['action']} of {entry['experiment']} at {entry['ts']} ({entry['cause']}, {entry['id']})"


def no_false_alarm(outcome: Outcome) -> Iterator[str]:
    for entry in outcome.log:
        if entry["cause"] == "srm" or (entry["action"] == "abort" and entry["experiment"] not in outcome.harmful):
            yield f"{_named(entry)}: {entry['reason']}"


def no_advance_on_stale_data(outcome: Outcome) -> Iterator[str]:
    """A step must have seen every unit that Kafka had some seconds earlier, and none is taken while blind."""
    steps = [(time, name) for time, command, name in outcome.flag_commands if command == "set_split"]
    if not steps:
        yield "no ramp ever advanced"
    starts: dict[str, float] = {}
    for entry in outcome.log:
        name, time = entry["experiment"], _seconds(entry["ts"])
        if entry["action"] == "advance" and "start" in entry["details"]:
            starts[name] = _seconds(entry["details"]["start"])
        elif entry["action"] == "request":
            steps.append((time, name))
            start, seen = starts.get(name, 0), sum(entry["units"].values())
            known = sum(ts > start and at < time - _STALE_AFTER for ts, at in outcome.acknowledged[name])
            if seen < known:
                yield f"{_named(entry)} saw {seen:,} units, when Kafka had long had {known:,}"
    for time, name in steps:
        for began, ended in outcome.blind:
            if began + _STALE_AFTER < time < ended:
                yield f"{name} stepped {time - began:.1f} s into an outage"


def takeovers_are_quick(outcome: Outcome) -> Iterator[str]:
    return (f"a takeover took {each:.1f} s" for each in outcome.takeovers if each > LONGEST_TAKEOVER)


CHECKS: dict[str, Callable[[Outcome], Iterator[str]]] = {
    "No event is lost or counted twice": events_count_once,
    "Harm is aborted once, and its flag stays off": harm_is_aborted_once,
    "No decision is made twice": decisions_are_made_once,
    "Receivers and the archive agree with the log": decisions_are_delivered,
    "No false abort or mismatch": no_false_alarm,
    "No advance on stale data": no_advance_on_stale_data,
    f"A dead worker's shards are judged within {LONGEST_TAKEOVER:g} s": takeovers_are_quick,
}
