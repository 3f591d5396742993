"""`rampguard serve` moving a flag, with users who follow it and events that go through Kafka."""

import json
import random
import time
from contextlib import closing
from functools import cache

import pytest

from devtools.deployment import eventually
from devtools.flag_hook import HookedFlag
from devtools.receiver import Receiver
from monitor.decisions import time_of
from monitor.plan_file import parse_plan
from monitor.quantities import SECOND
from tests.crowd import QUICK, Crowd, said, splits
from tests.helpers import ARMS
from tests.recount import assert_matches, unit_totals
from tests.rehearsal import arm_at

ADVANCE, ABORT, FAILED = ("advance", "gate"), ("abort", "guardrail"), ("hold", "failed_shutdown")
CONVERSION = {"conversion": ("conversion", "purchase")}


@cache
def position_of(user):
    return 100 * random.Random(user).random()


class Site:
    """A deployment whose flags are behind a webhook."""

    def __init__(self, deployment, flag_hook):
        self.deployment, self.hook, self.flags = deployment, flag_hook, flag_hook.flags
        self.topic = deployment.add_topic("events", 2)
        self.deaf = set()  # experiments whose users never hear that the flag is off

    def plan(self, experiments, more=""):
        """Sets each flag to its first stage, unless it exists."""
        defaults = "{flag: {}, settle: 1s, alpha: 0.0001, gate: soak, guardrails: {conversion: {tolerance: 10%}}}"
        text = f"{QUICK}flag_services: {{main: {self.hook.in_plan()}}}\ndefaults: {defaults}\n{more}\nexperiments:\n"
        text += "".join(f"  {name}: {{{body}}}\n" for name, body in experiments.items())
        for name, experiment in parse_plan(text).experiments.items():
            self.flags.setdefault(name, HookedFlag(True, dict(experiment.ramp[0].split)))
        return text

    def crowd(self, names, **options):
        def assign(name, user):
            flag = self.flags[name]
            return arm_at(position_of(user), flag.split) if flag.on or name in self.deaf else None

        return Crowd(self.deployment, self.topic, names, assign, **options)

    def commands(self, name):
        return [(command, data.get("split")) for command, data in self.hook.commands if data["key"] == name]


@pytest.fixture
def site(deployment, flag_hook):
    return Site(deployment, flag_hook)


def after(worker, name, *decisions):
    """Wait until the experiment has had as many, and insist on these."""
    status = worker.status_when(lambda now: len(said(now, name)) >= len(decisions), timeout=60)
    assert said(status, name) == list(decisions), status["experiments"][name]["decisions"]
    return status["experiments"][name]


def test_flags_climb_go_off_and_are_left_to_people(site, pagerduty):
    three_arms = ", ".join(f"{{split: {{control: {100 - 2 * n}, a: {n}, b: {n}}}, hold: 6s}}" for n in (30, 40))
    experiments = {
        "harmless": f"ramp: [{splits(20, 50, 100)}]",
        "harmful": f"gate: proof, ramp: [{splits(50, 90)}]",
        "three": f"ramp: [{three_arms}]",
        "moved": f"ramp: [{splits(20, 50)}]",
        "observed": f"mode: observe, ramp: [{splits(50, 90)}]",
        "unstarted": f"ramp: [{splits(20, 50)}]",
    }
    site.deployment.environment["PAGERDUTY_KEY"] = pagerduty.secret
    text = site.plan(experiments, f"receivers: {{duty: {pagerduty.in_plan()}}}")
    site.flags["moved"].split, site.flags["unstarted"].on = {"control": 79, "treatment": 21}, False
    worker = site.deployment.serve(text)
    worker.status_after(0)
    with site.crowd(experiments, rates={("harmful", "treatment"): 0.1, ("three", "b"): 0.05}) as crowd:
        after(worker, "harmless", ADVANCE, ADVANCE, ("complete", "schedule"))
        after(worker, "harmful", ABORT)
        after(worker, "three", ABORT, ("advance", "dropped_arm"), ADVANCE)
        after(worker, "moved", ("hold", "flag_changed"))
        assert site.commands("moved") == []
        site.flags["moved"].split = {"control": 80, "treatment": 20}
        after(worker, "moved", ("hold", "flag_changed"), ("resume", "flag_changed"), ADVANCE)

        after(worker, "observed", ("warn", "gate"))
        site.flags["observed"].split = {"control": 10, "treatment": 90}
        assert after(worker, "observed", ("warn", "gate"), ("advance", "flag"))["decisions"][1]["stage"] == 1
        crowd.rates["observed", "treatment"] = 0.01
        after(worker, "observed", ("warn", "gate"), ("advance", "flag"), ABORT)
        eventually(lambda: len(pagerduty.open) == 3)
    assert site.commands("harmless") == [("set_split", dict.fromkeys(ARMS, 50)), ("set_split", {"treatment": 100})]
    assert site.commands("harmful") == [("switch_off", None)]
    assert site.commands("three") == [("set_split", {"control": 100 - n, "a": n}) for n in (30, 40)]
    assert site.commands("observed") == site.commands("unstarted") == []
    assert after(worker, "unstarted")["state"] == "waiting"
    assert "`mode: observe`" in json.dumps(pagerduty.accepted)
    assert "Traceback" not in worker.log()


