"""What a plan may say, and the rules that span several of its keys."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, HttpUrl, model_validator

from monitor.flags import Flag, FlagService, Ramp, flag_problems
from monitor.hours import Hours
from monitor.metrics import PER_UNIT_KINDS, Metric, Where
from monitor.quantities import (
    Duration,
    ErrorRate,
    Fraction,
    Instant,
    Rate,
    Share,
    TrafficPercent,
)
from monitor.receivers import Action as Action
from monitor.receivers import Receiver
from monitor.section import Name, Place, Section, suggest

MAX_METRICS_PER_EXPERIMENT = 64
MAX_SEGMENTS = 4
Count = Annotated[int, Field(ge=0, le=10**12)]


def compared_arms(split: dict[str, float], control: str) -> list[str]:
    """The treatments that a split can compare with its control."""
    return [arm for arm, share in split.items() if share and arm != control and split.get(control)]


class Guardrail(Section):
    tolerance: Fraction = 0.0
    limit: Share | None = None


class Stage(Section):
    split: dict[Name, TrafficPercent] = Field(min_length=1)
    hold: Duration = timedelta(0)
    at: Instant | None = None
    approval: bool = False
    min_units: Count | None = None
    deadline: Duration | None = None

    def contradictions(self) -> Iterator[tuple[Place, str]]:
        total = sum(self.split.values())
        if not 0 < total <= 100.05:  # thirds are written 33.34
            yield ("split",), f"adds up to {total:g}; a split is in percent of traffic, above 0 and up to 100"


class Defaults(Section):
    """What an experiment may say, and a plan may say for all of them."""

    control: Name = "control"
    alpha: ErrorRate = 0.05
    srm_alpha: ErrorRate = 0.001
    on_srm: Literal["hold", "abort"] = "hold"
    guardrails: dict[Name, Annotated[Guardrail, BeforeValidator(lambda given: given or {})]] = {}
    invariants: list[Name] = []
    metrics: list[Name] | None = None
    gate: Literal["proof", "soak"] = "proof"
    mode: Literal["act", "observe"] = "act"
    min_units: Count = 0
    deadline: Duration = timedelta(days=7)
    advance_during: Hours | None = None
    settle: Duration = timedelta(seconds=60)
    contamination: Annotated[Fraction, Field(gt=0, le=1)] = 0.01
    twyman: Annotated[Fraction, Field(gt=0)] = 1.0
    degradation: Annotated[Fraction, Field(gt=0)] = 1.0
    owner: Name | None = None
    link: HttpUrl | None = None
    runbook: HttpUrl | None = None
    flag: Annotated[Flag | None, BeforeValidator(lambda given: None if given == "off" else given)] = None


class Experiment(Defaults):
    ramp: list[Stage] = Field(min_length=1)
    since: Instant | None = None
    start_stage: int = Field(default=0, ge=0)

    @property
    def arms(self) -> list[str]:
        """Every variant of the ramp, the control first."""
        return list(dict.fromkeys([self.control, *(arm for stage in self.ramp for arm in stage.split)]))

    @property
    def is_adopted(self) -> bool:
        """It ran before it was watched, so what its units did earlier may be treated history."""
        return self.since is not None or self.start_stage > 0

    @property
    def moves_flag(self) -> bool:
        return self.flag is not None and self.mode == "act"

    def contradictions(self) -> Iterator[tuple[Place, str]]:
        in_splits = list(dict.fromkeys(arm for stage in self.ramp for arm in stage.split))
        if self.control not in in_splits:
            yield ("control",), f"the control {self.control!r} is in no split; {suggest(self.control, in_splits)}"
        elif not any(compared_arms(stage.split, self.control) for stage in self.ramp):
            yield ("ramp",), "no stage gives traffic to both the control and a treatment, so nothing is compared"
        if self.start_stage >= len(self.ramp):
            yield ("start_stage",), f"stages count from 0, so the last is {len(self.ramp) - 1}"
        for index, metric in enumerate(self.invariants):
            if metric in self.guardrails:
                yield ("invariants", index), f"{metric!r} is a guardrail too; keep it in one of the two"
        latest = None
        for number, stage in enumerate(self.ramp):
            if stage.at and latest and stage.at <= latest:
                yield ("ramp", number, "at"), f"must be later than the stage before ({latest.isoformat()})"
            latest = stage.at or latest
            if stage.approval and (stage.at or not number):
                why = "it starts at its `at`" if stage.at else "it starts with the data"
                yield ("ramp", number, "approval"), f"cannot be awaited, since {why}; put it on a stage that waits"


class Exclusion(Section):
    where: Where = {}
    rate: Rate | None = None


class Plan(Section):
    metrics: dict[Name, Metric] = {}
    defaults: Defaults = Defaults()
    experiments: dict[Name, Experiment] = Field(min_length=1)
    receivers: dict[Name, Receiver] = {}
    flag_services: dict[Name, FlagService] = {}
    segments: list[Name] = Field(default=[], max_length=MAX_SEGMENTS)
    exclude: Exclusion = Exclusion()
    lateness: Duration = timedelta(minutes=10)
    history: Duration = timedelta(days=14)
    stale_after: Duration = timedelta(minutes=1)

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults(cls, given: Any) -> Any:
        try:
            Defaults.model_validate(shared := given["defaults"])
            experiments = {name: _with_defaults(own, shared) for name, own in given["experiments"].items()}
        except (AttributeError, KeyError, TypeError, ValueError):
            return given  # validation reports it, once and in its place
        return given | {"experiments": experiments}

    def recipients(self, action: str, experiment: str, cause: str = "") -> list[str]:
        """The receivers that the outbox owes such a decision. The experiment may have left the plan."""
        settings = self.experiments.get(experiment)
        owner, is_observed = (settings.owner, settings.mode == "observe") if settings else (None, False)
        # A webhook may well switch a flag.
        is_withheld = is_observed and action in ("abort", "advance")
        return [
            name
            for name, receiver in self.receivers.items()
            if receiver.is_owed(action, owner, cause) and not (is_withheld and receiver.kind == "webhook")
        ]

    def flag_service_of(self, experiment: str) -> str | None:
        """The name of the service that holds the experiment's flag, if it has one."""
        flag = self.experiments[experiment].flag
        return flag.service_among(self.flag_services) if flag else None

    def metrics_of(self, experiment: Experiment) -> list[str]:
        if experiment.metrics is None:
            return list(self.metrics)
        named = [*experiment.guardrails, *experiment.invariants, *experiment.metrics]
        parts = [part for name in named if name in self.metrics for part in self.metrics[name].parts]
        return list(dict.fromkeys(named + parts))

    def least_hold(self, experiment: Experiment, number: int, is_change: bool) -> timedelta:
        """A stage's `hold`, or if longer, the time for flags to settle and for events to happen and arrive."""
        metrics = [self.metrics[name] for name in experiment.guardrails]
        metrics += [self.metrics[part] for metric in metrics for part in metric.parts]
        window = max((metric.window for metric in metrics if metric.window), default=timedelta(0))
        settle = experiment.settle if is_change else timedelta(0)
        return max(experiment.ramp[number].hold, settle + window + self.lateness)

    def contradictions(self) -> Iterator[tuple[Place, str]]:
        for place, metric in self._references():
            if metric not in self.metrics:
                yield place, f"{metric!r} is not under `metrics`; {suggest(metric, self.metrics)}"
            elif place[0] == "metrics" and self.metrics[metric].kind not in PER_UNIT_KINDS:
                yield place, f"a part must be a conversion, count or sum, and {metric!r} is not"
            elif place[0] == "metrics" and self.metrics[metric].cap == "auto":
                yield place, f"a part needs a fixed cap or none, and {metric!r} has `cap: auto`"
        for name, experiment in self.experiments.items():
            service = self.flag_services.get(self.flag_service_of(name) or "") if self.flag_services else None
            if service and service.kind == "flagd":
                yield from ((("experiments", name, *place), each) for place, each in _served_flag_problems(experiment))
            is_gated = any(not stage.at for stage in experiment.ramp[experiment.start_stage + 1 :])
            can_pass = experiment.gate == "soak" or any(each.tolerance for each in experiment.guardrails.values())
            if experiment.moves_flag and is_gated and not can_pass:
                problem = "a ramp that moves itself needs a guardrail with a `tolerance`, or `gate: soak`"
                yield ("experiments", name, "guardrails"), problem
            for metric in self._floors_without_windows(experiment):
                problem = f"{metric!r} starts from 0 in every stage; give that metric a `window` in which to reach this"
                yield ("experiments", name, "guardrails", metric, "limit"), problem
            if (count := len(self.metrics_of(experiment))) > MAX_METRICS_PER_EXPERIMENT:
                problem = f"follows {count} metrics and the limit is {MAX_METRICS_PER_EXPERIMENT}"
                yield ("experiments", name), f"{problem}; list the ones it needs under its own `metrics` key"
        ramps = {
            name: Ramp(each.flag, each.arms, [stage.split for stage in each.ramp])
            for name, each in self.experiments.items()
            if each.flag
        }
        yield from ((("experiments", *place), problem) for place, problem in flag_problems(self.flag_services, ramps))

    def _floors_without_windows(self, experiment: Experiment) -> Iterator[str]:
        for name, guardrail in experiment.guardrails.items():
            if (metric := self.metrics.get(name)) and metric.side < 0 < (guardrail.limit or 0):
                parts = [self.metrics[part] for part in metric.parts if part in self.metrics] or [metric]
                if metric.starts_from_nothing and not all(part.window for part in parts):
                    yield name

    def _references(self) -> Iterator[tuple[Place, str]]:
        """Every use of a metric's name. One that comes from the defaults is listed there only."""
        for name, metric in self.metrics.items():
            yield from ((("metrics", name, "parts", part), part) for part in metric.parts)
        shared = dict(_named_metrics(self.defaults))
        yield from ((("defaults", *place), metric) for place, metric in shared.items())
        for name, experiment in self.experiments.items():
            own = ((place, each) for place, each in _named_metrics(experiment) if each not in shared.values())
            yield from ((("experiments", name, *place), each) for place, each in own)


