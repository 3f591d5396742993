"""An experiment's flag as the plan declares it, and what the switches make of that alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import msgspec

from alerts.flags.switch import Finding, WrongShape
from alerts.outbox import DeliveryFailed
from monitor.flags import Flag, FlagService, FlagState, Rollout, Split


class Rule(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def is_targeted(self) -> bool:
        """Whether it is for some users only."""


AnyRule = TypeVar("AnyRule", bound=Rule)


@dataclass(frozen=True)
class Target:
    experiment: str
    flag: Flag
    service: FlagService
    arms: Sequence[str]  # the control first

    @property
    def key(self) -> str:
        return self.flag.key_for(self.experiment)

    @property
    def control(self) -> str:
        return self.arms[0]

    def wrong(self, problem: str) -> WrongShape:
        return WrongShape(f"the flag {self.key!r} {problem}")

    def arm_of(self, value: object, name: str | None = None) -> str | None:
        """The arm that a variant stands for, by its name or else its value."""
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        arms: dict[str | None, str] = {self.flag.variant_of(arm): arm for arm in self.arms}
        if len(self.arms) == 2 and not self.flag.variants:
            arms = {"false": self.arms[0], "true": self.arms[1], **arms}
        return arms.get(name) or arms.get(text)

    def unknown_variant(self) -> WrongShape:
        return self.wrong("serves a variant that is no arm of the plan; map the arms under `variants`")

    def missing_variant(self, arm: str) -> WrongShape:
        return self.wrong(f"has no variant {self.flag.variant_of(arm)!r}; add it, or map {arm!r} under `variants`")

    def choose(self, enabled: Sequence[AnyRule], noun: str) -> AnyRule:
        """The rule to ramp. A plan that names it accepts others beside it, if they are for some users only."""
        named = [rule for rule in enabled if self.flag.rule in (None, rule.id)]
        if not named:
            with_id = f" with the id {self.flag.rule!r}" if self.flag.rule else ""
            raise self.wrong(f"has no enabled {noun}{with_id} in {self.service.environment!r}")
        if len(named) > 1:
            raise self.wrong(f"has more than one enabled {noun}; remove the others, or name the one to ramp in `rule`")
        if any(rule is not named[0] and not rule.is_targeted for rule in enabled):
            raise self.wrong(f"has another enabled {noun} for all users, which makes the split untrue; disable it")
        return named[0]

    def split_for(self, rollout: Rollout) -> dict[str, float]:
        return self.flag.split_for(rollout, self.control)

    def confirm(self, nearest: Rollout, split: Split) -> None:
        """Refuse to write a rollout that only comes near the split."""
        if not FlagState(True, self.split_for(nearest)).serves(split):
            in_words = ", ".join(f"{arm} {percent:g}%" for arm, percent in split.items())
            raise DeliveryFailed(f"the flag {self.key!r} cannot serve the split {in_words}", is_final=True)

    def state(self, is_on: bool, rollout: Callable[[], Rollout]) -> FlagState:
        try:
            return FlagState(is_on, self.split_for(rollout()))
        except WrongShape:
            if is_on:
                raise
            return FlagState(False, {})  # a shutdown holds whatever else was changed


def shape_findings(has_targeting: bool) -> list[Finding]:
    findings = [Finding(True, "the token is accepted, and the flag has the shape that the plan declares")]
    if has_targeting:
        findings.append(Finding(False, "that users whom the flag's targeting keeps out of the split log no exposure"))
    return findings
