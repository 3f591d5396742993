"""Argo Rollouts and Flagger, as drivers that follow the controllers' rules, with the manifests of docs/gates.md."""

import json
import random
import re
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from devtools.deployment import Deployment, eventually
from tests.helpers import METRICS_YAML, messages, visitors

GATE = "secret-of-the-gate-01"
_MANUAL = (Path(__file__).parents[1] / "docs/gates.md").read_text()
PLAN, TEMPLATE, ROLLOUT, CANARY = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", _MANUAL, re.S))
RAMP = [{"split": stage["split"]} for stage in PLAN["experiments"]["shop"]["ramp"]]
DEFINITION = {"guardrails": {"conversion": {}}, "gate": "soak", "settle": "1s", "min_units": 100, "ramp": RAMP}


class Argo:
    def __init__(self, worker, name, revision="r1"):
        self.worker, self.name, self.revision = worker, name, revision
        self.weight, self.result, self._inconclusive = 0, None, 0
        self._steps, [self._metric] = list(ROLLOUT["strategy"]["canary"]["steps"]), TEMPLATE["spec"]["metrics"]

    def tick(self):
        if "setWeight" in self._steps[0]:
            self.weight, self._inconclusive = self._steps.pop(0)["setWeight"], 0
        [stage] = [each["value"] for each in self._steps[0]["analysis"]["args"] if each["name"] == "stage"]
        condition, metric = f'result == "{self.measure(stage)}"', self._metric
        if condition == metric["failureCondition"] and metric["failureLimit"] == 0:
            self.result = "rolled back"
        elif condition == metric["successCondition"] and metric["consecutiveSuccessLimit"] == 1:
            self._steps.pop(0)
            self.result = None if self._steps else "promoted"
        else:
            self._inconclusive += 1
            assert self._inconclusive <= metric["inconclusiveLimit"] < metric["count"]

    def measure(self, stage):
        args = {"experiment": self.name, "stage": str(stage), "revision": self.revision, "token": GATE}
        web = json.loads(
            re.sub(r"{{args\.(\w+)}}", lambda arg: args[arg[1]], json.dumps(self._metric["provider"]["web"]))
        )
        headers = {each["key"]: each["value"] for each in web["headers"]}
        status, answer = self.worker.request(web["method"], urlsplit(web["url"]).path, web["jsonBody"], None, headers)
        assert status == 200, answer
        return answer[web["jsonPath"].strip("{$.}")]


class Flagger:
    def __init__(self, worker, name, revision="r1"):
        self.worker, self.name, self.revision = worker, name, revision
        self.weight, self.result = 0, None

    def tick(self):
        if self.passes("rollback"):
            self.result = "rolled back"
        # Ticks here are much closer than the manifest's interval.
        elif self.passes("confirm-traffic-increase", retries_within="0"):
            higher = [each for each in CANARY["analysis"]["stepWeights"] if each > self.weight]
            self.weight, self.result = (higher[0], None) if higher else (self.weight, "promoted")
        if self.result:
            assert self.passes("post-rollout")

    def passes(self, kind, **metadata):
        [hook] = [each for each in CANARY["analysis"]["webhooks"] if each["type"] == kind]
        body = {"name": "shop", "namespace": "prod", "phase": "Progressing", "checksum": self.revision}
        body["metadata"] = hook["metadata"] | {"token": GATE} | metadata
        status, answer = self.worker.request("POST", urlsplit(hook["url"]).path.replace("shop", self.name), body, None)
        assert "verdict" in answer, answer
        return status <= 202


@pytest.fixture(scope="module")
def worker(kafka, redis_url, tmp_path_factory):
    with closing(Deployment(kafka, redis_url, tmp_path_factory.mktemp("gates"))) as deployment:
        deployment.environment = {"RAMPGUARD_TOKENS": f"cd:{GATE}:gate"}
        deployment.add_topic("events", 1)
        rest = f"lateness: 1s\nflag_services: {{own: {{kind: flagd}}}}\nexperiments: {{only: {json.dumps(DEFINITION)}}}"
        worker = deployment.serve(METRICS_YAML + rest)
        worker.deployment = deployment
        worker.status_after(0)
        yield worker
        assert not [each for each in ("Traceback", GATE) if each in worker.log()], worker.log()


def add(worker, name, **more):
    path = f"/api/v1/experiments/{name}"
    assert worker.request("PUT", path, DEFINITION | more)[0] == 200
    return path


