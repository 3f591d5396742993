"""Unleash: a gradual rollout strategy, with its variants, in one environment."""

import math
from typing import Any

from alerts.flags.api import ApiSwitch, Part, path
from alerts.flags.switch import Change, Finding
from alerts.flags.target import shape_findings
from alerts.http import Answer
from alerts.outbox import DeliveryFailed
from monitor.flags import FlagState, Rollout, Split, whole_parts

_ALL_WEIGHT = 1000
_MAY_TOGGLE = "UPDATE_FEATURE_ENVIRONMENT"
_MAY_RAMP = "UPDATE_FEATURE_STRATEGY"
_MAY_SKIP_REVIEW = "SKIP_CHANGE_REQUEST"


class _Variant(Part):
    name: str
    weight: int


class _Strategy(Part):
    id: str
    name: str
    disabled: bool | None = None
    parameters: dict[str, Any] | None = None
    variants: list[_Variant] | None = None
    constraints: list[object] | None = None
    segments: list[object] | None = None

    @property
    def is_targeted(self) -> bool:
        return bool(self.constraints or self.segments) or self.name not in ("flexibleRollout", "default")


class _Environment(Part):
    name: str
    enabled: bool
    strategies: list[_Strategy]
    variants: list[object] | None = None


class _Feature(Part):
    environments: list[_Environment]


class _Grant(Part):
    permission: str
    project: str | None = None
    environment: str | None = None


class _User(Part):
    permissions: list[_Grant]


