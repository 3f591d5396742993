"""LaunchDarkly: the percentage rollout of a flag's default rule, or of one targeting rule."""

import time
from typing import Any

from msgspec import field

from alerts.flags.allowance import Window
from alerts.flags.api import ApiSwitch, Part, count_in, path
from alerts.flags.switch import Change, Finding
from alerts.flags.target import shape_findings
from alerts.http import Answer
from monitor.flags import FlagState, Rollout, Split, whole_parts

_ALL_WEIGHT = 100_000
_DEFAULT_RULE = "fallthrough"
_WINDOW_SECONDS = 10.0
_ASSUMED_LIMIT = 6  # where an answer gives only what remains
_RESET_OF = {"global": "reset", "route": "reset", "auth-token": "auth-token-reset"}


class _Weight(Part):
    variation: int
    weight: int


class _Rollout(Part):
    variations: list[_Weight]
    bucket_by: str | None = None
    context_kind: str | None = None
    experiment_allocation: object = None


class _Rule(Part):
    id: str = field(name="_id", default=_DEFAULT_RULE)
    disabled: bool | None = None
    variation: int | None = None
    rollout: _Rollout | None = None
    clauses: list[object] | None = None

    @property
    def is_targeted(self) -> bool:
        return bool(self.clauses)


class _Environment(Part):
    on: bool
    fallthrough: _Rule
    off_variation: int | None = None
    rules: list[_Rule] | None = None
    targets: list[object] | None = None
    context_targets: list[object] | None = None
    prerequisites: list[object] | None = None


class _Variation(Part):
    id: str = field(name="_id")
    value: object
    name: str | None = None


class _Flag(Part):
    variations: list[_Variation]
    environments: dict[str, _Environment]
    archived: bool = False


