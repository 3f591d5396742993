"""An experiment's periods: those that its plan dates, those that have been recorded, and those still to come."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from monitor.plan import Experiment, compared_arms
from monitor.quantities import ALWAYS, NEVER, SECOND, micros

# A recorded period starts this long after its decision, by when every shard knows of it.
START_LEAD = SECOND


class Start(NamedTuple):
    """A change of the split that a flag service has confirmed, or a person has reported."""

    number: int
    split: dict[str, float]
    start: int
    requested: int  # the flag may have changed at any time since
    dropped: frozenset[str]  # the arms that have been aborted by then
    is_restart: bool


class Period(NamedTuple):
    """A time with one split. A stage of the plan can have several, and one that is skipped has an empty one."""

    number: int  # of the stage
    split: dict[str, float]
    start: int  # for one that awaits its gate, the time of the next that has a date, or NEVER
    end: int = NEVER
    is_change: bool = True  # false if it starts with the data, so that nothing settles
    is_dated: bool = False  # by the plan's `at`
    requested: int = NEVER
    unplanned: int = 0  # counts, from 1, the periods that the plan's error rates did not allow for

    def treatments(self, control: str) -> list[str]:
        return compared_arms(self.split, control)


def without(split: Mapping[str, float], arms: Collection[str], control: str) -> dict[str, float]:
    """The control takes over their traffic."""
    kept = {arm: share for arm, share in split.items() if arm not in arms}
    freed = sum(split.get(arm, 0) for arm in arms)
    return kept | {control: round(kept.get(control, 0) + freed, 6)} if freed else kept


def are_alike(split: Mapping[str, float], other: Mapping[str, float]) -> bool:
    return all(abs(split.get(arm, 0) - other.get(arm, 0)) < 1e-6 for arm in {*split, *other})


def split_in_words(split: Mapping[str, float]) -> str:
    return ", ".join(f"{arm} {percent:g}%" for arm, percent in split.items())


def treated_in(split: Mapping[str, float], control: str) -> float:
    return sum(share for arm, share in split.items() if arm != control)


def stage_with(split: Mapping[str, float], planned: Sequence[Mapping[str, float]], control: str, near: int) -> int:
    """The stage with that split, from `near` on if there is one; or else the last that treats no more; or the first."""
    if same := [number for number, each in enumerate(planned) if are_alike(split, each)]:
        return next((number for number in same if number >= near), same[-1])
    treated = treated_in(split, control)
    return max((number for number, each in enumerate(planned) if treated_in(each, control) <= treated), default=0)


def schedule(experiment: Experiment, starts: Sequence[Start] = ()) -> list[Period]:
    """In order. Every stage to come has a period, so that starting it only changes times."""
    ramp, is_restarted = experiment.ramp, bool(starts) and starts[0].is_restart
    dropped: frozenset[str] = frozenset()
    periods: list[Period] = []

    def planned(number: int) -> dict[str, float]:
        return without(ramp[number].split, dropped, experiment.control)

    def skip_to(number: int, time: int) -> None:
        first = number
        if periods:
            last, control = periods[-1], experiment.control
            # One that falls short of its stage has not run it.
            first = last.number + (treated_in(last.split, control) >= treated_in(planned(last.number), control) - 1e-6)
        periods.extend(Period(each, planned(each), time) for each in range(first, number))

    if is_restarted:
        beginning = starts[0].start
    else:
        times = (experiment.since, ramp[experiment.start_stage].at)
        beginning = max((micros(time) for time in times if time), default=ALWAYS)
        periods.append(Period(experiment.start_stage, planned(experiment.start_stage), beginning))
    dates = [(micros(stage.at), number, None) for number, stage in enumerate(ramp) if stage.at]
    changes = [(each.start, each.number, each) for each in starts]
    changes_in_order = sorted([*changes, *dates], key=lambda change: change[0])

    for time, number, recorded in changes_in_order:
        if recorded:
            has_lost_an_arm, dropped = recorded.dropped != dropped, recorded.dropped
            split = {arm: share for arm, share in recorded.split.items() if arm in experiment.arms}
            split = split if any(split.values()) else {experiment.control: 100.0}
            # Stages may have been added to the plan or taken out, so its number is found anew.
            if number >= len(ramp) or not are_alike(split, planned(number)):
                near = periods[-1].number if periods else 0
                number = stage_with(split, list(map(planned, range(len(ramp)))), experiment.control, near)
            is_planned = are_alike(split, planned(number))
            is_new = all(each.number < number for each in periods)
            # Where nothing changes no arm is aborted, so the period after an abort needs no share of alpha.
            is_paid_for = (is_planned and is_new) or has_lost_an_arm or not periods
            unplanned = 0 if is_paid_for else 1 + max(each.unplanned for each in periods)
            skip_to(number, time := max(time, beginning))
            periods.append(Period(number, split, time, requested=recorded.requested, unplanned=unplanned))
        elif periods and number > periods[-1].number:
            skip_to(number, time := max(time, beginning))
            periods.append(Period(number, planned(number), time, is_dated=True))
    skip_to(len(ramp), NEVER)

    ends = [*(each.start for each in periods[1:]), NEVER]
    periods = [each._replace(end=end) for each, end in zip(periods, ends, strict=True)]
    while periods[0].start == periods[0].end:
        del periods[0]
    return [periods[0]._replace(is_change=periods[0].requested != NEVER, is_dated=False), *periods[1:]]


def completion_time(experiment: Experiment, last: Period) -> int | None:
    """When a last stage that compares nothing has run its hold."""
    if last.treatments(experiment.control) or last.start in (ALWAYS, NEVER) or last.unplanned:
        return None
    return last.start + micros(experiment.ramp[last.number].hold)
