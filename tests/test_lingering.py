"""Exposures to a treatment after its abort."""

import pytest

from monitor.lingering import Lingering
from tests.helpers import exposure
from tests.rehearsal import Rehearsal, ramp_plan

ABORT, FAILED = ("abort", "guardrail"), ("hold", "failed_shutdown")


class Aborted(Rehearsal):
    """Its treatment had 300 exposures a minute, and its flags take five minutes to settle."""

    def __init__(self):
        super().__init__(ramp_plan((50,), "{conversion: {}}", extra="settle: 5m"))
        self._lingering = Lingering()
        self.run(3600, visits=600).run(3600, visits=600, rates={"treatment": 0.1}, until=Rehearsal.said)

    def linger(self, minutes, each_minute, delay=0):
        for _ in range(minutes):
            self.seconds += 60
            self.feed([exposure(f"{self.seconds}-{n}", "treatment", self.seconds - delay) for n in range(each_minute)])
            fold = self.shard.fold
            self.store(self._lingering.check(self.situation, fold.layout.stages, fold.tally))
        return self.said()


def test_exposures_past_settle_page_once_for_as_long_as_they_last():
    ramp = Aborted()
    assert ramp.linger(5, 300) == [ABORT]
    assert ramp.linger(2, 300) == ramp.linger(200, 300) == ramp.linger(30, 20) == [ABORT, FAILED]
    assert ramp.linger(3, 2) == [ABORT, FAILED, ("resume", "failed_shutdown")]
    assert ramp.linger(2, 60)[3:] == [FAILED]


@pytest.mark.parametrize(("each_minute", "delay"), [(10, 0), (300, 7200)], ids=["stragglers", "uploaded late"])
def test_what_is_no_sign_of_a_flag_that_is_on_pages_nobody(each_minute, delay):
    assert Aborted().linger(90, each_minute, delay) == [ABORT]
