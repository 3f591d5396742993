"""`rampguard demo`: simulated traffic through the real decoder, fold, judge and webhook, with no servers."""

import asyncio
import secrets
from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import aiohttp
import msgspec
from aiohttp import web
from rich.console import Console
from rich.padding import Padding
from standardwebhooks import Webhook as Verifier
from standardwebhooks import WebhookVerificationError

from alerts.webhook import Webhook
from monitor.history import History, in_time_order
from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.quantities import SECOND, micros
from monitor.rows import EventCounts
from rampguard.summary import describe_decision, print_summary
from rampguard.traffic import Feature, Shop
from streams.events import decode_json

PLAN = """
metrics:
  conversion: {kind: conversion, event: purchase}
  revenue: {kind: sum, event: purchase}
experiments:
  search-ranking: &watched
    guardrails: {conversion: {tolerance: 5%}, revenue: {}}
    ramp: [{split: {control: 75, treatment: 25}}]
  new-checkout: *watched
  lazy-images: *watched
"""
INTRODUCTION = """\
Three experiments, {rate} simulated visitors a second each, 25% treated. Unknown to rampguard:
  search-ranking  changes nothing
  new-checkout    loses 30% of purchases
  lazy-images     crashes for 10% of its visitors before it logs their exposure
"""
START = micros(datetime(2027, 1, 4, 10, tzinfo=UTC))
SECONDS, VISITORS_PER_SECOND, SEED = 1200, 25, 1


def run(_: Namespace) -> int:
    asyncio.run(_demo(Console(highlight=False)))
    return 0


async def _demo(console: Console) -> None:
    features = [
        Feature("search-ranking", 0.25),
        Feature("new-checkout", 0.25, purchase_factor=0.7),
        Feature("lazy-images", 0.25, lost_exposures=0.1),
    ]
    shop, events = Shop(features, VISITORS_PER_SECOND, SEED), EventCounts()
    console.print(INTRODUCTION.format(rate=VISITORS_PER_SECOND))
    with console.status("Running (the first run also compiles the fold)"):
        history = History(Layout(parse_plan(PLAN)))
        async with _flag_service(features, console) as webhook:
            for second in range(SECONDS):
                records = shop.second(START + second * SECOND)
                decoded = decode_json(records)
                events += EventCounts.of(len(records), decoded.rejects.values())
                for decision in history.add(in_time_order(decoded.rows)):
                    console.print(describe_decision(msgspec.to_builtins(decision), with_name=True))
                    await webhook.send(decision)
    console.print(f"After {SECONDS // 60} simulated minutes:\n")
    print_summary(console, history.layout.plan, history.status(events), with_decisions=False)


@asynccontextmanager
async def _flag_service(features: list[Feature], console: Console) -> AsyncIterator[Webhook]:
    """What a team would write: check the signature, and switch the flag off on an abort."""
    secret, flags = secrets.token_bytes(32), {feature.name: feature for feature in features}

    async def receive(request: web.Request) -> web.Response:
        try:
            decision = Verifier(secret).verify(await request.read(), dict(request.headers))["data"]
        except WebhookVerificationError:
            return web.Response(status=401)
        outcome = "on-call would be paged"
        if decision["action"] == "abort":
            flag = flags[decision["experiment"]]
            flag.is_on = False
            outcome = f"flag switched off; {flag.treated_visitors:,} visitors ever saw the treatment"
        console.print(Padding(f"webhook received, signature valid: {outcome}", (0, 0, 1, 2), expand=False))
        return web.Response(status=204)

    app = web.Application()
    app.add_routes([web.post("/", receive)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        async with aiohttp.ClientSession() as session:
            yield Webhook(f"http://127.0.0.1:{runner.addresses[0][1]}/", secret, session)
    finally:
        await runner.cleanup()
