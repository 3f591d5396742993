"""A short `make chaos`, and its checks on damaged copies of what that run left behind."""

import copy
from collections import Counter
from datetime import datetime

import pytest

from chaos import checks
from chaos.faults import FAULTS, USUAL, schedule
from chaos.recount import Arm, Exposure, Purchase, recount
from chaos.run import report
from chaos.trial import run_trial

SHORT = ["kill-leader", "redis-crash", "redis-full", "add-partitions", "backlog-exposures", "backlog-metrics"]


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    trial = run_trial(tmp_path_factory.mktemp("chaos"), 1, schedule(1, len(SHORT), SHORT), print)
    assert trial.outcome.harmful
    trial.outcome.takeovers.clear()  # they depend on the machine
    return trial


def test_every_guarantee_holds_through_a_few_faults(trial):
    assert report(trial)
    assert not report(trial._replace(stuck=["after a fault: nothing is being judged"]))


def first(entries, action):
    return next(each for each in entries if each["action"] == action)


def change(mapping, key, by):
    mapping[key] += by


def control(outcome, metric):
    return outcome.status["experiments"]["steady"]["metrics"][metric]["control"]


def log_again(outcome, like, **changes):
    outcome.log.append(first(outcome.log, like) | {"id": "dec_other"} | changes)


def hold_twice(outcome):
    for _ in range(2):
        log_again(outcome, "abort", action="hold", cause="stale")


def go_blind_before_a_step(outcome):
    time = datetime.fromisoformat(first(outcome.log, "request")["ts"]).timestamp()
    outcome.blind.append((time - 6, time + 1))


def forget_abort(outcome):
    lost = first(outcome.log, "abort")["id"]
    outcome.deliveries["second"] = [each for each in outcome.deliveries["second"] if each["id"] != lost]


@pytest.mark.parametrize(
    ("check", "damage", "words"),
    [
        (checks.events_count_once, lambda it: change(it.status["events"], "read", 1), "events.read"),
        (checks.events_count_once, lambda it: change(it.status["events"], "duplicates", -1), "events.duplicates"),
        (
            checks.events_count_once,
            lambda it: change(it.status["experiments"]["staged"]["units"], "control", -1),
            "units",
        ),
        (checks.events_count_once, lambda it: change(control(it, "revenue"), "mean", 1e-6), "revenue of steady"),
        (checks.harm_is_aborted_once, lambda it: log_again(it, "abort"), "aborted 2 times"),
        (checks.harm_is_aborted_once, lambda it: it.log.remove(first(it.log, "abort")), "aborted 0 times"),
        (checks.harm_is_aborted_once, lambda it: it.flags_on.add("harmful-0"), "is on"),
        (checks.harm_is_aborted_once, lambda it: it.flag_commands.append((0, "switch_on", "harmful-0")), "switch_on"),
        (checks.decisions_are_made_once, lambda it: it.log.append(it.log[0]), "logged 2 times"),
        (checks.decisions_are_made_once, lambda it: log_again(it, "advance"), "began stage"),
        (checks.decisions_are_made_once, hold_twice, "a hold too many"),
        (checks.decisions_are_delivered, forget_abort, "second lacks the abort"),
        (checks.decisions_are_delivered, lambda it: it.archive.clear(), "topic lacks"),
        (checks.decisions_are_delivered, lambda it: it.log.remove(first(it.log, "abort")), "which the log lacks"),
        (checks.decisions_are_delivered, lambda it: change(first(it.log, "abort"), "reason", "!"), "another version"),
        (checks.no_false_alarm, lambda it: log_again(it, "abort", experiment="steady"), "abort of steady"),
        (checks.no_false_alarm, lambda it: log_again(it, "abort", action="hold", cause="srm"), "srm"),
        (checks.no_advance_on_stale_data, lambda it: first(it.log, "request")["units"].clear(), "saw 0 units"),
        (checks.no_advance_on_stale_data, go_blind_before_a_step, "into an outage"),
        (checks.no_advance_on_stale_data, lambda it: it.flag_commands.clear(), "no ramp ever advanced"),
        (checks.takeovers_are_quick, lambda it: it.takeovers.append(15.1), "15.1 s"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_each_check_can_fail(trial, check, damage, words):
    damage(outcome := copy.deepcopy(trial.outcome))
    assert any(words in violation for violation in check(outcome))


def test_the_recount_claims_each_purchase_once_if_it_follows_the_first_exposure():
    events = [
        Exposure("a", 20, "e", "control"),
        *[Purchase("a", 15, 1, 3.0)] * 2,
        Exposure("a", 10, "e", "control"),
        Purchase("a", 9, 2, 100.0),
        Purchase("a", 10, 3, 4.0),
        Exposure("b", 10, "e", "control"),
        Exposure("before the stage", 4, "e", "control"),
        Exposure("a", 10, "not asked for", "control"),
    ]
    means = {"conversion": 0.5, "orders": 1, "revenue": 3.5}
    assert recount(events, {"e": 5}) == (9, 1, {("e", "control"): Arm(2, means)})


def test_a_schedule_follows_from_its_seed_and_has_every_fault_and_some_overlaps():
    def drawn(seed):
        return [[(it.fault, it.delay, it.rng.random()) for it in each] for each in schedule(seed, 112, USUAL)]

    assert drawn(1) == drawn(1) != drawn(2)
    assert Counter(fault for episode in drawn(1) for fault, *_ in episode) == dict.fromkeys(USUAL, 8)
    pairs = [{FAULTS[fault].target for fault, *_ in episode} for episode in drawn(1) if len(episode) == 2]
    assert len(pairs) > 10
    assert all(len(targets) == 2 or targets == {"workers"} for targets in pairs)