class Unleash(ApiSwitch):
    VENDOR = "Unleash"
    read_gap = 0.1  # its admin API has no rate limit

    async def read(self) -> FlagState:
        environment = await self._fetch()
        return self._target.state(environment.enabled, lambda: self._rollout(self._strategy(environment)))

    async def set_split(self, split: Split, change: Change) -> None:
        strategy = self._strategy(await self._fetch())
        present, wanted = self._rollout(strategy), self._nearest(split, strategy)
        self._target.confirm(wanted, split)
        edits: dict[str, object] = {}
        if wanted.percent != present.percent:
            edits["parameters/rollout"] = f"{wanted.percent:g}"
        # Weights that are right but for rounding stay, since any change of them moves users.
        kept = FlagState(True, self._target.split_for(Rollout(wanted.percent, present.weights)))
        if not kept.serves(split):
            arms = [self._target.arm_of(variant.name) or "" for variant in strategy.variants or ()]
            weights = [round(_ALL_WEIGHT * wanted.weights.get(arm, 0)) for arm in arms]
            for index, weight in enumerate(weights):
                edits[f"variants/{index}/weight"] = weight
                # Unleash insists on a variable one, and gives it what the others leave.
                edits[f"variants/{index}/weightType"] = "variable" if index == weights.index(max(weights)) else "fix"
        if edits:
            await self._patch(strategy, edits)

    async def switch_off(self, change: Change) -> None:
        await self._call("POST", self._in_environment("off"))

    async def switch_on(self, change: Change) -> None:
        # Given no enabled strategy, Unleash would add one for all users.
        self._rollout(self._strategy(await self._fetch()))
        await self._call("POST", self._in_environment("on"))

    async def probe(self) -> list[Finding]:
        environment = await self._fetch()
        self._rollout(strategy := self._strategy(environment))
        await self._patch(strategy, {})
        grants = self._decode((await self._call("GET", "admin/user")).body, _User).permissions
        if not any(
            grant.permission in ("ADMIN", _MAY_TOGGLE)
            and grant.project in (None, "", "*", self._target.service.project)
            and grant.environment in (None, "", "*", self._environment)
            for grant in grants
        ):
            raise DeliveryFailed(self._lacks(_MAY_TOGGLE), is_final=True)
        return [
            *shape_findings(any(each.is_targeted and not each.disabled for each in environment.strategies)),
            Finding(True, "it may ramp, with no change request in the way: an empty change was accepted"),
            Finding(True, "it may switch the flag off: Unleash lists that permission"),
        ]

    async def _fetch(self) -> _Environment:
        answer = await self._call("GET", f"{self._feature()}?variantEnvironments=true")
        for environment in self._decode(answer.body, _Feature).environments:
            if environment.name == self._environment:
                return environment
        raise self._missing()

    async def _patch(self, strategy: _Strategy, edits: dict[str, object]) -> None:
        # Variants are edited by position, so the patch must fail if someone has just moved them.
        names = {f"variants/{index}/name": variant.name for index, variant in enumerate(strategy.variants or ())}
        steps = (("test", names), ("add", edits))
        patch = [{"op": op, "path": f"/{place}", "value": value} for op, at in steps for place, value in at.items()]
        await self._call("PATCH", self._in_environment("strategies", strategy.id), patch)

    def _strategy(self, environment: _Environment) -> _Strategy:
        target = self._target
        strategy = target.choose([each for each in environment.strategies if not each.disabled], "strategy")
        if strategy.name != "flexibleRollout":
            raise target.wrong("needs a strategy of the type Gradual rollout")
        if (strategy.parameters or {}).get("stickiness") == "random":
            raise target.wrong("has random stickiness, so users would not keep their arm; choose the unit's id")
        if environment.variants and not strategy.variants:
            raise target.wrong("has its variants on the environment; move them to the strategy")
        return strategy

    def _rollout(self, strategy: _Strategy) -> Rollout:
        target = self._target
        percent = str((strategy.parameters or {}).get("rollout"))
        if not percent.isdecimal():
            raise target.wrong("has a rollout that is not a whole percent")
        inside = target.arms if target.flag.has_control_inside else target.arms[1:]
        if not strategy.variants and len(inside) == 1:
            return Rollout(int(percent), {inside[0]: 1})
        weights = {}
        for variant in strategy.variants or ():
            if arm := target.arm_of(variant.name):
                weights[arm] = variant.weight / _ALL_WEIGHT
            elif variant.weight:
                raise target.unknown_variant()
        if missing := [arm for arm in inside if arm not in weights]:
            raise target.missing_variant(missing[0])
        return Rollout(int(percent), weights)

    def _nearest(self, split: Split, strategy: _Strategy) -> Rollout:
        control, variants = self._target.control, self._rollout(strategy).weights
        exact = self._target.flag.rollout_for(split, control)
        percent, shares = round(exact.percent), {arm: exact.weights.get(arm, 0) * exact.percent for arm in variants}
        if control in variants and not self._target.flag.has_control_inside:
            # A control variant can fill up a whole percent, as may be needed once an arm has gone.
            percent = math.ceil(round(exact.percent, 6))
            shares[control] = max(0, percent - exact.percent)
        parts = whole_parts(shares, _ALL_WEIGHT) if any(shares.values()) else {}
        return Rollout(percent, {arm: part / _ALL_WEIGHT for arm, part in parts.items()})

    def _feature(self) -> str:
        return path("admin", "projects", self._target.service.project, "features", self._target.key)

    def _in_environment(self, *segments: str) -> str:
        return f"{self._feature()}/{path('environments', self._environment, *segments)}"

    def _headers(self, method: str) -> dict[str, str]:
        return {"authorization": self._token}

    def _explain(self, answer: Answer) -> str | None:
        if answer.status != 403:
            return None
        if _MAY_SKIP_REVIEW.encode() in answer.body:
            return f"Unleash's change requests block the write; give the token's user {_MAY_SKIP_REVIEW}"
        named = (self._lacks(each) for each in (_MAY_TOGGLE, _MAY_RAMP) if each.encode() in answer.body)
        return next(named, "Unleash forbids this; it takes a personal or service account's token, not an SDK's")

    def _lacks(self, permission: str) -> str:
        return f"the token's user needs Unleash's permission {permission} in {self._environment!r}"
