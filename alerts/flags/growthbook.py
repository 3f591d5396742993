"""GrowthBook: ramps a feature's rollout rule, and reads an experiment rule.

An experiment's traffic can be changed only by rewriting all its phases, which can lose their settings.
"""

from contextlib import suppress

from alerts.flags.allowance import Window
from alerts.flags.api import ApiSwitch, Part, count_in, path
from alerts.flags.switch import Change, Finding
from alerts.flags.target import shape_findings
from alerts.http import Answer
from alerts.outbox import DeliveryFailed
from monitor.flags import FlagState, Rollout, Split

_ROLLOUT_TYPES = ("rollout", "force")  # at full coverage the two are the same
_EXPERIMENT_TYPES = ("experiment", "experiment-ref")


class _Rule(Part):
    id: str
    type: str
    enabled: bool
    all_environments: bool = False
    environments: list[str] | None = None
    value: object = None
    coverage: float | None = None
    condition: str | None = None
    saved_group_targeting: list[object] | None = None
    prerequisites: list[object] | None = None
    ramp_schedule_id: str | None = None

    @property
    def is_targeted(self) -> bool:
        return self.condition not in (None, "", "{}") or bool(self.saved_group_targeting or self.prerequisites)


class _Environment(Part):
    enabled: bool
    definition: str | None = None


class _Feature(Part):
    default_value: str
    rules: list[_Rule]
    environments: dict[str, _Environment]
    archived: bool = False


class _SdkRule(Part):
    variations: list[object] | None = None
    weights: list[float] | None = None
    coverage: float = 1


class _SdkDefinition(Part):
    rules: list[_SdkRule] | None = None


class _Revision(Part):
    version: int


class _FeatureAnswer(Part):
    feature: _Feature


class _RevisionAnswer(Part):
    revision: _Revision