def test_a_shutdown_that_is_refused_undone_or_ignored_pages(site, pagerduty):
    experiments = dict.fromkeys(["stuck", "undone", "deaf"], f"ramp: [{splits(50)}]")
    site.deployment.environment["PAGERDUTY_KEY"], site.deaf = pagerduty.secret, {"deaf"}
    worker = site.deployment.serve(site.plan(experiments, f"receivers: {{duty: {pagerduty.in_plan()}}}"))
    worker.status_after(0)

    def failures():
        payloads = [each["payload"] for each in list(pagerduty.open.values())]
        return sorted((p["summary"].split()[2], p["severity"]) for p in payloads if "Failed shutdown" in p["summary"])

    with site.crowd(experiments, rates={(name, "treatment"): 0.1 for name in ("undone", "deaf")}) as crowd:
        eventually(lambda: "confirm undone" in worker.log(), explain=worker.log)
        after(worker, "deaf", ABORT, FAILED)
        site.deaf.clear()
        site.flags["undone"].on = True
        site.hook.refuses["switch_off"], crowd.rates["stuck", "treatment"] = 422, 0.01
        assert "HTTP 422" in after(worker, "stuck", ABORT, FAILED)["decisions"][1]["reason"]
        after(worker, "undone", ABORT, FAILED)
        eventually(lambda: failures() == [("stuck", "critical"), ("undone", "critical")], explain=worker.log)
        assert site.commands("undone") == [("switch_off", None)]

        site.hook.refuses.clear()
        worker.post("/api/v1/experiments/undone/abort", {})
        eventually(lambda: not failures(), explain=worker.log)
    assert [site.flags[name].on for name in experiments] == [False] * 3


def test_an_abort_waits_for_no_receiver_and_outlasts_a_crash_and_a_reload(site, pagerduty):
    site.deployment.environment["PAGERDUTY_KEY"] = pagerduty.secret
    experiments = {"e": f"gate: proof, ramp: [{splits(50, 90)}]"}
    with closing(Receiver()) as hanging, closing(Receiver()) as limited:
        hanging.answering.clear()
        limited.answers = [(429, {"retry-after": "600"})]
        hooks = "".join(
            f"  r{n}: {{kind: webhook, url: '{each.url}', secret_env: HOOK_SECRET, actions: [abort]}}\n"
            for n, each in enumerate((hanging, limited))
        )
        text = site.plan(experiments, f"receivers:\n{hooks}  duty: {pagerduty.in_plan()}")
        worker = site.deployment.serve(text)
        worker.status_after(0)
        with site.crowd(experiments, rates={("e", "treatment"): 0.1}):
            eventually(lambda: hanging.requests and limited.requests and not site.flags["e"].on, explain=worker.log)
        # The flag did not wait for either: they are still owed their first attempt's outcome.
        assert (len(hanging.requests), len(limited.requests)) == (1, 1)
        eventually(lambda: pagerduty.open)
        worker.kill()
        hanging.answering.set()
        worker = site.deployment.serve(text)
        eventually(lambda: len(hanging.requests) == len(limited.requests) == 2, explain=worker.log)
        assert len({each["id"] for receiver in (hanging, limited) for each in receiver.decisions()}) == 1

    (site.deployment.folder / "plan.yaml").write_text(text.replace("tolerance: 10%", "tolerance: 95%"))
    eventually(lambda: "starts afresh" in worker.log(), explain=worker.log)
    assert (after(worker, "e", ABORT)["state"], site.flags["e"].on) == ("aborted", False)

    site.flags["e"].split = {"control": 1, "treatment": 99}
    worker.post("/api/v1/experiments/e/restart", {})
    with site.crowd(experiments):
        after(worker, "e", ABORT, ("advance", "restart"), ADVANCE)
    assert [command for command, _ in site.commands("e")] == ["switch_off", "set_split", "switch_on", "set_split"]
    eventually(lambda: not pagerduty.open)


