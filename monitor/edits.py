"""How a plan differs from what the log last recorded. A guardrail that has changed gets new totals."""

import hashlib
from collections.abc import Mapping

from pydantic import BaseModel

from monitor.decisions import Decision, identity
from monitor.plan import Plan
from monitor.quantities import iso
from monitor.standing import Standing

WHOLE_PLAN = ""  # in place of an experiment's name


def _digest(*sections: BaseModel) -> str:
    """Without defaults, so that a release which adds a key changes nothing."""
    texts = (each.model_dump_json(exclude_defaults=True, warnings=False) for each in sections)
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:16]


def guardrail_epochs(plan: Plan, name: str, standing: Standing) -> dict[str, tuple[str, int]]:
    """Each guardrail's digest and epoch. They are the same before and after the edit is recorded."""
    unused = 0 if standing.digest is None else 1 + max((epoch for _, epoch in standing.guardrails.values()), default=0)
    epochs = {}
    for metric, guardrail in plan.experiments[name].guardrails.items():
        digest = _digest(guardrail, *(plan.metrics[each] for each in (metric, *plan.metrics[metric].parts)))
        known, epoch = standing.guardrails.get(metric, (None, 0))
        epochs[metric] = (digest, epoch if digest == known else unused)
    return epochs


def record_edits(plan: Plan, source: bytes, standings: Mapping[str, Standing], now: int, author: str) -> list[Decision]:
    """`standings` must give one for any name. The log gets digests, since a URL in the plan may be a secret."""
    decisions = []

    def record(name: str, reason: str, digest: str | None, guardrails: Mapping[str, object]) -> None:
        own_id = identity(name, len(standings[name].decisions), now, "reload")
        details = {"digest": digest, "guardrails": guardrails}
        decisions.append(Decision(own_id, iso(now), name, 0, "reload", "plan", None, None, {}, reason, details, author))

    if (digest := hashlib.sha256(source).hexdigest()) != standings[WHOLE_PLAN].digest:
        record(WHOLE_PLAN, f"The plan with the SHA-256 {digest} is in force.", digest, {})
    for name, experiment in plan.experiments.items():
        standing, digest = standings[name], _digest(experiment)
        epochs = guardrail_epochs(plan, name, standing)
        if standing.digest is None:
            record(name, "It entered the plan.", digest, epochs)
        elif (digest, epochs) != (standing.digest, standing.guardrails):
            changed = ", ".join(metric for metric in epochs if epochs[metric] != standing.guardrails.get(metric))
            afresh = f" The evidence on {changed} starts afresh." if changed else ""
            record(name, f"Its settings changed.{afresh}", digest, epochs)
    for name in sorted(standings.keys() - plan.experiments.keys() - {WHOLE_PLAN}):
        if standings[name].digest is not None:
            record(name, "It left the plan.", None, {})
    return decisions