class GrowthBook(ApiSwitch):
    VENDOR = "GrowthBook"
    DEFAULT_URL = "https://api.growthbook.io"
    PAUSE_IF_LIMITED = 60.0
    read_gap = 3.0  # a third of its 60 requests a minute; another is for ramping, and the last is kept

    async def read(self) -> FlagState:
        async with self._allowance.routine():
            feature = await self._fetch()
        return self._target.state(feature.environments[self._environment].enabled, lambda: self._rollout(feature))

    async def set_split(self, split: Split, change: Change) -> None:
        async with self._allowance.routine():
            feature = await self._fetch()
            if self._is_hidden(feature):
                return
            rule, present = self._rule(feature), self._rollout(feature)
            if rule.type in _EXPERIMENT_TYPES:
                return self._target.confirm(present, split)
            coverage = round(split.get(self._target.arms[1], 0) / 100, 8)
            self._target.confirm(Rollout(100 * coverage, present.weights), split)
            if 100 * coverage != present.percent:  # it refuses to publish a draft that changes nothing
                await self._publish(await self._draft(rule, {"coverage": coverage}, change.reason), change.reason)

    async def switch_off(self, change: Change) -> None:
        await self._toggle({self._environment: False}, change.reason)

    async def switch_on(self, change: Change) -> None:
        async with self._allowance.routine():
            self._rule(await self._fetch())
            await self._toggle({self._environment: True}, change.reason)

    async def probe(self) -> list[Finding]:
        reason = "rampguard check --live"
        async with self._allowance.routine():
            feature = await self._fetch()
            rule, is_on = self._rule(feature), feature.environments[self._environment].enabled
            findings = shape_findings(any(each.is_targeted for each in self._enabled(feature)))
            if self._is_hidden(feature):
                findings.append(Finding(False, "the experiment's variations and split, while the flag is off"))
            else:
                self._rollout(feature)
            if rule.type in _ROLLOUT_TYPES:
                await self._discard(await self._draft(rule, {}, reason))
                findings.append(Finding(True, "it may draft a ramp: an empty draft was made and discarded"))
            # Asking for on again could undo a shutdown that came in between.
            await self._toggle({} if is_on else {self._environment: False}, reason)
        if is_on:
            findings.append(Finding(True, "it may switch the flag: a toggle of no environment was accepted"))
            findings.append(Finding(False, f"that its role may publish in {self._environment!r} in particular"))
        else:
            findings.append(Finding(True, "it may switch the flag off: doing so again was accepted"))
        if rule.all_environments or rule.environments != [self._environment]:
            findings.append(Finding(False, "that the other environments which share the rule may be ramped with it"))
        return [*findings, Finding(False, "that no required review blocks a real change, a shutdown included")]

    async def _fetch(self) -> _Feature:
        feature = self._decode((await self._call("GET", self._feature())).body, _FeatureAnswer).feature
        if feature.archived or self._environment not in feature.environments:
            raise self._missing()
        return feature

    async def _toggle(self, environments: dict[str, bool], reason: str) -> None:
        await self._call("POST", self._feature("toggle"), {"environments": environments, "reason": reason})

    async def _draft(self, rule: _Rule, edits: dict[str, float], reason: str) -> int:
        message = {"rule": edits, "revisionTitle": "rampguard", "revisionComment": reason}
        answer = await self._call("PUT", self._feature("revisions", "new", "rules", rule.id), message)
        return self._decode(answer.body, _RevisionAnswer).revision.version

    async def _publish(self, version: int, reason: str) -> None:
        try:
            await self._call("POST", self._feature("revisions", version, "publish"), {"comment": reason})
        except DeliveryFailed:
            # A draft left open could be approved and published long after it was right.
            with suppress(DeliveryFailed):
                await self._discard(version)
            raise

    async def _discard(self, version: int) -> None:
        await self._call("POST", self._feature("revisions", version, "discard"), {})

    def _enabled(self, feature: _Feature) -> list[_Rule]:
        here = (
            rule for rule in feature.rules if rule.all_environments or self._environment in (rule.environments or ())
        )
        return [rule for rule in here if rule.enabled]

    def _rule(self, feature: _Feature) -> _Rule:
        target = self._target
        rule = target.choose(self._enabled(feature), "rule")
        if rule.type not in (*_ROLLOUT_TYPES, *_EXPERIMENT_TYPES) or rule.ramp_schedule_id:
            raise target.wrong("has a rule that GrowthBook ramps itself; use a plain rollout or experiment rule")
        if rule.type in _ROLLOUT_TYPES and (target.flag.has_control_inside or len(target.arms) > 2):
            raise target.wrong(
                "has a rollout rule, which takes one treatment, `ramps_by: rollout` and `outside: control`"
            )
        if target.arm_of(feature.default_value) != target.control:
            raise target.wrong("has a default value that is not the control; change it, or map it under `variants`")
        return rule

    def _is_hidden(self, feature: _Feature) -> bool:
        """An experiment's split cannot be read while its flag is off."""
        return self._rule(feature).type in _EXPERIMENT_TYPES and not feature.environments[self._environment].enabled

    def _rollout(self, feature: _Feature) -> Rollout:
        target, rule = self._target, self._rule(feature)
        if rule.type in _EXPERIMENT_TYPES:
            return self._experiment(feature.environments[self._environment])
        if target.arm_of(rule.value) != target.arms[1]:
            raise target.missing_variant(target.arms[1])
        return Rollout(100 * (1 if rule.coverage is None else rule.coverage), {target.arms[1]: 1})

    def _experiment(self, environment: _Environment) -> Rollout:
        """From what the SDKs get, since the rule itself only points to an experiment."""
        rules = self._decode(environment.definition or "{}", _SdkDefinition).rules or ()
        running = [rule for rule in rules if rule.variations]
        if len(running) != 1:
            raise self._target.wrong("needs exactly one running experiment")
        values, weights = running[0].variations or [], dict[str, float]()
        for value, weight in zip(values, running[0].weights or [1 / len(values)] * len(values), strict=False):
            if arm := self._target.arm_of(value):
                weights[arm] = weights.get(arm, 0) + weight
            elif weight:
                raise self._target.unknown_variant()
        return Rollout(100 * running[0].coverage, weights)

    def _feature(self, *segments: object) -> str:
        return path("v2", "features", self._target.key, *segments)

    def _headers(self, method: str) -> dict[str, str]:
        return {"authorization": f"Bearer {self._token}"}

    def _windows(self, answer: Answer) -> list[Window]:
        limit, remaining, reset = (count_in(answer, f"ratelimit-{name}") for name in ("limit", "remaining", "reset"))
        return (
            []
            if remaining is None
            else [Window(limit or 60, remaining, self.PAUSE_IF_LIMITED if reset is None else reset)]
        )

    def _is_missing(self, answer: Answer) -> bool:
        # Some of its routes say so with a 400.
        return answer.status == 404 or any(
            words in answer.body for words in (b"Could not find", b"Unknown environment")
        )

    def _explain(self, answer: Answer) -> str | None:
        bypass = "give the token's role FlagsBypassApprovals, or let the REST API bypass approvals in the settings"
        if b"requires a review" in answer.body or b"requires approval" in answer.body:
            return f"GrowthBook's required reviews block the write; {bypass}"
        return {
            403: f"the token's role in GrowthBook must be able to edit the flag and publish in {self._environment!r}",
            422: f"a publishing rule of GrowthBook blocks the write; if it is a required review, {bypass}",
        }.get(answer.status)