def test_a_step_that_the_flag_does_not_take_starts_no_stage_and_dies_with_an_abort(site):
    experiments = {"e": f"ramp: [{splits(50, 90)}]"}
    site.hook.refuses["set_split"] = 422
    worker = site.deployment.serve(site.plan(experiments))
    worker.status_after(0)
    with site.crowd(experiments) as crowd:
        stuck = after(worker, "e", ("hold", "flag_failed"))
        assert (stuck["stage"], stuck["ramp"]["waits_for"]) == (0, "flag")
        crowd.rates["e", "treatment"] = 0.01
        after(worker, "e", ("hold", "flag_failed"), ABORT)
        eventually(lambda: "confirm e" in worker.log(), explain=worker.log)
    worker.kill()
    site.hook.refuses.clear()
    site.flags["e"].on = True  # so that the next leader shows when it has looked
    worker = site.deployment.serve(site.plan(experiments))
    assert after(worker, "e", ("hold", "flag_failed"), ABORT, FAILED)["stage"] == 0
    assert site.commands("e") == [("switch_off", None)]


def test_totals_stay_exact_through_stages_edits_and_the_loss_of_a_worker(site):
    experiments = {"e": f"ramp: [{splits(20, 40)}, {{split: {{control: 50, treatment: 50}}, approval: true}}]"}
    text, file = site.plan(experiments), site.deployment.folder / "plan.yaml"
    first = site.deployment.serve(text)
    first.status_after(0)
    second = site.deployment.serve(text)
    eventually(lambda: "is running" in second.log(), explain=second.log)
    with site.crowd(experiments) as crowd:
        after(second, "e", ADVANCE, ("warn", "approval"))
        second.post("/api/v1/experiments/e/approve", {})
        step = after(first, "e", ADVANCE, ("warn", "approval"), ADVANCE)["decisions"][-1]
        time.sleep(2)

        file.write_text(text.replace("tolerance", "tolerence"))
        assert "did you mean" in first.status_when(lambda now: now["plan"]["refused"])["plan"]["refused"]
        file.write_text(site.plan(experiments | {"new": f"ramp: [{splits(50)}]"}))
        for worker in (first, second):
            worker.status_when(lambda now: "new" in now["experiments"] and now["data"]["state"] == "current")
        crowd.experiments.append("new")
        time.sleep(2)
        first.kill()
        time.sleep(1)
    status, start = second.status_after(len(crowd.events)), time_of(step["details"]["start"]) / SECOND
    assert_matches(status["experiments"]["e"], unit_totals(crowd.events, "e", ARMS, CONVERSION, start))
    assert_matches(status["experiments"]["new"], unit_totals(crowd.events, "new", ARMS, CONVERSION))
    assert (status["plan"]["refused"], said(status, "new"), len(said(status, "e"))) == (None, [], 3)
    assert "Traceback" not in first.log() + second.log()


def test_after_redis_has_lost_everything_an_abort_stands_and_a_ramp_holds_where_it_was(site, pagerduty):
    experiments = {"harmful": f"ramp: [{splits(50)}]", "climbing": f"on_srm: abort, ramp: [{splits(10, 60)}]"}
    site.deployment.environment["PAGERDUTY_KEY"] = pagerduty.secret
    text = site.plan(experiments, f"receivers: {{duty: {pagerduty.in_plan()}}}")
    worker = site.deployment.serve(text)
    worker.status_after(0)
    with site.crowd(experiments, rates={("harmful", "treatment"): 0.1}) as crowd:
        after(worker, "harmful", ABORT)
        after(worker, "climbing", ADVANCE)
        time.sleep(3)
    before = worker.status_after(len(crowd.events))["experiments"]
    site.deployment.forget()
    assert worker.process.wait(60) == 1

    worker = site.deployment.serve(text)
    worker.status_after(len(crowd.events))
    assert after(worker, "climbing", ADVANCE, ("hold", "recovered"))["units"] == before["climbing"]["units"]
    assert after(worker, "harmful", ABORT)["decisions"] == before["harmful"]["decisions"]
    eventually(lambda: len(pagerduty.accepted) == 2)
    assert "Redis lost its data" in pagerduty.accepted[1]["payload"]["summary"]
    assert worker.post("/api/v1/experiments/climbing/resume", {})["experiment"]["state"] == "running"
    eventually(lambda: len(pagerduty.open) == 1)
