"""Prometheus series, made from the status document. Labels come from the plan and fixed lists only."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from monitor.decisions import Cause
from monitor.evidence import DataState
from monitor.gate import VERDICTS
from monitor.plan import Action
from monitor.standing import ExperimentState
from monitor.status import Status
from monitor.steering import Obstacle

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_OUTCOMES = ("delivered", "failed", "refused")
# Other causes have a series only while they hold, since there are many.
_ALWAYS_SHOWN: tuple[Cause, ...] = ("failed_shutdown", "flag_failed", "flag_changed", "stale", "srm", "manual")

_Samples = Iterable[tuple[tuple[str, ...], float | None]]


@dataclass(frozen=True)
class _Alone:
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


@dataclass(frozen=True)
class Exposition:
    status: Status
    reject_reasons: list[str]
    read_until: float  # seconds since the epoch
    lost_records: int
    undelivered: Mapping[str, int]  # for every receiver
    attempts: Mapping[tuple[str, str], int]

    async def render(self) -> bytes:
        """A family at a time, so that a scrape keeps no abort waiting."""
        texts = []
        for family in self.collect():
            texts.append(generate_latest(_Alone(family)))
            await asyncio.sleep(0)
        return b"".join(texts)

    def collect(self) -> Iterator[Metric]:
        yield from self._experiments()
        yield from self._gates()
        yield from self._ramps()
        yield from self._pipeline()

    def _experiments(self) -> Iterator[Metric]:
        experiments = self.status["experiments"].items()
        states = (
            ((name, state), each["state"] == state) for name, each in experiments for state in get_args(ExperimentState)
        )
        yield _family("experiment_state", "1 for the experiment's state.", "experiment state", states)
        stages = (((name,), each["stage"]) for name, each in experiments)
        yield _family("experiment_stage", "The current stage, from 0.", "experiment", stages)
        units = (((name, arm), count) for name, each in experiments for arm, count in each["units"].items())
        yield _family("units", "Units enrolled in the current stage.", "experiment variant", units)
        excluded = (((name, arm), n) for name, each in experiments for arm, n in each["excluded_units"].items())
        yield _family(
            "excluded_units", "Units of the current stage over the rate limit.", "experiment variant", excluded
        )
        mixed = (((name,), each["contaminated_units"]) for name, each in experiments)
        yield _family(
            "contaminated_units", "Units that saw several variants in the current stage.", "experiment", mixed
        )
        strays = (((name,), each["unknown_variant_exposures"]) for name, each in experiments)
        yield _family(
            "unknown_variant_exposures_total", "Exposures to a variant not in the plan.", "experiment", strays
        )

        arms = [
            ((name, metric, arm), values)
            for name, each in experiments
            for metric, by_arm in each["metrics"].items()
            for arm, values in by_arm.items()
        ]
        means = ((labels, values["mean"]) for labels, values in arms)
        yield _family(
            "metric_mean", "Per-unit mean, ratio or quantile in the current stage.", "experiment metric variant", means
        )
        lifts = ((labels, values.get("lift")) for labels, values in arms)
        yield _family("metric_lift_ratio", "Change relative to the control.", "experiment metric variant", lifts)
        for index, end in enumerate(("lower", "upper")):
            ends = ((labels, values["interval"][index]) for labels, values in arms if values.get("interval"))
            meaning = f"The {end} end of the lift's always-valid interval."
            yield _family(f"metric_lift_{end}_ratio", meaning, "experiment metric variant", ends)

        made = Counter((name, decision["action"]) for name, each in experiments for decision in each["decisions"])
        decisions = (((name, action), made[name, action]) for name, _ in experiments for action in get_args(Action))
        yield _family("decisions_total", "Decisions made.", "experiment action", decisions)

    def _gates(self) -> Iterator[Metric]:
        gates = [(name, each["gate"]) for name, each in self.status["experiments"].items() if each["gate"]]
        verdicts = (((name, each), gate["verdict"] == each) for name, gate in gates for each in VERDICTS)
        yield _family("gate_verdict", "1 for the verdict of the current stage's gate.", "experiment verdict", verdicts)
        for name, key, meaning in (
            ("gate_proven", "proven", "1 if harm beyond every tolerance is ruled out."),
            ("gate_needed_units", "units_needed", "Estimated units still to enrol before the gate opens."),
            ("gate_needed_seconds", "seconds_needed", "Estimated time until the gate opens."),
        ):
            yield _family(name, meaning, "experiment", (((each,), gate[key]) for each, gate in gates))

    def _ramps(self) -> Iterator[Metric]:
        experiments = self.status["experiments"].items()
        ramps = [(name, each["ramp"]) for name, each in experiments]
        waits = (((name, each), ramp["waits_for"] == each) for name, ramp in ramps for each in get_args(Obstacle))
        yield _family("ramp_waits_for", "1 for what the next stage waits for.", "experiment obstacle", waits)
        holds = (
            ((name, cause), cause in ramp["holds"])
            for name, ramp in ramps
            for cause in dict.fromkeys([*_ALWAYS_SHOWN, *ramp["holds"]])
        )
        yield _family("hold_open", "1 while a hold with this cause is open.", "experiment cause", holds)
        shares = (((name, arm), share / 100) for name, each in experiments for arm, share in each["split"].items())
        yield _family(
            "split_ratio", "The variant's share of traffic in the current stage.", "experiment variant", shares
        )
        refused = [((), bool(self.status["plan"]["refused"]))]
        yield _family("plan_refused", "1 while this worker's plan file is not in force.", "", refused)

    def _pipeline(self) -> Iterator[Metric]:
        events = self.status["events"]
        yield _family("events_read_total", "Events read, rejected ones included.", "", [((), events["read"])])
        rejected = (((reason,), events["rejected_by_reason"].get(reason, 0)) for reason in self.reject_reasons)
        yield _family("events_rejected_total", "Malformed events.", "reason", rejected)
        yield _family("events_duplicate_total", "Events dropped for a repeated id.", "", [((), events["duplicates"])])
        yield _family(
            "events_excluded_total", "Events dropped by the plan's exclude.where.", "", [((), events["excluded"])]
        )
        yield _family(
            "records_lost_total", "Records Kafka deleted before they were read.", "", [((), self.lost_records)]
        )
        states = (((state,), self.status["data"]["state"] == state) for state in get_args(DataState))
        yield _family("data_state", "1 for the state of the data.", "state", states)
        read_until = [((), self.read_until)]
        yield _family("read_until_timestamp_seconds", "The statistics cover all that arrived by then.", "", read_until)
        waiting = (((name,), count) for name, count in self.undelivered.items())
        yield _family("undelivered_decisions", "Decisions in the outbox.", "receiver", waiting)
        attempts = (
            ((name, outcome), self.attempts.get((name, outcome), 0))
            for name in self.undelivered
            for outcome in _OUTCOMES
        )
        yield _family("delivery_attempts_total", "Deliveries tried by this worker.", "receiver outcome", attempts)


def _family(name: str, meaning: str, labels: str, samples: _Samples) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"rampguard_{name}", meaning, labels=labels.split())
    for values, number in samples:
        if number is not None:
            family.add_metric(values, float(number))
    return family
