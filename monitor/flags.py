"""What a plan may say about flags and the services that hold them, and which ramps a flag can express."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, HttpUrl

from monitor.secret_place import SecretPlace
from monitor.section import Name, Place, Section, suggest

Split = Mapping[str, float]  # percent of traffic, by arm

WHOLE_WITHIN = 0.05  # thirds are written 33.33 or 33.34
FINEST_SHARE = 0.001  # percent of traffic, in LaunchDarkly and in the flagd definition
NOT_ENROLLED = "not-enrolled"  # the flagd variant of users who are outside the experiment

_KEYS_OF = {  # required, then optional
    "unleash": ({"url", "secret", "environment"}, {"project"}),
    "launchdarkly": ({"secret", "environment"}, {"url", "project"}),
    "growthbook": ({"secret", "environment"}, {"url"}),
    "webhook": ({"url", "secret"}, {"project", "environment"}),
    "flagd": (set[str](), set[str]()),
}


def _stay_in_path(name: str) -> str:
    # Quoting leaves dots alone, and a proxy may unquote a slash.
    if {".", ".."} & set(re.split(r"[/\\]", name)):
        raise ValueError("cannot be or contain the path segment `.` or `..`")
    return name


PathName = Annotated[Name, AfterValidator(_stay_in_path)]


class FlagService(SecretPlace):
    kind: Literal["unleash", "launchdarkly", "growthbook", "webhook", "flagd"]
    url: HttpUrl | None = None
    project: PathName = "default"
    environment: PathName = "production"

    def contradictions(self) -> Iterator[tuple[Place, str]]:
        required, optional = _KEYS_OF[self.kind]
        for key in ("url", "project", "environment"):
            is_given = key in self.model_fields_set and getattr(self, key) is not None
            if key in required and not is_given:
                yield (key,), "is required; add it"
            elif is_given and key not in required | optional:
                yield (key,), f"is not used for {self.kind}; remove it"
        if "secret" in required:
            yield from self.secret_problems("signing secret" if self.kind == "webhook" else "API token")
        elif self.has_secret:
            yield (), f"{self.kind} needs no secret; remove it"
        url = self.url
        if url and self.kind != "webhook" and (url.username or url.password or url.query or url.fragment):
            yield ("url",), "must be the server's address alone; keep credentials where secret_env or secret_file says"


class FlagState(NamedTuple):
    is_on: bool
    split: dict[str, float]  # what it serves while on: percent of traffic by arm, without the arms that get none

    def serves(self, split: Split) -> bool:
        """Whether it is on and has this split, but for a service's rounding."""
        pairs = ((self.split.get(arm, 0), split.get(arm, 0)) for arm in {*self.split, *split})
        return self.is_on and all(abs(has - wanted) <= _rounding(wanted) for has, wanted in pairs)


def _rounding(percent: float) -> float:
    """The coarsest weights are Unleash's tenths of a percent. A small arm must be exact in proportion."""
    return min(2 * WHOLE_WITHIN - 0.001, 0.02 * percent)


class Rollout(NamedTuple):
    """A split as flag services have it: who is let in, and how those are divided."""

    percent: float
    weights: dict[str, float]  # add up to 1, unless nobody is let in


class Flag(Section):
    service: Name | None = None
    key: PathName | None = None
    ramps_by: Literal["rollout", "weights"] = "rollout"
    outside: Literal["control", "excluded"] = "control"
    rule: PathName | None = None
    variants: dict[Name, Name] = {}

    @property
    def has_control_inside(self) -> bool:
        """Whether the control is a variant within the rollout, and not just everybody who is left out of it."""
        return self.ramps_by == "weights" or self.outside == "excluded"

    def key_for(self, experiment: str) -> str:
        return self.key or experiment

    def service_among(self, services: Mapping[str, FlagService]) -> str:
        return self.service or next(iter(services))

    def variant_of(self, arm: str) -> str:
        return self.variants.get(arm, arm)

    def rollout_for(self, split: Split, control: str) -> Rollout:
        inside = {arm: share for arm, share in split.items() if share and (self.has_control_inside or arm != control)}
        total = sum(inside.values())
        percent = 100 if total >= 100 - WHOLE_WITHIN and self.has_control_inside else min(total, 100)
        return Rollout(percent, {arm: share / total for arm, share in inside.items()})

    def split_for(self, rollout: Rollout, control: str) -> dict[str, float]:
        split = {control: 0.0} | {arm: rollout.percent * weight for arm, weight in rollout.weights.items()}
        if self.outside == "control":
            split[control] += 100 - rollout.percent
        return {arm: round(share, 6) for arm, share in split.items() if round(share, 6)}


def whole_parts(shares: Split, whole: int) -> dict[str, int]:
    """Integers in proportion to `shares` that add up to `whole`; the largest remainders are rounded up."""
    exact = {name: whole * share / sum(shares.values()) for name, share in shares.items()}
    parts = {name: math.floor(part) for name, part in exact.items()}
    for name in sorted(exact, key=lambda name: parts[name] - exact[name])[: whole - sum(parts.values())]:
        parts[name] += 1
    return parts


class Ramp(NamedTuple):
    """What the checks need of an experiment that has a flag."""

    flag: Flag
    arms: Sequence[str]  # the control first
    splits: Sequence[Split]


