"""`/api/v1/status` and `/metrics`. They read Redis, so every worker gives the same answer."""

from collections import Counter
from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web

from alerts.exposition import CONTENT_TYPE, Exposition
from alerts.outbox import Outbox
from monitor.quantities import SECOND
from monitor.status import Status
from rampguard.controls import Controls
from streams.columns import Fault
from streams.runtime import OUTAGES


def make_api(controls: Controls, outbox: Outbox) -> web.Application:
    board, decisions = controls.board, controls.decisions

    async def read_status() -> Status:
        await controls.refresh()
        return controls.status()

    async def status(_: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(await read_status()), content_type="application/json")

    async def metrics(_: web.Request) -> web.Response:
        waiting = Counter(receiver for receiver, _ in await decisions.undelivered())
        exposition = Exposition(
            status=await read_status(),
            reject_reasons=[fault.name.lower() for fault in Fault],
            read_until=min(each.oldest if each else 0 for each in board.progress) / SECOND,
            lost_records=max(each.lost if each else 0 for each in board.progress),
            undelivered={receiver: waiting[receiver] for receiver in controls.live.plan.receivers},
            attempts=outbox.attempts,
        )
        return web.Response(body=exposition.render(), headers={"content-type": CONTENT_TYPE})

    async def flagd(_: web.Request) -> web.Response:
        await decisions.refresh()
        return web.json_response(controls.flagd())

    app = web.Application(middlewares=[_unavailable_during_outages])
    app.add_routes([web.get("/api/v1/status", status), web.get("/metrics", metrics), web.get("/api/v1/flagd", flagd)])
    return app


@web.middleware
async def _unavailable_during_outages(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except OUTAGES:
        return web.json_response({"error": "Redis is not answering, so the status is unknown"}, status=503)
