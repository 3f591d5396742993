"""The HTTP API's routes. They read Redis, so every worker gives the same answer."""

import hashlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
import yaml
from aiohttp import web

from alerts.exposition import CONTENT_TYPE, Exposition
from alerts.outbox import Outbox
from monitor.decisions import Decision
from monitor.quantities import SECOND
from rampguard.api_gates import gate_routes
from rampguard.api_models import COMMANDS, AuditPage, AuditQuery, Condition, Entry, Noted, Outcome, Probed, Stored
from rampguard.controls import Controls, UnknownExperiment
from rampguard.health import Health
from rampguard.openapi import openapi_document
from rampguard.routing import JSON, Call, Rejected, Route, application, decode_json, respond
from rampguard.tokens import Access, Role
from streams.columns import Fault

_EXPERIMENT = "/api/v1/experiments/{name}"


def make_api(controls: Controls, outbox: Outbox, access: Access, health: Health) -> web.Application:
    async def describe(_: Call) -> web.Response:
        return respond(openapi_document(routes))

    routes = [
        *_Reads(controls, outbox, health).routes(),
        *_Changes(controls).routes(),
        *gate_routes(controls),
        *_probes(health),
        Route("GET", "/api/v1/openapi.json", "This document.", describe),
    ]
    return application(routes, access)


def make_starting_api(health: Health, access: Access) -> web.Application:
    """What answers until the worker is whole."""

    async def refuse(_: Call) -> web.Response:
        raise Rejected(503, "this worker is starting")

    return application([*_probes(health), Route("*", "/{rest:.*}", "", refuse, is_public=True)], access)


def _probes(health: Health) -> list[Route]:
    def probe(path: str, summary: str, condition: Callable[[], Condition]) -> Route:
        async def handle(_: Call) -> web.Response:
            return respond(Probed(status=(status := condition())), 200 if status == "ok" else 503)

        return Route("GET", path, summary, handle, answer=Probed, other_answers={503: "No."}, is_public=True)

    return [
        probe("/healthz", "Whether this worker should be left running.", health.liveness),
        probe("/readyz", "Whether this worker should be sent requests.", health.readiness),
    ]


class _Reads:
    def __init__(self, controls: Controls, outbox: Outbox, health: Health) -> None:
        self._controls, self._outbox, self._health = controls, outbox, health

    def routes(self) -> list[Route]:
        unchanged = {304: "It has the ETag in If-None-Match."}
        return [
            Route("GET", "/api/v1/status", "The status document.", self._status),
            Route("GET", _EXPERIMENT, "One experiment of the status document.", self._experiment),
            Route("GET", "/api/v1/audit", "The log, oldest first.", self._audit, query=AuditQuery, answer=AuditPage),
            Route("GET", "/api/v1/flagd", "The flag definition for flagd.", self._flagd, other_answers=unchanged),
            Route("GET", "/metrics", "Prometheus series.", self._metrics, answer_type="text/plain"),
        ]

    async def _status(self, _: Call) -> web.Response:
        await self._controls.refresh()
        return respond(await self._controls.whole_status())

    async def _experiment(self, call: Call) -> web.Response:
        await self._controls.refresh()
        self._controls.require_known(call.name)
        if (status := self._controls.status_of(call.name)) is None:
            raise UnknownExperiment(f"{call.name} is retired; the audit log has its past")
        return respond(status)

    async def _audit(self, call: Call) -> web.Response:
        log, query = self._controls.decisions, call.query
        await log.refresh()
        if query.experiment and not ((standing := log.standings.get(query.experiment)) and standing.decisions):
            self._controls.require_known(query.experiment)
        numbered = enumerate(log.stored[query.after :], query.after + 1)
        wanted = ((seq, each) for seq, each in numbered if query.experiment in (None, each.experiment))
        entries = [_entry(*each) for each in islice(wanted, query.limit)]
        return respond(AuditPage(entries=entries, next=entries[-1].seq if next(wanted, None) else None))

    async def _flagd(self, call: Call) -> web.Response:
        await self._controls.decisions.refresh()
        definition = self._controls.flagd()
        tag = hashlib.sha256(msgspec.json.encode(definition)).hexdigest()[:32]
        is_known = any(each.value in (tag, "*") for each in call.request.if_none_match or ())
        response = web.Response(status=304) if is_known else respond(definition)
        response.headers.update({"ETag": f'"{tag}"', "Cache-Control": "no-cache"})
        return response

    async def _metrics(self, _: Call) -> web.Response:
        controls, board = self._controls, self._controls.board
        waiting = Counter(receiver for receiver, _ in await controls.decisions.undelivered())
        await controls.refresh()
        exposition = Exposition(
            status=await controls.whole_status(),
            reject_reasons=[fault.name.lower() for fault in Fault],
            read_until=min(each.oldest if each else 0 for each in board.progress) / SECOND,
            lost_records=max(each.lost if each else 0 for each in board.progress),
            undelivered={receiver: waiting[receiver] for receiver in controls.live.plan.receivers},
            attempts=self._outbox.attempts,
        )
        body = await exposition.render() + self._health.series()
        return web.Response(body=body, headers={"content-type": CONTENT_TYPE})


