"""Whether users are still exposed to a treatment that should be off, whatever its flag says."""

from typing import NamedTuple

from monitor.decisions import Decision, concern_of
from monitor.layout import Layout
from monitor.quantities import SECOND, iso, micros
from monitor.situation import Situation
from monitor.tally import Tally

_ENOUGH_EXPOSURES = 20
_SHORTEST_SAMPLE, _LONGEST_SAMPLE = 2 * SECOND, 3600 * SECOND
# Of the arm's usual rate. Some clients never fetch the flag again.
_CARRIES_ON, _HAS_ENDED = 0.1, 0.02


class _Count(NamedTuple):
    time: int
    exposures: float
    delays: float  # their sum, in seconds from each one's own time to its arrival


class Lingering:
    """Compares counts of exposures from one call to a later one. A new leader starts them afresh."""

    def __init__(self) -> None:
        self._earlier: dict[tuple[str, str], _Count] = {}

    def check(self, at: Situation, layout: Layout, tally: Tally) -> list[Decision]:
        experiment, decisions = at.experiment, []
        for index, arm in enumerate(experiment.arms):
            if not index or not at.standing.is_off(arm):
                continue
            off_since = min(time for each, time in at.standing.off_since.items() if each in (arm, None))
            stages = layout.stages_of[at.name]
            cells = [cell for stage in stages for cell in stage.cells[:, index]]
            now, due = _Count(at.now, *tally.exposures[cells].sum(0).tolist()), off_since + micros(experiment.settle)
            earlier = self._earlier.get((at.name, arm))
            if (
                not earlier
                or earlier.time < due
                or now.exposures < earlier.exposures
                or at.freshness.state != "current"
            ):
                self._earlier[at.name, arm] = now
                continue
            opened = min((int(tally.opened[each.index]) for each in stages if tally.opened[each.index]), default=0)
            usual = max(earlier.exposures, tally.units[cells].sum()) / max(SECOND, at.now - opened * SECOND)
            verdict = _carries_on(earlier, now, usual if opened else 0, due)
            if verdict is None and now.time - earlier.time < _LONGEST_SAMPLE:
                continue
            self._earlier[at.name, arm] = now
            hold = at.standing.holds.get(concern_of("failed_shutdown", arm))
            if verdict and not at.standing.has_failed_shutdown:
                reason = (
                    f"Failed shutdown: {arm} should be off since {iso(off_since - off_since % SECOND)}, and had "
                    f"{now.exposures - earlier.exposures:,.0f} exposures in the last "
                    f"{(now.time - earlier.time) // SECOND:,} s. If flags take longer to reach clients, raise `settle`."
                )
                decisions.append(at.decision("hold", "failed_shutdown", reason, arm))
            elif hold and not verdict:
                decisions.append(at.lift(hold, f"Exposures to {arm} have ended."))
        return decisions


def _carries_on(earlier: _Count, now: _Count, usual_rate: float, due: int) -> bool | None:
    """None while that is not clear."""
    count, span = now.exposures - earlier.exposures, now.time - earlier.time
    if span < _SHORTEST_SAMPLE:
        return None
    if count >= max(_ENOUGH_EXPOSURES, _CARRIES_ON * usual_rate * span):
        # Exposures from before the flag was off may still be on their way.
        mean_time = earlier.time + span / 2 - (now.delays - earlier.delays) / count * SECOND
        return True if mean_time >= due else None
    expected = usual_rate * span
    return False if expected >= _ENOUGH_EXPOSURES / _CARRIES_ON and count <= _HAS_ENDED * expected else None