def flag_problems(services: Mapping[str, FlagService], ramps: Mapping[str, Ramp]) -> Iterator[tuple[Place, str]]:
    """Places are below `experiments`."""
    users: dict[object, str] = {}
    for name, ramp in ramps.items():
        flag = ramp.flag
        if flag.service is None and len(services) > 1:
            yield (name, "flag", "service"), f"is required; choose from: {', '.join(services)}"
        elif not services:
            yield (name, "flag"), "needs a service; add one under `flag_services`, such as main: {kind: flagd}"
        elif flag.service and flag.service not in services:
            problem = f"{flag.service!r} is not under `flag_services`; {suggest(flag.service, services)}"
            yield (name, "flag", "service"), problem
        else:
            service, key = services[flag.service_among(services)], flag.key_for(name)
            user = users.setdefault((service.kind, service.url, service.project, service.environment, key), name)
            if user != name:
                yield (name, "flag"), f"{user} uses the flag {key!r} too; give each experiment its own `key`"
            problems = [*_key_problems(name, ramp, service.kind), *_ramp_problems(ramp, service.kind)]
            yield from (((name, *place), problem) for place, problem in problems)


def _key_problems(name: str, ramp: Ramp, kind: str) -> Iterator[tuple[Place, str]]:
    flag = ramp.flag
    try:
        _stay_in_path(flag.key_for(name))
    except ValueError:
        yield ("flag",), "the experiment's name cannot be a flag's key; add `key`"
    if flag.rule and kind in ("webhook", "flagd"):
        yield ("flag", "rule"), f"is not used for {kind}; remove it"
    if kind == "flagd" and NOT_ENROLLED in ramp.arms:
        yield ("ramp",), f"{NOT_ENROLLED!r} is the flagd variant of users outside the experiment; rename that arm"
    for arm in flag.variants:
        if arm not in ramp.arms:
            yield ("flag", "variants", arm), f"{arm!r} is in no split; {suggest(arm, ramp.arms)}"
    if len({flag.variant_of(arm) for arm in ramp.arms}) < len(ramp.arms):
        yield ("flag", "variants"), "gives two arms the same variant; each needs its own"


def _ramp_problems(ramp: Ramp, kind: str) -> Iterator[tuple[Place, str]]:
    if kind == "launchdarkly" and ramp.flag.outside == "excluded":
        yield ("flag", "outside"), "a LaunchDarkly rollout leaves nobody out; write `outside: control`"
        return
    is_plain_rollout = len(ramp.arms) == 2 and not ramp.flag.has_control_inside
    if kind == "growthbook" and not is_plain_rollout and any(split != ramp.splits[0] for split in ramp.splits):
        needs = "one treatment, `ramps_by: rollout` and `outside: control`"
        yield ("ramp",), f"GrowthBook can be ramped only by a rollout rule, with {needs}; use that, or keep one split"
        return
    first: dict[str, float] = {}
    for number, split in enumerate(ramp.splits):
        weights = ramp.flag.rollout_for(split, ramp.arms[0]).weights
        first = first or weights
        if problem := inexpressible(ramp.flag, kind, split, ramp.arms[0]):
            yield ("ramp", number, "split"), problem
        elif ramp.flag.ramps_by == "rollout" and len(weights) > 1 and not _are_alike(weights, first):
            problem = "changes the proportions within the rollout; keep them, or write `ramps_by: weights` under `flag`"
            yield ("ramp", number, "split"), problem


def inexpressible(flag: Flag, kind: str, split: Split, control: str) -> str | None:
    """Why such a flag cannot serve the split, with the likely fix."""
    total, rollout = sum(split.values()), flag.rollout_for(split, control)
    if flag.outside == "control" and total < 100 - WHOLE_WITHIN:
        otherwise = "" if kind == "launchdarkly" else ", or write `outside: excluded` under `flag`"
        return f"adds up to {total:g}, but everybody else gets the control too; add them to {control!r}{otherwise}"
    if kind == "unleash":
        if abs(rollout.percent - round(rollout.percent)) > 0.01 * min(rollout.percent, 1):
            finer = "" if flag.has_control_inside else ", or write `ramps_by: weights` under `flag` for tenths"
            return f"needs a rollout of {rollout.percent:g}%, and Unleash has whole percents; round it{finer}"
        if arm := _too_fine(rollout.weights, 0.001):
            return f"gives {arm!r} {100 * rollout.weights[arm]:.4g}% of the rollout, and Unleash has tenths; round it"
    elif kind != "webhook" and (arm := _too_fine(split, FINEST_SHARE)):
        return f"gives {arm!r} {split[arm]:g}%, and {kind} is set in steps of {FINEST_SHARE}%; round it"
    return None


def _too_fine(shares: Split, step: float) -> str | None:
    """An arm that rounding would change by enough to look like a sample ratio mismatch. Thirds pass."""
    steps = {arm: share / step for arm, share in shares.items()}
    return next((arm for arm, count in steps.items() if abs(count - round(count)) > 0.0025 * count), None)


def _are_alike(weights: Split, others: Split) -> bool:
    return all(math.isclose(weights.get(arm, 0), others.get(arm, 0), abs_tol=0.001) for arm in {*weights, *others})