class _Changes:
    def __init__(self, controls: Controls) -> None:
        self._controls = controls

    def routes(self) -> list[Route]:
        changes: dict[str, Any] = {"role": Role.WRITE, "answer": Outcome}
        commands = ((f"{_EXPERIMENT}/{each.__name__.lower()}", str(each.__doc__), each) for each in COMMANDS)
        return [
            *(Route("POST", path, summary, self._command, body=body, **changes) for path, summary, body in commands),
            Route("PUT", _EXPERIMENT, "Add an experiment.", self._add, query=Noted, takes_definition=True, **changes),
            Route(
                "POST", "/api/v1/reload", "Reload this worker's plan.", self._reload, Role.WRITE, Noted, answer=Stored
            ),
        ]

    async def _command(self, call: Call) -> web.Response:
        decisions = await self._controls.command(call.name, call.body.decide, call.author, call.body.note)
        return self._outcome(call.name, decisions)

    async def _add(self, call: Call) -> web.Response:
        if len(call.name) > 200 or not call.name.isprintable():
            raise Rejected(400, "a name is at most 200 printable characters")
        definition = _definition(await call.request.read(), call.request.content_type)
        return self._outcome(call.name, await self._controls.add(call.name, definition, call.author, call.query.note))

    async def _reload(self, call: Call) -> web.Response:
        return respond(Stored(decisions=self._entries(await self._controls.reload(call.author, call.body.note))))

    def _outcome(self, name: str, decisions: list[Decision]) -> web.Response:
        controls, entries = self._controls, self._entries(decisions)
        at, after = controls.situation(name), entries[-1].seq if entries else len(controls.decisions.stored)
        was_asked = any(each.action in ("abort", "request") for each in decisions)
        is_owed = at.standing.request or (at.standing.aborts and not at.standing.is_flag_off)
        outcome = Outcome(
            decisions=entries,
            experiment=controls.status_of(name),
            moves_flag=at.experiment.moves_flag,
            flag_pending_after=after if at.experiment.moves_flag and (was_asked or is_owed) else None,
        )
        return respond(outcome)

    def _entries(self, decisions: list[Decision]) -> list[Entry]:
        ids, stored = {each.id for each in decisions}, self._controls.decisions.stored
        return [_entry(seq, each) for seq, each in enumerate(stored, 1) if each.id in ids]


def _entry(seq: int, decision: Decision) -> Entry:
    return Entry(seq=seq, **msgspec.structs.asdict(decision))


def _definition(body: bytes, content_type: str) -> str:
    """As YAML that is cheap to read, since every worker does so again at each change of the plan."""
    try:
        # YAML cannot read the surrogate pairs and tabs that JSON may have.
        text = (msgspec.json.encode(decode_json(body)) if content_type == JSON else body).decode()
    except UnicodeDecodeError:
        raise Rejected(400, "the definition must be in UTF-8") from None
    with suppress(yaml.YAMLError):  # the plan's reader says it better
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text, yaml.CSafeLoader)):
            raise Rejected(400, "a definition may have no aliases")
    return text