class LaunchDarkly(ApiSwitch):
    VENDOR = "LaunchDarkly"
    DEFAULT_URL = "https://app.launchdarkly.com"
    read_gap = 2.0  # its limits are not published, and the whole account shares them

    async def read(self) -> FlagState:
        async with self._allowance.routine():
            flag, environment = await self._fetch()
        return self._target.state(environment.on, lambda: self._rollout(flag, self._rule(flag, environment)))

    async def set_split(self, split: Split, change: Change) -> None:
        async with self._allowance.routine():
            flag, environment = await self._fetch()
            rule, arms = self._rule(flag, environment), self._arms(flag)
            weights = whole_parts({arm: split.get(arm, 0) for arm in arms.values()}, _ALL_WEIGHT)
            wanted = Rollout(100, {arm: weight / _ALL_WEIGHT for arm, weight in weights.items() if weight})
            self._target.confirm(wanted, split)
            if wanted != self._rollout(flag, rule):
                by_index = {index: weights[arm] for index, arm in arms.items()}
                await self._patch(_reweighing(flag, rule, by_index), change.reason)

    async def switch_off(self, change: Change) -> None:
        # Or a scheduled change or pending approval could block it.
        await self._patch({"kind": "turnFlagOff"}, change.reason, "?ignoreConflicts=true")

    async def switch_on(self, change: Change) -> None:
        async with self._allowance.routine():
            flag, environment = await self._fetch()
            self._rollout(flag, self._rule(flag, environment))
            await self._patch({"kind": "turnFlagOn"}, change.reason)

    async def probe(self) -> list[Finding]:
        async with self._allowance.routine():
            flag, environment = await self._fetch()
            self._rollout(flag, rule := self._rule(flag, environment))
            # Both ask for what there is already, so that nothing rests on the dry run alone.
            toggle = {"kind": "turnFlagOn" if environment.on else "turnFlagOff"}
            for instruction in (toggle, _reweighing(flag, rule, _weights(rule))):
                await self._patch(instruction, "rampguard check --live", "?dryRun=true")
        targeting = (environment.rules, environment.targets, environment.context_targets, environment.prerequisites)
        return [
            *shape_findings(any(targeting)),
            Finding(True, "dry runs of switching the flag and of setting its rollout were accepted"),
            Finding(False, "that permissions and approvals allow a real change: a dry run may be checked less"),
        ]

    async def _fetch(self) -> tuple[_Flag, _Environment]:
        answer = await self._call("GET", f"{self._flag()}?env={path(self._environment)}")
        flag = self._decode(answer.body, _Flag)
        if flag.archived or not (environment := flag.environments.get(self._environment)):
            raise self._missing()
        if environment.off_variation is None or self._arms(flag).get(environment.off_variation) != self._target.control:
            raise self._target.wrong("does not serve the control when it is off; make that its off variation")
        return flag, environment

    async def _patch(self, instruction: dict[str, Any], comment: str, query: str = "") -> None:
        message = {"environmentKey": self._environment, "comment": comment, "instructions": [instruction]}
        await self._call("PATCH", self._flag() + query, message)

    def _arms(self, flag: _Flag) -> dict[int, str]:
        """By the index of their variation."""
        arms = [self._target.arm_of(variation.value, variation.name) for variation in flag.variations]
        if missing := [arm for arm in self._target.arms if arm not in arms]:
            raise self._target.missing_variant(missing[0])
        return {index: arm for index, arm in enumerate(arms) if arm and arms.index(arm) == index}

    def _rule(self, flag: _Flag, environment: _Environment) -> _Rule:
        target, rules = self._target, [rule for rule in environment.rules or () if not rule.disabled]
        if target.flag.rule is None and rules:
            raise target.wrong(f"has targeting rules; name the one to ramp in `rule`, or write `rule: {_DEFAULT_RULE}`")
        if target.flag.rule in (None, _DEFAULT_RULE):
            return target.choose([*rules, environment.fallthrough], "rule")
        rule = target.choose(rules, "rule")
        if list(self._rollout(flag, environment.fallthrough).weights) != [target.control]:
            raise target.wrong("serves a treatment by its default rule too; make that serve the control")
        return rule

    def _rollout(self, flag: _Flag, rule: _Rule) -> Rollout:
        if rule.rollout and rule.rollout.experiment_allocation:
            raise self._target.wrong("is in an experiment or rollout that LaunchDarkly runs itself; stop that")
        arms, weights = self._arms(flag), {index: weight for index, weight in _weights(rule).items() if weight}
        if not weights or weights.keys() - arms.keys():
            raise self._target.unknown_variant()
        return Rollout(100, {arms[index]: weight / _ALL_WEIGHT for index, weight in weights.items()})

    def _flag(self) -> str:
        return path("v2", "flags", self._target.service.project, self._target.key)

    def _headers(self, method: str) -> dict[str, str]:
        headers = {"authorization": self._token, "ld-api-version": "20240415"}
        if method == "PATCH":
            headers["content-type"] = "application/json; domain-model=launchdarkly.semanticpatch"
        return headers

    def _windows(self, answer: Answer) -> list[Window]:
        windows = []
        for scope, reset_header in _RESET_OF.items():
            names = (f"{scope}-limit", f"{scope}-remaining", reset_header)
            limit, remaining, reset = (count_in(answer, f"x-ratelimit-{name}") for name in names)
            if remaining is not None:
                # Bounded, since the reset is by LaunchDarkly's clock.
                left = min(max(reset / 1000 - time.time(), 1), _WINDOW_SECONDS) if reset else _WINDOW_SECONDS
                windows.append(Window(limit or _ASSUMED_LIMIT, remaining, left))
        return windows

    def _explain(self, answer: Answer) -> str | None:
        return {
            400: "LaunchDarkly refused the change; a scheduled change or a pending approval may conflict with it",
            403: "the token's role in LaunchDarkly must allow updateOn, and updateFallthrough or updateRules",
            405: "LaunchDarkly's required approvals block the write; let the token's role bypassRequiredApproval",
        }.get(answer.status)


def _weights(rule: _Rule) -> dict[int, int]:
    if rule.rollout:
        return {each.variation: each.weight for each in rule.rollout.variations}
    return {} if rule.variation is None else {rule.variation: _ALL_WEIGHT}


def _reweighing(flag: _Flag, rule: _Rule, weights: dict[int, int]) -> dict[str, Any]:
    instruction: dict[str, Any] = {
        "kind": "updateFallthroughVariationOrRollout" if rule.id == _DEFAULT_RULE else "updateRuleVariationOrRollout",
        "ruleId": None if rule.id == _DEFAULT_RULE else rule.id,
        "rolloutWeights": {variation.id: weights.get(index, 0) for index, variation in enumerate(flag.variations)},
        # Left out, these would go back to their defaults and shuffle every user.
        "rolloutBucketBy": rule.rollout and rule.rollout.bucket_by,
        "rolloutContextKind": rule.rollout and rule.rollout.context_kind,
    }
    return {key: value for key, value in instruction.items() if value}
