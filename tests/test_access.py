"""Tokens as settings, and the API with no token, off loopback, and with Redis down."""

import socket
from collections import defaultdict
from contextlib import asynccontextmanager

import pytest
from aiohttp.test_utils import TestClient, TestServer
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from alerts.outbox import Outbox
from monitor.standing import Standing
from rampguard.api import make_api
from rampguard.controls import Controls
from rampguard.health import Health
from rampguard.inputs import UsageError
from rampguard.live_plan import LivePlan, PlanFile
from rampguard.tokens import Role, read_access
from streams.board import Board
from streams.decision_log import DecisionLog
from streams.installation import Installation
from tests.helpers import EVEN, plan

SECRET, OTHER = "first-secret-0123456", "other-secret-0123456"
BEARER = {"Authorization": f"Bearer {SECRET}"}


@asynccontextmanager
async def api_without_redis(folder, environment, host="127.0.0.1"):
    """`host` is what the API is told; it listens on loopback."""
    (folder / "plan.yaml").write_text(f"{plan()}  observed: {{mode: observe, ramp: [{EVEN}]}}\n")
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        redis = Redis(host="127.0.0.1", port=refusing.getsockname()[1], retry=Retry(NoBackoff(), 0))
        site, standings = Installation(redis, "", "test", "id", 1), defaultdict(Standing)
        log = DecisionLog(site, standings, lambda: live.plan)
        live = LivePlan(PlanFile.read(folder / "plan.yaml"), standings, log.stored)
        controls = Controls(live, Board(site, lambda: live.layout), log)
        api = make_api(controls, Outbox({}, log.mark_delivered), read_access(environment, host), Health())
        async with TestClient(TestServer(api)) as client:
            yield client


def test_tokens_come_from_the_environment_and_a_file(tmp_path):
    (tmp_path / "tokens").write_text(f"# the scraper\r\n\r\nprometheus:{OTHER}:read\r\n")
    access = read_access({"RAMPGUARD_TOKEN": f"{SECRET}\n", "RAMPGUARD_TOKENS_FILE": str(tmp_path / "tokens")}, "::1")
    found = [access.find(each) for each in (SECRET, OTHER)]
    assert [(each.name, each.role) for each in found] == [("token", Role.WRITE), ("prometheus", Role.READ)]
    assert access.find("") is access.find(f"{SECRET}x") is None


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("TOKEN", "", "not a loopback address"),
        ("TOKEN", SECRET[:15], "16 to 512"),
        ("TOKENS", SECRET, "entry 1 must be name:secret"),
        ("TOKENS", f"a:{OTHER},b:{SECRET}:raed", "entry 2"),
        ("TOKENS", f"a:{SECRET}:", "entry 1"),
        ("TOKENS", f"RampGuard:{SECRET}", "another name"),
        ("TOKENS", f"a:{SECRET},b:{SECRET}:read", "same secret"),
        ("TOKENS_FILE", f"a:{SECRET}", "readable"),
    ],
)
def test_unusable_tokens_are_refused_and_not_repeated(key, value, message):
    with pytest.raises(UsageError, match=message) as refusal:
        read_access({f"RAMPGUARD_{key}": value}, "0.0.0.0")
    assert SECRET[:15] not in str(refusal.value)


async def test_with_no_token_configured_a_change_says_how_to_set_one(tmp_path):
    async with api_without_redis(tmp_path, {}) as client:
        for headers in ({}, BEARER, {"Authorization": "Bearer "}):
            response = await client.post("/api/v1/experiments/e/abort", headers=headers, json={})
            assert (response.status, "export RAMPGUARD_TOKEN" in await response.text()) == (403, True)


async def test_off_loopback_every_read_but_the_probes_needs_a_token(tmp_path):
    async with api_without_redis(tmp_path, {"RAMPGUARD_TOKENS": f"p:{SECRET}:read"}, "0.0.0.0") as client:
        paths = (await (await client.get("/api/v1/openapi.json", headers=BEARER)).json())["paths"]
        reads = [path.format(name="e") for path in paths if "get" in paths[path]]
        answers = {path: (await client.get(path)).status for path in reads}
        assert (answers.pop("/healthz"), answers.pop("/readyz")) == (200, 503)
        assert list(answers.values()) == [401] * 7
        assert paths["/healthz"]["get"]["security"] == paths["/readyz"]["get"]["security"] == []


async def test_with_redis_down_the_status_is_unknown_and_gates_wait(tmp_path):
    async with api_without_redis(tmp_path, {"RAMPGUARD_TOKEN": SECRET}) as client:
        assert [(await client.get(path)).status for path in ("/api/v1/status", "/api/v1/flagd")] == [503, 503]

        async def post(path, **body):
            response = await client.post(f"/api/v1/experiments/{path}", headers=BEARER, json=body)
            return response.status, (await response.json()).get("verdict")

        assert await post("e/abort") == (503, None)
        assert await post("e/gate/argo", stage=0) == (200, "wait")
        assert await post("e/gate/flagger/confirm-traffic-increase", checksum="a") == (409, "wait")
        assert await post("e/gate/flagger/rollback", checksum="a") == (409, "wait")
        assert await post("observed/gate/argo", stage=0) == (200, "pass")
