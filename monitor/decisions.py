"""A decision: an entry in the log from which every experiment's state follows."""

import hashlib
from datetime import datetime
from typing import Any, Literal

import msgspec

from monitor.quantities import micros
from monitor.receivers import Action

# These are for the audit log, and reach no receiver.
Record = Literal["request", "withdraw", "confirm", "approve", "add", "reload", "recover"]
Cause = Literal[
    "guardrail",
    "limit",
    "srm",
    "stale",
    "schedule",
    "no_control",
    "contamination",
    "unknown_variant",
    "invariant",
    "twyman",
    "imbalance",
    "degraded",
    "outlier",
    "excluded",
    "silent",
    "denominator",
    "gate",
    "approval",
    "deadline",
    "manual",
    "restart",
    "retired",
    "dropped_arm",
    "plan",
    "flag",
    "flag_changed",
    "flag_failed",
    "failed_shutdown",
    "recovered",
    "lost",
]
Concern = tuple[Cause, str | None, str | None]  # cause, variant, metric
AUTOMATIC = "rampguard"  # the author of what no person asked for


def concern_of(cause: Cause, variant: str | None = None, metric: str | None = None) -> Concern:
    """What a hold is about. Metrics hold apart; a mismatch is one concern whichever arm is short."""
    is_per_variant = cause == "failed_shutdown" or (metric and cause != "outlier")
    return (cause, variant if is_per_variant else None, metric)


def identity(*facts: object) -> str:
    return f"dec_{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}"


def time_of(text: str) -> int:
    return micros(datetime.fromisoformat(text))


class Decision(msgspec.Struct, frozen=True):
    id: str
    ts: str
    experiment: str  # empty if it is about the plan as a whole
    stage: int
    action: Action | Record
    cause: Cause
    variant: str | None
    metric: str | None
    units: dict[str, int]
    reason: str
    details: dict[str, Any] = {}
    author: str = AUTOMATIC

    @property
    def concern(self) -> Concern:
        return concern_of(self.cause, self.variant, self.metric)

    @property
    def time(self) -> int:
        return time_of(self.ts)
