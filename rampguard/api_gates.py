"""The routes that Argo Rollouts and Flagger call."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from aiohttp import web

from monitor.decisions import Decision
from monitor.situation import Situation
from rampguard import gates
from rampguard.api_models import ArgoReport, FlaggerCall, Verdict
from rampguard.controls import Controls
from rampguard.gates import Ruling
from rampguard.routing import Call, Route, respond
from rampguard.tokens import Role
from streams.runtime import OUTAGES

_PATIENCE = 4.0  # seconds; both tools give up after 10, and Argo counts that as an error
_NOT_NOW = 409  # Flagger passes 200 to 202, and retries a 5xx


def gate_routes(controls: Controls) -> list[Route]:
    async def rule(call: Call, ask: Callable[[Situation], Ruling]) -> Verdict:
        rulings = []

        def decide(at: Situation) -> list[Decision]:
            # A retired experiment is unmeasured, but its next rollout depends on the data all the same.
            rulings.append(ask(replace(at, freshness=controls.board.freshness)))
            return list(rulings[-1].decisions)

        try:
            async with asyncio.timeout(_PATIENCE):
                await controls.command(call.name, decide, call.author)
        except OUTAGES:
            if controls.situation(call.name).experiment.mode == "observe":
                return Verdict(verdict="pass", stage=None, reason=gates.OBSERVING)
            return Verdict(verdict="wait", stage=None, reason="Redis is not answering, so the status is unknown.")
        verdict, stage, reason, _ = rulings[-1]
        return Verdict(verdict=verdict, stage=stage, reason=reason)

    async def read(call: Call) -> web.Response:
        return respond(await rule(call, gates.read))

    async def argo(call: Call) -> web.Response:
        return respond(
            await rule(call, partial(gates.report_stage, revision=call.body.revision, stage=call.body.stage))
        )

    async def increase(call: Call) -> web.Response:
        revision, retries_within = call.body.checksum, call.body.metadata.retries_within
        answer = await rule(call, partial(gates.ask_to_increase, revision=revision, retries_within=retries_within))
        return respond(answer, 200 if answer.verdict == "pass" else _NOT_NOW)

    async def rollback(call: Call) -> web.Response:
        answer = await rule(call, gates.read)
        return respond(answer, 200 if answer.verdict == "abort" else _NOT_NOW)

    async def end(call: Call) -> web.Response:
        answer = await rule(call, partial(gates.report_end, revision=call.body.checksum))
        return respond(answer, 200 if answer.verdict == "pass" else _NOT_NOW)

    path, not_now = "/api/v1/experiments/{name}/gate", {_NOT_NOW: "Not now. The body is the verdict, or an error."}
    hooks = (
        ("confirm-traffic-increase", "Pass, and start the next stage, if Flagger may raise the weight.", increase),
        ("rollback", "Pass if it is aborted.", rollback),
        ("post-rollout", "Stop watching a rollout that has ended.", end),
    )
    flagger = partial(Route, role=Role.GATE, body=FlaggerCall, answer=Verdict, has_token_in_metadata=True)
    return [
        Route("GET", path, "Pass, wait or abort, for the present stage.", read, answer=Verdict),
        Route(
            "POST", f"{path}/argo", "Report a stage, and get its verdict.", argo, Role.GATE, ArgoReport, answer=Verdict
        ),
        *(
            flagger("POST", f"{path}/flagger/{hook}", does, handle, other_answers=not_now)
            for hook, does, handle in hooks
        ),
    ]
