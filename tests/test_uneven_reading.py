"""A partition that holds one arm is read late, as after its worker's death. Its events then land in later windows."""

import random

import pytest

from monitor.evidence import Freshness
from monitor.fold import Fold
from monitor.judge import Judge
from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.quantities import SECOND
from monitor.tally import empty_tally
from streams.checkpoints import carried_over
from streams.reports import merge_details, merge_sums, pack_details, pack_sums
from streams.shard import Shard, Sources
from tests.helpers import ARMS, T0, event, exposure, frames_of, next_offset, plan, rows_of

LAYOUT = Layout(parse_plan(plan("{errors: {}, orders: {}}")))
UNITS_PER_SECOND = 100  # in each arm


class TwoPartitions:
    def __init__(self, seed):
        self.shard, self.judge, self.rng = Shard(Fold(LAYOUT), Sources()), Judge(LAYOUT), random.Random(seed)
        self.now, self.waiting, self.decisions = T0 + 300 * seed, {arm: [] for arm in ARMS}, []

    def run(self, seconds, unread=None, treated_errors=0.3):
        for _ in range(seconds):
            self.now += 1
            for n in range(2 * UNITS_PER_SECOND):
                unit, arm = f"{self.now}-{n}", self.rng.choice(ARMS)
                rates = {"purchase": 0.3, "error": treated_errors if arm == "treatment" else 0.3}
                self.waiting[arm].append(exposure(unit, arm, self.now))
                self.waiting[arm] += [event(name, unit, self.now) for name in rates if self.rng.random() < rates[name]]
            for number, arm in enumerate(ARMS):
                if arm != unread:
                    rows, offset = rows_of(self.waiting[arm]), next_offset(self.shard, number)
                    self.shard.apply(*frames_of(rows, self.now, offset, number, 2, arrivals=rows["ts"] // SECOND))
                    self.waiting[arm] = []
            self._look(Freshness("skewed", comparable=False) if unread else Freshness())
        return [(each.action, each.cause) for each in self.decisions]

    def _look(self, freshness):
        own, tally = self.shard.fold.tally, empty_tally(LAYOUT)
        merge_sums(tally, [pack_sums(own)])
        merge_details(tally, [pack_details(LAYOUT.tables, own)])
        self.decisions += (made := self.judge.look(tally, tally.units, self.now * SECOND, freshness))
        self.judge.standings["e"].extend(made)


@pytest.mark.parametrize(("seed", "arm"), [(1, "control"), (2, "treatment"), (3, "control"), (4, "treatment")])
async def test_a_partition_that_catches_up_fakes_neither_harm_nor_a_mismatch(seed, arm):
    stream = TwoPartitions(seed)
    stream.run(100)
    stream.run(60, unread=arm)
    stream.run(1)
    stream.shard = await carried_over(stream.shard, LAYOUT)  # as through a restart
    assert stream.run(60) == []
    assert stream.run(30, treated_errors=0.9) == [("abort", "guardrail")]
