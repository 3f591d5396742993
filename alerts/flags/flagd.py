"""The flagd definition that rampguard serves itself, for teams with no flag service."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from alerts.flags.switch import Change, Finding
from monitor.flag_news import remaining_split
from monitor.flags import FINEST_SHARE, NOT_ENROLLED, Flag, FlagState, Split
from monitor.plan import Experiment
from monitor.situation import Situation

_BUCKETS = round(100 / FINEST_SHARE)


class ServedSwitch:
    """There is nobody to call: the definition follows from the log, so a change is made once it is recorded."""

    read_gap = 0.0

    async def read(self) -> None: ...

    async def set_split(self, split: Split, change: Change) -> None: ...

    async def switch_off(self, change: Change) -> None: ...

    async def switch_on(self, change: Change) -> None: ...

    async def probe(self) -> list[Finding]:
        return []


def served_state(at: Situation) -> FlagState:
    standing = at.standing
    split = remaining_split(at, at.period.split) if standing.aborts else at.period.split
    watched_until = (
        next(d.time for d in reversed(standing.decisions) if d.cause == "retired") if standing.is_retired else at.now
    )
    has_begun = at.period.start <= watched_until or at.period.is_change
    return FlagState(
        bool(split) and has_begun and not standing.is_flag_off,
        {arm: share for arm, share in (split or {}).items() if share},
    )


def flagd_definition(flags: Mapping[str, tuple[Experiment, FlagState]]) -> dict[str, Any]:
    """`flags` is by the experiment's name."""
    definitions = {}
    for name, (experiment, state) in flags.items():
        flag = experiment.flag or Flag()
        # Never DISABLED: that gives each caller its own default, which need not be the control.
        definition = {"state": "ENABLED", "variants": _values(experiment, flag), "defaultVariant": NOT_ENROLLED}
        if state.is_on:
            definition["targeting"] = {"fractional": _fractions(experiment, flag, state.split)}
        definitions[flag.key_for(name)] = definition
    return {"$schema": "https://flagd.dev/schema/v0/flags.json", "flags": definitions}


def _values(experiment: Experiment, flag: Flag) -> Mapping[str, str | bool]:
    values = {arm: flag.variant_of(arm) for arm in experiment.arms}
    values[NOT_ENROLLED] = values[experiment.control]
    if set(values.values()) == {"true", "false"}:
        return {variant: value == "true" for variant, value in values.items()}
    return values


def _fractions(experiment: Experiment, flag: Flag, split: Split) -> list[list[str | int]]:
    """flagd lays its fractions end to end, so one that grew would shift all that follow it.

    Instead the ramp is replayed, and at each stage an arm keeps its buckets and adds free ones. The replay
    ends at the first stage that has room for `split`, which is then cut from that.
    """
    rest = experiment.control if flag.outside == "control" else NOT_ENROLLED
    buckets, arms = _Buckets(), [arm for arm in experiment.arms if arm != rest]
    for stage in experiment.ramp:
        buckets.resize({arm: stage.split.get(arm, 0) for arm in arms})
        if all(stage.split.get(arm, 0) >= split.get(arm, 0) for arm in experiment.arms[1:]):
            break
    buckets.resize({arm: split.get(arm, 0) for arm in arms})
    owned = [
        (span.start, len(span), arm) for arm, spans in {**buckets.held, rest: buckets.free}.items() for span in spans
    ]
    return [[arm, sum(size for _, size, _ in run)] for arm, run in groupby(sorted(owned), key=lambda each: each[2])]


class _Buckets:
    def __init__(self) -> None:
        self.free = [range(_BUCKETS)]
        self.held: defaultdict[str, list[range]] = defaultdict(list)  # in the order of their taking

    def resize(self, split: Split) -> None:
        sizes = {arm: round(percent / FINEST_SHARE) for arm, percent in split.items()}
        for arm, size in sizes.items():
            self.held[arm], released = _cut(self.held[arm], size)
            self.free += released
        self.free.sort(key=lambda span: span.start)
        for arm, size in sizes.items():
            taken, self.free = _cut(self.free, size - sum(map(len, self.held[arm])))
            self.held[arm] += taken


def _cut(spans: list[range], size: int) -> tuple[list[range], list[range]]:
    """The first `size` buckets, and the others."""
    first, others = [], []
    for span in spans:
        first.append(span[:size])
        others.append(span[size:])
        size = max(0, size - len(span))
    return list(filter(None, first)), list(filter(None, others))
