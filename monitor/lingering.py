"""Whether users are still exposed to a treatment that should be off, whatever its flag says."""

from typing import NamedTuple

from monitor.decisions import Decision, concern_of
from monitor.layout import StageView
from monitor.quantities import SECOND, iso, micros
from monitor.situation import Situation
from monitor.tally import Tally

_ENOUGH_EXPOSURES = 20
_SHORTEST_SAMPLE, _LONGEST_SAMPLE = 2 * SECOND, 3600 * SECOND
# Of the arm's usual rate. Some clients never fetch the flag again.
_CARRIES_ON, _HAS_ENDED = 0.1, 0.02


class _Count(NamedTuple):
    time: int
    exposures: int
    delays: int  # their sum, in seconds from each one's own time to its arrival


class Lingering:
    """Compares counts of exposures from one call to a later one. A new leader starts them afresh."""

    def __init__(self) -> None:
        self._earlier: dict[tuple[str, str], _Count] = {}

    def check(self, at: Situation, stages: list[StageView], tally: Tally) -> list[Decision]:
        aborted = filter(at.standing.is_off, at.experiment.arms[1:])
        return [decision for arm in aborted if (decision := self._check_arm(at, arm, stages, tally))]

    def _check_arm(self, at: Situation, arm: str, stages: list[StageView], tally: Tally) -> Decision | None:
        off_since = min(time for each, time in at.standing.off_since.items() if each in (arm, None))
        cells = [cell for stage in stages for cell in stage.cells[:, at.experiment.arms.index(arm)]]
        now, due = _Count(at.now, *tally.exposures[cells].sum(0).tolist()), off_since + micros(at.experiment.settle)
        earlier = self._earlier.setdefault((at.name, arm), now)
        if earlier.time < due or now.exposures < earlier.exposures or at.freshness.state != "current":
            self._earlier[at.name, arm] = now
            return None

        opened = min((int(tally.opened[each.index]) for each in stages if tally.opened[each.index]), default=0)
        seconds_on = max(1, off_since / SECOND - opened)
        # Exposures that have lingered are no measure of what was usual.
        recorded = (each.details.get("usual_rate") for each in at.standing.decisions if each.variant == arm)
        usual = next(filter(None, recorded), max(earlier.exposures, int(tally.units[cells].sum())) / seconds_on)
        count, span = now.exposures - earlier.exposures, now.time - earlier.time
        expected = usual * span / SECOND
        is_telling = max(count, _CARRIES_ON * expected) >= _ENOUGH_EXPOSURES
        if span < (_SHORTEST_SAMPLE if is_telling else _LONGEST_SAMPLE):
            return None
        self._earlier[at.name, arm] = now

        if hold := at.standing.holds.get(concern_of("failed_shutdown", arm)):
            return at.lift(hold, f"Exposures to {arm} have ended.") if count <= _HAS_ENDED * expected else None
        if at.standing.has_failed_shutdown or count < max(_ENOUGH_EXPOSURES, _CARRIES_ON * expected):
            return None
        if earlier.time + span / 2 - (now.delays - earlier.delays) / count * SECOND < due:
            return None  # they are from before the flag was off, and came late
        reason = (
            f"Failed shutdown: {arm} should be off since {iso(off_since - off_since % SECOND)}, and had {count:,} "
            f"exposures in the last {span // SECOND:,} s. If flags take longer to reach clients, raise `settle`."
        )
        return at.decision("hold", "failed_shutdown", reason, arm, usual_rate=usual)
