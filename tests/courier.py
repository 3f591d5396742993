"""Deliver decisions as the leader does, without Redis."""

import asyncio
from contextlib import asynccontextmanager

from alerts.destinations import destinations_of, open_session
from alerts.outbox import Outbox
from monitor.plan_file import parse_plan


class Courier:
    """An outbox, and the list of undelivered decisions that Redis would hold."""

    def __init__(self, destinations):
        self.undelivered, self.done = [], []
        self.outbox = Outbox(destinations, self._mark_done)

    async def _mark_done(self, name, decision):
        await asyncio.sleep(0.05)  # deliveries go on while Redis answers
        self.undelivered.remove((name, decision))
        self.done.append((name, decision))

    async def work(self, *entries, until=None):
        self.undelivered += entries
        async with asyncio.timeout(30):
            while not (until() if until else not self.undelivered):
                await self.outbox.follow(list(self.undelivered))
                await asyncio.sleep(0.005)


class PlanCourier(Courier):
    """Also keeps the log of decisions, and routes each as the plan says."""

    def __init__(self, destinations, plan, log):
        super().__init__(destinations)
        self.plan, self.log = plan, log

    async def _mark_done(self, name, decision):
        self.undelivered.remove((name, decision))
        self.done.append((name, decision))

    async def decide(self, *decisions, until=None):
        self.log += decisions
        recipients = self.plan.recipients
        entries = [(name, each) for each in decisions for name in recipients(each.action, each.experiment, each.cause)]
        await self.work(*entries, until=until)


@asynccontextmanager
async def courier_of(plan_text, secrets, earlier_decisions=()):
    plan, log = parse_plan(plan_text), list(earlier_decisions)
    assert all(url.host == "127.0.0.1" for each in plan.receivers.values() for url in each.urls)
    assert all(each.url for each in plan.receivers.values() if each.kind == "pagerduty")
    encoded = {name: secrets.get(name, b"") for name in plan.receivers}
    async with open_session() as session:
        courier = PlanCourier(destinations_of(plan, encoded, log, "shop-prod", session), plan, log)
        try:
            yield courier
        finally:
            await courier.outbox.follow([])
