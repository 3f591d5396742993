"""What a plan may say, and the rules that span several of its keys."""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from difflib import get_close_matches
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, HttpUrl, model_validator

from monitor.quantities import (
    ALWAYS,
    NEVER,
    Duration,
    ErrorRate,
    Fraction,
    Instant,
    TrafficPercent,
    micros,
)

EXPOSURE = "exposure"
MAX_METRICS_PER_EXPERIMENT = 64

Name = Annotated[str, Field(min_length=1, max_length=200)]
Action = Literal["abort", "hold", "resume", "advance", "complete", "warn"]
Place = tuple[str | int, ...]


class Contradictions(ValueError):
    """Problems between keys, each with its place below the model that raised it."""

    def __init__(self, problems: list[tuple[Place, str]]) -> None:
        super().__init__("; ".join(message for _, message in problems))
        self.problems = problems


def suggest(word: str, choices: Iterable[str]) -> str:
    by_lower_case = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.7):
        return f"did you mean {by_lower_case[close[0]]!r}?"
    return f"choose from: {', '.join(by_lower_case.values())}" if by_lower_case else "none is defined"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def contradictions(self) -> Iterator[tuple[Place, str]]:
        return iter(())

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if problems := list(self.contradictions()):
            raise Contradictions(problems)
        return self


class Metric(Section):
    kind: Literal["conversion", "count", "sum"]
    event: Name
    better: Literal["higher", "lower"] = "higher"

    def contradictions(self) -> Iterator[tuple[Place, str]]:
        if self.event == EXPOSURE:
            yield ("event",), "exposures enrol units and cannot be a metric; name another event"


class Guardrail(Section):
    tolerance: Fraction = 0.0


class Stage(Section):
    split: dict[Name, TrafficPercent] = Field(min_length=1)
    hold: Duration = timedelta(0)
    at: Instant | None = None

    def split_in_words(self) -> str:
        return ", ".join(f"{arm} {percent:g}%" for arm, percent in self.split.items())

    def contradictions(self) -> Iterator[tuple[Place, str]]:
        total = sum(self.split.values())
        if not 0 < total <= 100.05:  # thirds are written 33.34
            yield ("split",), f"adds up to {total:g}; a split is in percent of traffic, above 0 and up to 100"


class Experiment(Section):
    control: Name = "control"
    alpha: ErrorRate = 0.05
    srm_alpha: ErrorRate = 0.001
    on_srm: Literal["hold", "abort"] = "hold"
    guardrails: dict[Name, Annotated[Guardrail, BeforeValidator(lambda given: given or {})]] = {}
    metrics: list[Name] | None = None
    ramp: list[Stage] = Field(min_length=1)
    settle: Duration = timedelta(seconds=60)
    since: Instant | None = None
    start_stage: int = Field(default=0, ge=0)

    @property
    def arms(self) -> list[str]:
        """Every variant of the ramp, the control first."""
        return list(dict.fromkeys([self.control, *(arm for stage in self.ramp for arm in stage.split)]))

    def treatments(self, stage: int) -> list[str]:
        """The arms that this stage can compare with its control."""
        split = self.ramp[stage].split
        return [arm for arm in self.arms[1:] if split.get(arm)] if split.get(self.control) else []

    def schedule(self) -> dict[int, tuple[int, int]]:
        """Start and end of each stage whose start is known, in order."""
        first_times = (self.since, self.ramp[self.start_stage].at)
        starts = {self.start_stage: max((micros(time) for time in first_times if time), default=ALWAYS)}
        for number, stage in enumerate(self.ramp):
            if number > self.start_stage and stage.at:
                starts[number] = max(micros(stage.at), starts[self.start_stage])
        ends = [*list(starts.values())[1:], NEVER]
        spans = zip(starts, starts.values(), ends, strict=True)
        return {number: (start, end) for number, start, end in spans if start < end}

    def contradictions(self) -> Iterator[tuple[Place, str]]:
        in_splits = list(dict.fromkeys(arm for stage in self.ramp for arm in stage.split))
        if self.control not in in_splits:
            yield ("control",), f"the control {self.control!r} is in no split; {suggest(self.control, in_splits)}"
        elif not any(self.treatments(stage) for stage in range(len(self.ramp))):
            yield ("ramp",), "no stage gives traffic to both the control and a treatment, so nothing is compared"
        if self.start_stage >= len(self.ramp):
            yield ("start_stage",), f"stages count from 0, so the last is {len(self.ramp) - 1}"
        latest = None
        for number, stage in enumerate(self.ramp):
            if stage.at and latest and stage.at <= latest:
                yield ("ramp", number, "at"), f"must be later than the stage before ({latest.isoformat()})"
            latest = stage.at or latest


class Receiver(Section):
    kind: Literal["webhook"]
    url: HttpUrl
    secret_env: Name | None = None
    secret_file: str | None = None
    actions: list[Action] | None = Field(default=None, min_length=1)

    def wants(self, action: Action) -> bool:
        return self.actions is None or action in self.actions

    def contradictions(self) -> Iterator[tuple[Place, str]]:
        if (self.secret_env is None) == (self.secret_file is None):
            yield (), "say where the signing secret is with exactly one of secret_env and secret_file"
        elif (self.secret_env or "").startswith("whsec_"):
            yield ("secret_env",), "takes the name of an environment variable, not the secret itself"


class Plan(Section):
    metrics: dict[Name, Metric] = {}
    experiments: dict[Name, Experiment] = Field(min_length=1)
    receivers: dict[Name, Receiver] = {}
    lateness: Duration = timedelta(minutes=10)
    stale_after: Duration = timedelta(minutes=1)

    def metrics_of(self, experiment: Experiment) -> list[str]:
        if experiment.metrics is None:
            return list(self.metrics)
        return list(dict.fromkeys([*experiment.guardrails, *experiment.metrics]))

    def contradictions(self) -> Iterator[tuple[Place, str]]:
        for name, experiment in self.experiments.items():
            named: list[tuple[Place, str]] = [(("guardrails", each), each) for each in experiment.guardrails]
            named += [(("metrics", index), each) for index, each in enumerate(experiment.metrics or [])]
            for place, metric in named:
                if metric not in self.metrics:
                    problem = f"{metric!r} is not under `metrics`; {suggest(metric, self.metrics)}"
                    yield ("experiments", name, *place), problem
            if (count := len(self.metrics_of(experiment))) > MAX_METRICS_PER_EXPERIMENT:
                problem = f"follows {count} metrics and the limit is {MAX_METRICS_PER_EXPERIMENT}"
                yield ("experiments", name), f"{problem}; list the ones it needs under its own `metrics` key"
