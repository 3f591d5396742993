"""The incidents that the stored decisions add up to for one receiver. Every worker derives the same ones."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from monitor.decisions import Decision
from monitor.plan import Plan
from monitor.receivers import Receiver
from monitor.standing import outlasts_abort


@dataclass(eq=False)
class Incident:
    decisions: list[Decision]  # several only for a shared fault: a hold for each experiment that it reaches
    end: Decision | None = None
    outcome: Decision | None = None  # of an abort: the flag's confirmation

    @property
    def first(self) -> Decision:
        return self.decisions[0]

    @property
    def shared_fault(self) -> str | None:
        return _shared_fault(self.first)


class Incidents:
    """Follows `log`, which its owner appends to."""

    def __init__(self, plan: Plan, receiver: Receiver, log: Sequence[Decision]) -> None:
        self.plan, self._receiver, self._log = plan, receiver, log
        self._followed = 0
        self._all: list[Incident] = []
        self._touched: defaultdict[str, list[Incident]] = defaultdict(list)  # by decision id
        # By experiment: its decisions that can end, each with its incident.
        self._open: defaultdict[str, list[tuple[Decision, Incident]]] = defaultdict(list)
        self._shared: dict[str | None, Incident] = {}  # the latest for each fault

    def touched_by(self, decision: Decision) -> list[Incident]:
        """The one that it began, if any, then those that it ended."""
        self._catch_up()
        return self._touched.get(decision.id, [])

    def all(self) -> list[Incident]:
        self._catch_up()
        return self._all

    def _catch_up(self) -> None:
        for decision in self._log[self._followed :]:
            # An experiment that has left the plan never resumes, and would keep a shared incident open.
            if experiment := self.plan.experiments.get(decision.experiment):
                ending = [each for each in self._open[decision.experiment] if _ends(decision, each[0])]
                for beginning, incident in self._open[decision.experiment]:
                    if beginning.action == "abort" and (
                        decision.action == "confirm" or decision.cause == "dropped_arm"
                    ):
                        incident.outcome = incident.outcome or decision
                is_wanted = self._receiver.wants(decision.action, experiment.owner, decision.cause)
                if decision.action != "resume" and is_wanted:
                    self._begin(decision)
                for each in ending:
                    self._open[decision.experiment].remove(each)
                    self._end_if_over(each[1], decision)
        self._followed = len(self._log)

    def _begin(self, decision: Decision) -> None:
        incident = self._shared.get(fault := _shared_fault(decision))
        if incident and not incident.end:
            incident.decisions.append(decision)
        else:
            incident = Incident([decision])
            self._all.append(incident)
            self._touched[decision.id].append(incident)
            if fault:
                self._shared[fault] = incident
        # A warning is over when its stage is, which is news only to a pager.
        if decision.action in ("abort", "hold") or (decision.action == "warn" and self._receiver.is_pager):
            self._open[decision.experiment].append((decision, incident))

    def _end_if_over(self, incident: Incident, decision: Decision) -> None:
        # From the back, since experiments resume in the order in which they were held.
        if not any((each, incident) in self._open[each.experiment] for each in reversed(incident.decisions)):
            incident.end = decision
            self._touched[decision.id].append(incident)


def _shared_fault(decision: Decision) -> str | None:
    """A fault that holds many experiments at once, in words."""
    faults = {
        "stale": "stale data",
        "recovered": "Redis lost its data",
        "lost": "lost records",
        "silent": f"no {decision.details.get('event')} events",
        "degraded": f"worse {decision.metric}",
        "flag_failed": (service := decision.details.get("service")) and f"no answer from the flag service {service}",
    }
    return faults.get(decision.cause) if decision.action == "hold" else None


def _ends(decision: Decision, beginning: Decision) -> bool:
    if decision.action == "resume":
        return beginning.action == "hold" and beginning.concern == decision.concern
    if decision.cause == "retired" or (decision.action, decision.cause) == ("advance", "restart"):
        return True
    if beginning.action == "abort" or (decision.action == "abort" and outlasts_abort(beginning)):
        return False
    return decision.action in ("abort", "complete") or (decision.action, beginning.action) == ("advance", "warn")
