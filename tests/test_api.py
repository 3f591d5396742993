"""The API and the commands over it, against one worker."""

import json
import os
import subprocess
import sys
import threading
import urllib.request
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import quote

import jsonschema
import pytest
from openapi_spec_validator import OpenAPIV31SpecValidator
from prometheus_client.parser import text_string_to_metric_families

from devtools.deployment import TOKEN, Deployment
from devtools.flag_hook import FlagHook
from devtools.receiver import SECRET
from rampguard.client import worker_url
from tests.helpers import METRICS_YAML, rampguard

ALICE, READER, GATE = "secret-of-alice-0123", "secret-of-prometheus", "secret-of-argo-01234"
RAMP = [{"split": {"control": 90, "treatment": 10}}, {"split": {"control": 50, "treatment": 50}, "approval": True}]
DEFINITION = {"guardrails": {"conversion": {"tolerance": "5%"}}, "ramp": RAMP}
E = "/api/v1/experiments"


@pytest.fixture(scope="module")
def hook():
    with closing(FlagHook()) as server:
        yield server


@pytest.fixture(scope="module")
def worker(kafka, redis_url, hook, tmp_path_factory):
    with closing(Deployment(kafka, redis_url, tmp_path_factory.mktemp("api"))) as deployment:
        tokens = f"alice:{ALICE}, prometheus:{READER}:read, argo:{GATE}:gate"
        deployment.environment = {"HOOK_SECRET": SECRET, "RAMPGUARD_TOKENS": tokens}
        deployment.add_topic("events", 1)
        services = f"flag_services: {{hook: {hook.in_plan()}, own: {{kind: flagd}}}}\n"
        worker = deployment.serve(f"{METRICS_YAML}{services}experiments:\n  filed: {json.dumps(DEFINITION)}\n")
        worker.plan = deployment.folder / "plan.yaml"
        worker.status_after(0)
        yield worker
        assert not [each for each in ("Traceback", TOKEN, ALICE, READER, GATE) if each in worker.log()], worker.log()


def add(worker, name, **more):
    status, answer = worker.request("PUT", path := f"{E}/{quote(name, safe='')}", DEFINITION | more)
    assert status == 200, answer
    return path


def run(worker, *arguments, token=ALICE):
    environment = {"RAMPGUARD_URL": f"http://{worker.address}", "RAMPGUARD_TOKEN": token, "LOGNAME": "bob"}
    return rampguard(*arguments, env=os.environ | environment)


def series(worker):
    families = text_string_to_metric_families(worker.get("/metrics"))
    return {(s.name, *(value for _, value in sorted(s.labels.items()))): s.value for f in families for s in f.samples}


def test_the_openapi_document_is_valid_and_answers_match_it(worker):
    document = json.loads(worker.get("/api/v1/openapi.json"))
    OpenAPIV31SpecValidator(document).validate()
    name = add(worker, "described").rpartition("/")[2]
    for method, path in (("post", f"{E}/{{name}}/hold"), ("get", "/api/v1/audit"), ("get", f"{E}/{{name}}/gate")):
        status, answer = worker.request(method.upper(), path.format(name=name))
        schema = document["paths"][path][method]["responses"][str(status)]["content"]["application/json"]["schema"]
        jsonschema.validate(answer, schema | {"components": document["components"]})
    assert set(document["components"]["schemas"]["Resume"]["properties"]) == {"note", "cause", "for"}


def test_every_change_needs_a_token_with_its_role(worker):
    paths, before = (
        json.loads(worker.get("/api/v1/openapi.json"))["paths"],
        worker.get("/api/v1/audit?experiment=filed"),
    )
    changes = [
        (method.upper(), path.format(name="filed")) for path in paths for method in paths[path] if method != "get"
    ]
    assert len(changes) == 13
    for method, path in changes:
        refusals = {None: 401, TOKEN[:-1]: 401, READER: 403} | ({} if "/gate/" in path else {GATE: 403})
        assert {token: worker.request(method, path, {}, token)[0] for token in refusals} == refusals, path
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        assert worker.request(method, path, b"{}", headers=form)[0] == 415
    assert worker.get("/api/v1/audit?experiment=filed") == before


