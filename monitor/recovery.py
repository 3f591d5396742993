"""What follows when data is gone: the log, which its copy may not wholly replace, or records of the topics."""

from collections.abc import Iterable

from monitor.decisions import Decision, concern_of, identity
from monitor.edits import WHOLE_PLAN
from monitor.quantities import iso
from monitor.situation import Situation
from monitor.standing import Standing

_REASON = (
    "Redis lost its data. The decisions are back from their copy in Kafka, perhaps without the very last, and the "
    "statistics are rebuilt from what the topics still hold. Check the flag, then run `rampguard resume`."
)


def mark_of_recovery(now: int) -> Decision:
    return Decision(
        identity(now, "recovered"), iso(now), WHOLE_PLAN, 0, "recover", "recovered", None, None, {}, _REASON
    )


def awaits_hold(standing: Standing, whole_plan: Standing) -> bool:
    """Whether the experiment is older than the last recovery, and has not been held for it."""
    recovered_at = whole_plan.recovered_at
    if standing.recovered_at >= recovered_at or standing.aborts or standing.completed_stage is not None:
        return False
    began = next((each for each in reversed(standing.decisions) if each.cause == "restart"), None)
    return bool(standing.decisions) and (began or standing.decisions[0]).time < recovered_at


def hold_for_recovery(at: Situation) -> list[Decision]:
    return [] if concern_of("recovered") in at.standing.holds else [at.decision("hold", "recovered", _REASON)]


def answer_loss(records: int, whole_plan: Standing, experiments: Iterable[Situation], now: int) -> list[Decision]:
    """Note that `records` have been lost in all, and hold whatever is live."""
    reason = (
        f"{records - whole_plan.lost_records:,} records were deleted from Kafka or damaged before they could be "
        "counted, so the statistics lack them and the arms may not be alike. Run `rampguard resume` to go on without "
        "them, or `rampguard restart` to begin afresh."
    )
    own_id, details = identity(now, "lost", records), {"records": records}
    mark = Decision(own_id, iso(now), WHOLE_PLAN, 0, "recover", "lost", None, None, {}, reason, details)
    live = (at for at in experiments if at.is_watched and not at.standing.aborts)
    return [mark, *(at.decision("hold", "lost", reason) for at in live if concern_of("lost") not in at.standing.holds)]
