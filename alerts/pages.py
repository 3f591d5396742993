"""What people are told about an incident, as plain text for each service to lay out."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from urllib.parse import quote

from pydantic import HttpUrl

from alerts.incidents import Incident
from monitor.decisions import Decision
from monitor.plan import Plan
from monitor.receivers import Severity, severity_of

_HEADINGS = {"abort": "Abort", "hold": "Hold", "warn": "Warning", "advance": "New stage", "complete": "Completed"}
_NAMES_SHOWN = 10
_PLACEHOLDERS = ("{experiment}", "%7Bexperiment%7D")  # in a query, and as a URL's path is normalised


@dataclass(frozen=True)
class Page:
    id: str
    severity: Severity
    title: str
    lines: list[str]
    facts: dict[str, str]  # for routing; the same throughout the incident
    links: dict[str, str]  # `Experiment` and `Runbook`, where the plan has them
    began: datetime
    ended: datetime | None


def write_page(plan: Plan, incident: Incident) -> Page:
    first, end = incident.first, incident.end
    facts: dict[str, str | None] = {"action": first.action, "cause": first.cause}
    if fault := incident.shared_fault:
        # Named by its time, which stays the same if its first experiment leaves the plan.
        identity = f"{first.cause}_{hashlib.sha256((first.ts + fault).encode()).hexdigest()[:24]}"
        names = list(dict.fromkeys(each.experiment for each in incident.decisions))
        title = f"Hold: {fault} in {names[0] if len(names) == 1 else f'{len(names):,} experiments'}"
        units = sum({each.experiment: sum(each.units.values()) for each in incident.decisions}.values())
        figures = [f"Held: {some_of(names)}.", f"Exposed: {units:,} users, counted once in each experiment."]
    else:
        identity, names, figures = first.id, [first.experiment], list(_figures(first))
        facts |= {"experiment": first.experiment, "owner": plan.experiments[first.experiment].owner}
        facts |= {"variant": first.variant, "metric": first.metric}
        about = ", ".join(filter(None, (first.cause, first.metric, first.variant)))
        heading = "Failed shutdown" if first.cause == "failed_shutdown" else _HEADINGS[first.action]
        title = f"{heading}: {first.experiment} ({about})"
    lines = [first.reason, *figures, *_what_was_done(plan, incident)]
    if end:
        title, lines = f"Resolved. {title}", [_ending(end), *lines]
    began = datetime.fromisoformat(first.ts)
    return Page(
        id=identity,
        severity=severity_of(first.action, first.cause),
        title=_one_line(title),
        lines=list(map(_one_line, lines)),
        facts={key: value for key, value in facts.items() if value},
        links=dict(_links(plan, names)),
        began=began,
        # The worker that ended it may have had a slower clock.
        ended=max(began, datetime.fromisoformat(end.ts)) if end else None,
    )


def clip(text: str, most_bytes: int) -> str:
    """In bytes, which is safe however a service counts characters."""
    encoded = text.encode()
    return text if len(encoded) <= most_bytes else encoded[: most_bytes - 3].decode(errors="ignore") + "..."


def some_of(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _one_line(text: str) -> str:
    """So that a name or a property's value cannot pose as a line of the page."""
    return "".join(each if each.isprintable() else " " for each in text)


def _figures(decision: Decision) -> Iterator[str]:
    if decision.metric:
        lift, interval = decision.details.get("lift"), decision.details.get("interval")
        size = "unknown" if lift is None else f"{lift:+.1%}"
        bounds = f"interval {interval[0]:+.1%} to {interval[1]:+.1%}" if interval else "no interval"
        yield f"Effect on {decision.metric} over stage {decision.stage}: {size} ({bounds})."
    arms = ", ".join(f"{count:,} in {arm}" for arm, count in decision.units.items())
    yield f"Exposed in stage {decision.stage}: {sum(decision.units.values()):,} users ({arms})."


def _what_was_done(plan: Plan, incident: Incident) -> Iterator[str]:
    first, experiment = incident.first, plan.experiments[incident.first.experiment]
    owed = {name for each in incident.decisions for name in plan.recipients(first.action, each.experiment, each.cause)}
    if webhooks := sorted(name for name in owed if plan.receivers[name].kind == "webhook"):
        yield f"rampguard sent this decision to the webhook{'s' * (len(webhooks) > 1)} {some_of(webhooks)}."
    if first.action == "hold" and first.cause not in ("failed_shutdown", "deadline"):
        yield "The ramp waits. No flag was changed."
    elif first.action == "abort" and experiment.mode == "observe":
        yield "Nothing was switched off, because of `mode: observe`."
    elif first.action == "abort" and experiment.flag:
        flag = f"the flag {experiment.flag.key_for(first.experiment)} in {plan.flag_service_of(first.experiment)}"
        if not incident.outcome:
            yield f"rampguard is switching the treatment off in {flag}, and pages again if that fails."
        else:
            done = f"took {first.variant} out of" if incident.outcome.cause == "dropped_arm" else "switched off"
            yield f"rampguard {done} {flag}, confirmed at {incident.outcome.ts}."
    elif first.action == "abort":
        yield "The plan gives this experiment no flag to switch, so check that the treatment is off."


def _ending(end: Decision) -> str:
    usual = {"restart": "Restarted", "retired": "Retired"}.get(end.cause, "Ended with its stage")
    how = {"resume": "Lifted", "abort": "Superseded by an abort"}.get(end.action, usual)
    return f"{how} at {end.ts}. What follows is from when it began."


def _links(plan: Plan, names: list[str]) -> Iterator[tuple[str, str]]:
    """For several experiments, the link that they share, or else the default if that names none of them."""
    for label, key in (("Experiment", "link"), ("Runbook", "runbook")):
        for sources in ([plan.experiments[name] for name in names], [plan.defaults] * len(names)):
            urls = {_filled(getattr(source, key), name) for source, name in zip(sources, names, strict=True)}
            if len(urls) == 1:
                yield from ((label, url) for url in urls if url)
                break


def _filled(template: HttpUrl | None, experiment: str) -> str:
    url = str(template or "")
    for placeholder in _PLACEHOLDERS:
        url = url.replace(placeholder, quote(experiment, safe=""))
    return quote(url, safe="%/:?#[]@!$&'()*+,;=")