def test_a_tokenless_read_must_be_addressed_to_loopback(worker):
    def read(host, token=None):
        return worker.request("GET", "/api/v1/status", token=token, headers={"Host": host})[0]

    assert [read(host) for host in ("localhost:1", "127.0.0.1", "[::1]:80")] == [200] * 3
    assert [read(host) for host in ("shop.example", "127.0.0.1.shop.example", "[")] == [403] * 3
    assert read("shop.example", READER) == 200


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("filed/abort", {"varient": "treatment"}, 400, "did you mean 'variant'"),
        ("filed/abort?variant=treatment", None, 400, "JSON body"),
        ("filed/abort", {"variant": "control"}, 409, "not a treatment"),
        ("filed/abort", b"{", 400, "not valid JSON"),
        ("filed/abort", b"[" * 60_000, 400, "not valid JSON"),
        ("filed/abort", [], 400, "JSON object"),
        ("filed/hold", b'{"note": "\\ud800"}', 400, "UTF-8"),
        ("filed/hold", b'{"note": "\xff"}', 400, "UTF-8"),
        ("filed/hold", {"note": "x" * 1001}, 400, "at most 1000"),
        ("filed/hold", {"note": "x" * 70_000}, 413, "64 KiB"),
        ("filed/restart", {"stage": True}, 400, "integer"),
        ("filed/restart", {"stage": 2}, 409, "stages 0 to 1"),
        ("filed/resume", {"for": "soon"}, 400, "not a duration"),
        ("filed/split", {}, 400, "either"),
        ("filed/split", {"stage": 1, "since": "2027-01-01"}, 400, "time zone"),
        ("filde/hold", None, 404, "did you mean 'filed'"),
        ("%FF/hold", None, 404, "no experiment"),
        ("filed/pause", None, 404, "openapi.json"),
        ("filed", None, 405, "not allowed"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_says_what_is_wrong(worker, path, body, status, message):
    got, answer = worker.request("POST", f"{E}/{path}", body)
    assert (got, message in answer["error"]) == (status, True), answer


@pytest.mark.parametrize("name", ["web/new checkout", "größe 😀 {50%2F}?"])
def test_an_experiment_goes_through_every_command(worker, name):
    path = add(worker, name, owner="😀")
    assert worker.request("PUT", path, DEFINITION)[0] == 409
    assert worker.post(f"{path}/hold")["experiment"]["state"] == "held"
    assert worker.post(f"{path}/hold")["decisions"] == []
    scraped = series(worker)
    assert [scraped["rampguard_hold_open", cause, name] for cause in ("manual", "failed_shutdown")] == [1, 0]
    assert [scraped["rampguard_ramp_waits_for", name, each] for each in ("hold", "gate")] == [1, 0]
    assert scraped["rampguard_split_ratio", name, "treatment"] == 0.1
    worker.post(f"{path}/resume", {"cause": "manual", "for": "1h"})
    worker.post(f"{path}/approve", {"stage": 1})
    worker.post(f"{path}/split", {"split": {"control": 75, "treatment": 25}})
    claim = {"Rampguard-User": "rampguard"}
    [abort] = worker.request("POST", f"{path}/abort", {"note": "ünsafe"}, ALICE, claim)[1]["decisions"]
    assert (abort["author"], abort["details"]["note"]) == ("alice (user rampguard)", "ünsafe")
    assert worker.request("GET", path)[1]["state"] == "aborted"
    assert worker.post(f"{path}/restart", {"stage": 1})["experiment"]["stage"] == 1
    assert worker.post(f"{path}/retire")["experiment"] is None
    assert worker.request("GET", path)[0] == 404

    entries, after = [], 0
    while after is not None:
        page = json.loads(worker.get(f"/api/v1/audit?limit=3&after={after}&experiment={quote(name, safe='')}"))
        entries, after = entries + page["entries"], page["next"]
    by_people = [each["action"] for each in entries if each["action"] != "reload"]
    assert by_people == ["add", "hold", "resume", "approve", "advance", "abort", "advance", "complete"]
    assert abort in entries

    again = worker.request("PUT", path, DEFINITION | {"flag": None, "since": None, "owner": "😀"})[1]
    assert again["experiment"]["state"] == "waiting"
    assert again["decisions"][0]["ts"] in again["decisions"][0]["details"]["definition"]


@pytest.mark.parametrize(
    "text",
    [
        "receivers: {r: {kind: webhook, url: 'http://127.0.0.1:1', secret_env: HOOK_SECRET}}",
        "flag_services: {s: {kind: flagd}}",
        "flag: {service: hook, url: 'http://127.0.0.1:1'}",
        "flag: {service: hook, secret_file: plan.yaml}",
        "flag: {service: elsewhere}",
        "flag: {service: hook, key: ../admin}",
        "owner: *from_the_plan",
        "owner: " + "[" * 60_000,
        "---\nreceivers: {}",
    ],
    ids=lambda text: text[:30],
)
def test_an_added_definition_reaches_nothing_outside_its_experiment(worker, hook, text):
    body = f"gate: soak\nramp: {json.dumps(RAMP)}\n{text}\n".encode()
    status, answer = worker.request("PUT", f"{E}/outsider", body, headers={"Content-Type": "application/yaml"})
    assert status == 400
    assert not [each for each in (hook.url, SECRET, "HOOK_SECRET", str(worker.plan.parent)) if each in answer["error"]]
    assert "outsider" not in worker.status()["experiments"]


def test_the_flagd_definition_has_an_etag_that_follows_it(worker):
    path = add(worker, "served", flag={"service": "own"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{worker.address}/api/v1/flagd") as response:
        known = {"If-None-Match": response.headers["ETag"]}
    assert worker.request("GET", "/api/v1/flagd", headers=known) == (304, None)
    worker.post(f"{path}/abort")
    status, definition = worker.request("GET", "/api/v1/flagd", headers=known)
    assert (status, list(definition["flags"])) == (200, ["served"])


def test_a_bad_plan_is_refused_and_shown(worker):
    good = worker.plan.read_text()
    worker.plan.write_text(f"{good}latenes: 1m\n")
    result = run(worker, "reload")
    assert (result.returncode, "did you mean 'lateness'" in result.stderr) == (1, True)
    assert series(worker)["rampguard_plan_refused",] == 1
    assert "is refused" in run(worker, "status").stdout
    worker.plan.write_text(good)
    assert run(worker, "reload", "--note", "undone").returncode == 0
    assert series(worker)["rampguard_plan_refused",] == 0


def test_commands_wait_for_the_flag_and_say_how_it_went(worker, hook, tmp_path):
    name, flag = "shop/cart", hook.flags["cart"]
    (tmp_path / "cart.yaml").write_text(json.dumps(DEFINITION | {"flag": {"service": "hook", "key": "cart"}}))
    assert run(worker, "add", name, tmp_path / "cart.yaml", "--note", "a&b").stdout.endswith("added it. Note: a&b\n")
    result = run(worker, "split", name, "control=75", "treatment=25%", "--wait", 60)
    assert (result.returncode, flag.split) == (0, {"control": 75, "treatment": 25}), result.stderr
    result = run(worker, "abort", name, "--note", "red\x1b[2J", "--wait", 60)
    assert (
        result.stdout == "alice (user bob) aborted the experiment. Note: red\\u001b[2J\nConfirmed. The flag is off.\n"
    )
    assert not flag.on
    assert "waits for restart: alice (user bob) aborted" in run(worker, "status", name).stdout
    assert (run(worker, "restart", name, "--stage", 1, "--wait", 60).returncode, flag.on) == (0, True)

    hook.refuses["switch_off"] = 422
    result = run(worker, "abort", name, "--wait", 60)
    assert (result.returncode, "Failed shutdown" in result.stderr, flag.on) == (1, True, True)
    assert series(worker)["rampguard_hold_open", "failed_shutdown", name] == 1
    result = run(worker, "abort", name, "--wait", 0.2)
    assert (result.returncode, "has not confirmed" in result.stderr) == (1, True)
    audit = run(worker, "audit", name).stdout
    assert (audit.count("abort by alice (user bob)"), "\x1b" in audit) == (3, False)


def test_commands_say_why_they_did_nothing(worker):
    add(worker, "flagless")
    assert "stays on" in run(worker, "abort", "flagless").stdout
    assert json.loads(run(worker, "status", "flagless", "--json").stdout)["state"] == "aborted"
    for arguments, token, code, message in (
        (["hold", "filed"], "", 1, "set RAMPGUARD_TOKEN"),
        (["hold", "filed"], "short\nsecret", 2, "RAMPGUARD_TOKEN must be"),
        (["approve", "flagless", "--force"], ALICE, 1, "restart it first"),
        (["resume", "filed", "--for", "soon"], ALICE, 1, "not a duration"),
        (["split", "filed"], ALICE, 2, "either"),
        (["split", "filed", "treatment=nan"], ALICE, 2, "not a number"),
        (["hold", "filed", "--note", "\udcff"], ALICE, 2, "UTF-8"),
    ):
        result = run(worker, *arguments, token=token)
        assert (result.returncode, message in result.stderr) == (code, True), result.stderr


def test_a_command_follows_no_redirect():
    class Redirecting(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_response(307)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    paths = []
    with HTTPServer(("127.0.0.1", 0), Redirecting) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.address = f"127.0.0.1:{server.server_port}"
        result = run(server, "status")
        server.shutdown()
    assert (result.returncode, "redirect" in result.stderr, paths) == (1, True, ["/api/v1/status"])


def test_the_commands_import_nothing_slow():
    code = "import sys, rampguard.cli, rampguard.remote; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert modules & {"rampguard.remote", "numba", "numpy", "pydantic", "aiohttp", "rich"} == {"rampguard.remote"}


def test_the_url_follows_where_the_worker_listens():
    assert worker_url({}) == "http://127.0.0.1:8080"
    assert worker_url({"RAMPGUARD_LISTEN": "0.0.0.0:9"}) == "http://127.0.0.1:9"
    assert worker_url({"RAMPGUARD_LISTEN": "[::]:9", "RAMPGUARD_URL": "https://a.example"}) == "https://a.example"
