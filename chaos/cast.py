"""The experiments of a run, and their plan."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime

HOUR = 3600
BACKLOG = 6 * HOUR
LATENESS = 120  # seconds: longer than a broker's restart delays a producer, and short enough for ramps to climb
EVEN = {"control": 50, "treatment": 50}
STEADY, STAGED = "steady", "staged"
_RAMPS = 12


@dataclass(frozen=True)
class Cast:
    began: float
    faults: int

    @property
    def history_start(self) -> int:
        return int(self.began) - BACKLOG - HOUR

    @property
    def second_stage(self) -> int:
        """When STAGED begins it: early in the faults, so that most of them bear on what is recounted."""
        return int(self.began) + 20 + self.faults

    @property
    def harmful(self) -> list[str]:
        return [f"harmful-{number}" for number in range(max(2, min(25, self.faults // 4)))]

    @property
    def ramps(self) -> list[str]:
        return [f"ramp-{number}" for number in range(_RAMPS)]

    def first_splits(self) -> dict[str, dict[str, int]]:
        """Of the experiments that have flags."""
        return dict.fromkeys(self.harmful, EVEN) | dict.fromkeys(self.ramps, _split(0))

    def _stages(self, ramp: int) -> list[dict[str, object]]:
        """Gates fall due one after another, every few seconds, and so in the middle of every kind of fault."""
        first = int(self.began) - self.history_start + 15 + 10 * ramp
        holds = [first, *[LATENESS + 5 + 3 * ramp] * min(30, 2 + self.faults // 8)]
        return [{"split": _split(stage), "hold": f"{hold}s"} for stage, hold in enumerate(holds)]

    def plan(self, flag_hook: str, receivers: dict[str, str]) -> str:
        """From the URLs."""
        signed = {"kind": "webhook", "secret_env": "HOOK_SECRET"}
        date = datetime.fromtimestamp(self.second_stage, UTC).isoformat()
        experiments = {
            STEADY: {"ramp": [{"split": EVEN}]},
            STAGED: {"ramp": [{"split": EVEN}, {"split": EVEN, "at": date}]},
            **{name: {"flag": {}, "ramp": [{"split": EVEN}], "settle": "10m"} for name in self.harmful},
            **{name: {"flag": {}, "ramp": self._stages(n), "gate": "soak"} for n, name in enumerate(self.ramps)},
        }
        plan = {
            "lateness": f"{LATENESS}s",
            "stale_after": "8s",
            "metrics": {
                "conversion": {"kind": "conversion", "event": "purchase"},
                "orders": {"kind": "count", "event": "purchase"},
                "revenue": {"kind": "sum", "event": "purchase"},
            },
            # Chance must all but never explain a false alarm.
            "defaults": {"alpha": 0.0001, "srm_alpha": 0.0001, "settle": "2s", "guardrails": {"conversion": {}}},
            "flag_services": {"main": signed | {"url": flag_hook}},
            "receivers": {name: signed | {"url": url} for name, url in receivers.items()},
            "experiments": experiments,
        }
        return json.dumps(plan, indent=1)


def _split(stage: int) -> dict[str, int]:
    return {"control": 80 - 2 * stage, "treatment": 20 + 2 * stage}
