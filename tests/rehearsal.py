"""A ramp on a simulated clock: the product's fold, judge and steering, with users and a flag that obeys at once."""

import asyncio
import random
from collections import defaultdict
from dataclasses import replace
from functools import partial

from monitor import flag_news
from monitor.edits import record_edits
from monitor.evidence import Freshness
from monitor.fold import Fold
from monitor.judge import Judge
from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.quantities import SECOND
from monitor.retiming import retime
from monitor.rows import EventCounts
from monitor.situation import situations
from monitor.standing import Standing
from monitor.status import build_status
from monitor.steering import fulfil, steer
from streams.checkpoints import carried_over
from streams.shard import Shard, Sources
from tests.helpers import METRICS_YAML, T0, event, exposure, selected

CLIMB = (1, 5, 25, 50, 100)


def ramp_plan(percents=CLIMB, guardrails="{conversion: {tolerance: 10%}}", extra="", stages=None, flag="{}"):
    """`stages` has more keys for some of them, by number."""
    ramp = ", ".join(
        f"{{split: {{control: {100 - percent}, treatment: {percent}}}, {(stages or {}).get(number, '')}}}"
        for number, percent in enumerate(percents)
    )
    service = "flag_services: {main: {kind: webhook, url: 'http://127.0.0.1/', secret_env: HOOK_SECRET}}"
    experiment = f"{{flag: {flag}, guardrails: {guardrails}, ramp: [{ramp}], {extra}}}"
    return f"{METRICS_YAML}{service}\nexperiments:\n  e: {experiment}\n"


def arm_at(position, split):
    """Of a user whose hash is `position`, from 0 to 100. Treated users stay treated as their share grows."""
    for arm in sorted(split, key=lambda arm: arm == "control"):
        if (position := position - split[arm]) < 0:
            return arm
    return None


class Rehearsal:
    def __init__(self, plan_text, seed=1, start=T0):
        self.rng, self.seconds, self.events = random.Random(seed), start, []
        self.standings, self.freshness = defaultdict(Standing), Freshness()
        self.plan = parse_plan(plan_text)
        self.shard = Shard(Fold(Layout(self.plan, self.standings)), Sources())
        self.edit(plan_text)
        self.flag = self.situation.period.split
        self.obeys = True
        self._positions = defaultdict(lambda: 100 * self.rng.random())

    @property
    def situation(self):
        layout, tally, standings, now, _ = self._seen
        objection = partial(Judge(layout, standings).objection, "e", tally, now)
        return replace(situations(*self._seen, ["e"])["e"], objection=objection)

    @property
    def status(self):
        layout, tally, *others = self._seen
        return build_status(layout, tally, EventCounts(), *others)["experiments"]["e"]

    @property
    def _seen(self):
        return self.shard.fold.layout, self.shard.fold.tally, self.standings, self.seconds * SECOND, self.freshness

    def said(self):
        return [(each["action"], each["cause"]) for each in self.status["decisions"]]

    def edit(self, plan_text):
        self.plan = parse_plan(plan_text)
        self.store(record_edits(self.plan, plan_text.encode(), self.standings, self.seconds * SECOND, "a test"))

    def command(self, command, *arguments, **more):
        self.store(decisions := command(self.situation, *arguments, **more))
        self._obey()
        return decisions

    def store(self, decisions):
        for each in decisions:
            self.standings[each.experiment].extend([each])
        if any(each.action in ("advance", "reload") for each in decisions):
            layout = Layout(self.plan, self.standings)
            if not retime(self.shard.fold, layout):
                self.shard = asyncio.run(carried_over(self.shard, layout))
            self.judge = Judge(layout, self.standings)

    def run(self, seconds, visits=100, step=60, rates=None, users=None, name="purchase", until=lambda _: False):
        """So many `visits` a step, by new users or else by `users`, with an event at each arm's rate."""
        for _ in range(seconds // step):
            batch = []
            for visit in range(visits):
                ts = self.seconds + step * visit / visits
                unit = self.rng.choice(users) if users else f"u{ts}"
                if arm := arm_at(self._positions[unit], self.flag):
                    batch.append(exposure(unit, arm, ts))
                    batch += [event(name, unit, ts, value=1)] * (self.rng.random() < (rates or {}).get(arm, 0.5))
            self.seconds += step
            self.feed(batch)
            self.think()
            if until(self):
                break
        return self

    def feed(self, events):
        self.events += events
        rows = selected(self.shard.fold, events)
        self.shard.fold.add(rows, self.seconds * SECOND, rows["ts"] // SECOND)

    def think(self):
        tally = self.shard.fold.tally
        self.store(self.judge.look(tally, tally.units, self.seconds * SECOND, self.freshness) or steer(self.situation))
        self._obey()

    def _obey(self):
        at = self.situation
        if self.obeys and (request := at.standing.request):
            self.flag = request.details["split"]
            self.store(fulfil(at, request))
        elif self.obeys and at.standing.aborts and at.experiment.moves_flag:
            remaining = flag_news.remaining_split(at, at.period.split)
            self.flag = remaining or {}
            self.store(flag_news.arm_dropped(at, remaining) if remaining else flag_news.switched_off(at))