def history(worker, name):
    entries = json.loads(worker.get(f"/api/v1/audit?experiment={name}"))["entries"]
    return [(each["action"], each["stage"]) for each in entries if each["action"] not in ("add", "reload")]


def test_a_rollout_wakes_a_deployment_that_watches_nothing(worker):
    worker.post("/api/v1/experiments/only/retire")
    assert worker.request("GET", "/api/v1/experiments/only/gate")[1]["verdict"] == "wait"
    eventually(lambda: Flagger(worker, "only").passes("confirm-traffic-increase"), 30, worker.log)
    assert list(worker.status()["experiments"]) == ["only"]


def test_a_harmless_revision_is_promoted_and_a_harmful_one_rolled_back(worker):
    rates = {"good": 0.4, "bad": 0.02}
    tools = {tool(worker, f"{tool.__name__}-{kind}"): rates[kind] for tool in (Argo, Flagger) for kind in rates}
    for tool in tools:
        add(worker, tool.name)
    [topic], producer, rng = worker.deployment.topics, worker.deployment.producer(), random.Random(1)

    def tick():
        for tool, rate in tools.items():
            if not tool.result:
                tool.tick()
            if not tool.result and tool.weight:
                seed, weights = rng.getrandbits(60), [100 - tool.weight, tool.weight]
                arms = {"control": 0.4, "treatment": rate}
                events = visitors(150, arms, seed, time.time(), f"{seed}-", weights, experiment=tool.name, gap=0)
                for _, key, value in messages(events, topic, topic):
                    producer.produce(topic, value, key)
        producer.flush()
        return all(tool.result for tool in tools)

    eventually(tick, 90, worker.log)
    assert [tool.result for tool in tools] == ["promoted", "rolled back"] * 2, worker.log()
    argo, bad_argo, flagger, bad_flagger = tools
    assert argo.measure(1) == "pass"
    assert flagger.passes("confirm-traffic-increase")
    for tool in (argo, flagger):
        assert history(worker, tool.name) == [("advance", 0), ("advance", 1), ("complete", 1)]

    argo.revision = flagger.revision = "r2"
    assert argo.measure(0) == "wait"
    eventually(lambda: flagger.passes("confirm-traffic-increase"))
    assert history(worker, argo.name)[3:] == history(worker, flagger.name)[3:] == [("advance", 0)]

    for revision in ("r1", "r2"):
        bad_argo.revision = bad_flagger.revision = revision
        assert bad_argo.measure(0) == bad_argo.measure(1) == "abort"
        assert (bad_flagger.passes("confirm-traffic-increase"), bad_flagger.passes("rollback")) == (False, True)
    worker.post(f"/api/v1/experiments/{bad_flagger.name}/restart")
    assert not bad_flagger.passes("rollback")


def test_a_retry_starts_no_second_stage_and_a_hold_stops_every_revision(worker):
    path, flagger = add(worker, "held"), Flagger(worker, "held")
    eventually(lambda: flagger.passes("confirm-traffic-increase"))
    assert flagger.passes("confirm-traffic-increase", retries_within="1h")
    assert not flagger.passes("confirm-traffic-increase", retries_within="0")
    worker.post(f"{path}/hold")
    worker.status_after(0)
    assert not flagger.passes("confirm-traffic-increase", retries_within="1h")
    assert not Flagger(worker, "held", "r2").passes("confirm-traffic-increase")
    assert Argo(worker, "held", "r2").measure(0) == "wait"
    assert not flagger.passes("rollback")
    flagger.passes("post-rollout")
    assert history(worker, "held") == [("advance", 0), ("hold", 0)]
    worker.post(f"{path}/resume")
    flagger.passes("post-rollout")
    assert history(worker, "held")[-1] == ("complete", 0)


def test_an_observed_experiment_always_passes_and_still_follows_the_stages(worker):
    path, flagger = add(worker, "observed", mode="observe"), Flagger(worker, "observed")
    flagger.tick()
    flagger.tick()
    assert (flagger.weight, history(worker, "observed")) == (50, [("advance", 0), ("advance", 1)])
    worker.post(f"{path}/abort")
    flagger.tick()
    assert (flagger.result, Argo(worker, "observed").measure(0)) == ("promoted", "pass")


def test_a_gate_token_cannot_move_a_flag(worker):
    path = add(worker, "flagged", flag={})
    status, answer = worker.request("POST", f"{path}/gate/argo", {"stage": 1}, GATE)
    assert (status, "flag: off" in answer["error"], history(worker, "flagged")) == (409, True, [])