def _served_flag_problems(experiment: Experiment) -> Iterator[tuple[Place, str]]:
    if experiment.mode == "observe":
        yield ("mode",), "cannot be observe, since rampguard itself serves a flagd flag"
    for number, stage in enumerate(experiment.ramp):
        if stage.at and number > experiment.start_stage:
            problem = "says when somebody else moves the flag, and nobody else can move this one"
            yield ("ramp", number, "at"), f"{problem}; use `hold`, `approval` or `advance_during`"


def _named_metrics(settings: Defaults) -> Iterator[tuple[Place, str]]:
    yield from ((("guardrails", each), each) for each in settings.guardrails)
    for key, names in (("invariants", settings.invariants), ("metrics", settings.metrics or [])):
        yield from (((key, index), each) for index, each in enumerate(names))


def _with_defaults(own: dict[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
    """Guardrails and the flag merge key by key, and `off` drops a shared one. Any other key replaces the default."""
    guardrails = dict(shared.get("guardrails", {}))
    for metric, settings in own.get("guardrails", {}).items():
        if metric in guardrails and settings == "off":
            del guardrails[metric]
        elif isinstance(settings or {}, dict):
            guardrails[metric] = (guardrails.get(metric) or {}) | (settings or {})
        else:
            guardrails[metric] = settings
    merged = shared | own | {"guardrails": guardrails}
    if isinstance(shared.get("flag"), dict) and isinstance(own.get("flag"), dict):
        merged["flag"] = shared["flag"] | own["flag"]
    return merged
