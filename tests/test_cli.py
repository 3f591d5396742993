"""The command line: exit codes, output and messages."""

import csv
import gc
import gzip
import json
import logging
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import pytest

from devtools.receiver import SECRET
from devtools.servers import free_port
from rampguard import signals
from rampguard.cli import main
from rampguard.inputs import MAX_PLAN_BYTES
from rampguard.settings import Settings
from tests.helpers import ARMS, EVEN, METRICS, T0, actions, at, event, exposure, json_lines, plan, rampguard, visitors
from tests.recount import assert_matches, unit_totals
from tests.shop import KINDS_YAML, bot, shop_plan, shoppers

HARMFUL = visitors(3000, {"control": 0.4, "treatment": 0.15}, seed=1)
HEALTHY = visitors(500, dict.fromkeys(ARMS, 0.3), seed=2)
PASSWORD = "hunter2"


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, in a folder that holds plan.yaml and events.jsonl."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    # These would outlast the command.
    monkeypatch.setattr(gc, "set_threshold", lambda *_: None)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(signals, "while_starting", lambda: None)
    monkeypatch.setattr(logging, "captureWarnings", lambda _: None)
    monkeypatch.setattr(logging.root, "handlers", list(logging.root.handlers))
    for owner, hook in ((sys, "excepthook"), (sys, "unraisablehook"), (threading, "excepthook")):
        monkeypatch.setattr(owner, hook, getattr(owner, hook))
    monkeypatch.setenv("RAMPGUARD_LOG_FORMAT", "text")
    Path("plan.yaml").write_text(plan())
    Path("events.jsonl").write_text(json_lines(HARMFUL))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rampguard", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code, *capsys.readouterr())

    return run


def status_of(cli, *files):
    code, out, err = cli("replay", "plan.yaml", *files, "--json")
    assert code == 0, err
    return json.loads(out)


def write_csv(name, events):
    with open(name, "w", newline="") as file:
        writer = csv.DictWriter(file, ["ts", "event", "unit", "experiment", "variant", "value"])
        writer.writeheader()
        writer.writerows(events)


def test_version_and_usage(cli):
    assert re.fullmatch(r"rampguard \d+\.\d+\S*\n", cli("--version").out)
    assert {"demo", "check", "replay", "serve"} <= set(cli("--help").out.split())
    assert "RAMPGUARD_TOPICS" in cli("serve", "--help").out
    assert [cli(*arguments).code for arguments in ([], ["replay", "plan.yaml"], ["rerun"])] == [2, 2, 2]


@pytest.mark.parametrize(("events", "state"), [(HARMFUL, "aborted"), (HEALTHY, "running")])
def test_replay_exits_0_with_the_status_whatever_the_verdict(cli, events, state):
    Path("events.jsonl").write_text(json_lines(events))
    code, out, err = cli("replay", "plan.yaml", "events.jsonl", "--json")
    assert (code, err) == (0, "")
    status = json.loads(out)
    assert (status["events"]["read"], status["events"]["rejected"]) == (len(events), 0)
    assert status["experiments"]["e"]["state"] == state
    assert_matches(status["experiments"]["e"], unit_totals(events, "e", ARMS, METRICS))


def test_the_summary_says_what_the_status_does(cli):
    experiment = status_of(cli, "events.jsonl")["experiments"]["e"]
    assert ("abort", "guardrail") in actions(experiment)
    code, out, _ = cli("replay", "plan.yaml", "events.jsonl")
    text = " ".join(out.split())
    assert code == 0
    assert "e aborted stage 0 control {control:,}, treatment {treatment:,}".format(**experiment["units"]) in text
    for decision in experiment["decisions"]:
        assert f"{decision['action'].upper()} after {sum(decision['units'].values()):,} units" in text
        assert decision["reason"] in text
    treated = experiment["metrics"]["conversion"]["treatment"]
    assert f"{treated['lift']:+.1%}" in text
    assert "{:+.1%} to {:+.1%}".format(*treated["interval"]) in text
    assert f"{len(HARMFUL):,} events read, 0 rejected" in text


def test_the_summary_points_out_names_that_match_nothing(cli):
    Path("plan.yaml").write_text(plan(ramp="{split: {control: 50, b: 50}}") + f"  other: {{ramp: [{EVEN}]}}\n")
    out = cli("replay", "plan.yaml", "events.jsonl").out
    strays = sum(each.get("variant") == "treatment" for each in HARMFUL)
    assert f"{strays:,} exposures name a variant other than control, b" in out
    assert "No exposure enrolled a unit in this stage of other" in out
    assert "errors: no 'error' event" in out


def test_the_summary_shows_the_gate_the_parts_and_what_was_left_out(cli):
    rules = "exclude: {rate: 100/1m, where: {country: FR}}"
    Path("plan.yaml").write_text(plan("{basket: {tolerance: 2%}}", metrics=KINDS_YAML) + rules)
    events = [*shoppers(1000, seed=1), exposure("bot", "control", T0), *bot("bot", T0, 300)]
    Path("events.jsonl").write_text(json_lines(events))
    experiment = status_of(cli, "events.jsonl")["experiments"]["e"]
    text = " ".join(cli("replay", "plan.yaml", "events.jsonl").out.split())
    assert re.search(
        rf"Gate waiting: .* basket\. It needs about {experiment['gate']['units_needed']:,} more units and \d+[dh]", text
    )
    assert (
        "capped {capped:.4g} failures {failures:.4g}".format(**experiment["metrics"]["worth"]["control"]["parts"])
        in text
    )
    assert "excluded by the rate limit: control 1, treatment 0" in text
    assert f"{sum(each.get('country') == 'FR' for each in events)} excluded" in text


def test_the_summary_names_the_event_that_each_kind_of_metric_lacks(cli):
    Path("plan.yaml").write_text(shop_plan([]))
    Path("events.jsonl").write_text(json_lines([exposure(1, "control", T0), event("request", 1, T0, status=200)]))
    out = cli("replay", "plan.yaml", "events.jsonl").out
    assert "failure_rate: no 'request' event that passes the filter on status followed" in out
    assert "checkout: no 'cart' event followed" in out
    assert "p95: no 'request' event with a value followed" in out
    assert "None" not in out


@pytest.mark.parametrize(("ts", "year"), [(20270104, 1970), (46391.5, 1970), (20270104100000, 2612)])
def test_replay_doubts_dates_written_as_numbers(cli, ts, year):
    write_csv("events.csv", [*HEALTHY, exposure("a", "control", ts), exposure("b", "control", ts)])
    code, _, err = cli("replay", "plan.yaml", "events.csv", "--json")
    assert code == 0
    assert f"2 events is outside the years 2000 to 2200, such as {year}-" in err


def test_replay_names_a_property_that_no_event_has(cli):
    Path("plan.yaml").write_text(shop_plan([]) + "segments: [browser, os]\nexclude: {where: {contry: FR}}")
    Path("events.jsonl").write_text(json_lines(shoppers(50, seed=1)))
    assert re.findall(r"property '(\w+)'", cli("replay", "plan.yaml", "events.jsonl").err) == ["contry", "os"]


@pytest.mark.parametrize(("delimiter", "large", "small"), [(";", "1.250,5", "999,5"), (",", '"1,250.5"', "999.5")])
def test_a_range_filter_reads_numbers_as_a_spreadsheet_writes_them(cli, delimiter, large, small):
    Path("plan.yaml").write_text(
        plan("{}", metrics="metrics: {m: {kind: count, event: a, where: {ms: {min: 1000}}}}\n")
    )
    rows = [["event", "unit", "ts", "experiment", "variant", "ms"], ["exposure", "u", at(T0), "e", "control", ""]]
    rows += [["a", "u", at(T0), "", "", each] for each in (large, small)]
    Path("events.csv").write_text("\n".join(map(delimiter.join, rows)))
    assert status_of(cli, "events.csv")["experiments"]["e"]["metrics"]["m"]["control"]["mean"] == 1


def test_formats_and_several_files_give_one_status(cli):
    expected = status_of(cli, "events.jsonl")
    write_csv("events.csv", HARMFUL)
    for name in ("events.jsonl", "events.csv"):
        Path(f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes()))
    write_csv("exposures.csv", [each for each in HARMFUL if "variant" in each])
    Path("purchases.jsonl").write_text(json_lines(each for each in reversed(HARMFUL) if "variant" not in each))
    Path("empty.jsonl").touch()

    for files in ("events.csv", "events.jsonl.gz", "events.csv.gz", "purchases.jsonl empty.jsonl exposures.csv"):
        status = status_of(cli, *files.split())
        assert status["events"] == expected["events"], files
        assert status["experiments"]["e"]["decisions"] == expected["experiments"]["e"]["decisions"], files
        assert_matches(status["experiments"]["e"], unit_totals(HARMFUL, "e", ARMS, METRICS))


def test_rejects_are_counted_shown_and_written(cli):
    bad = ['{"event": \x1b[2J', json.dumps(event("purchase", "u1", "noon")), json.dumps(event("purchase", "u2", "now"))]
    lines = json_lines(HEALTHY).splitlines()
    lines[3:3] = bad
    Path("events.jsonl").write_text("\n".join(lines))
    code, out, err = cli("replay", "plan.yaml", "events.jsonl", "--json", "--rejects", "bad.jsonl")

    status = json.loads(out)
    assert code == 0
    assert status["events"]["rejected_by_reason"] == {"invalid_json": 1, "invalid_ts": 2}
    assert_matches(status["experiments"]["e"], unit_totals(HEALTHY, "e", ARMS, METRICS))
    assert re.search(r"2 rejected as invalid_ts.*events\.jsonl:5:.*noon", err)
    assert "\x1b" not in err
    written = [json.loads(line) for line in Path("bad.jsonl").read_text().splitlines()]
    assert [(each["file"], each["line"], each["reason"], each["record"]) for each in written] == [
        ("events.jsonl", 4, "invalid_json", bad[0]),
        ("events.jsonl", 5, "invalid_ts", bad[1]),
        ("events.jsonl", 6, "invalid_ts", bad[2]),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.yaml events.jsonl", "absent.yaml: No such file"),
        (". events.jsonl", ".: Is a directory"),
        ("events.jsonl plan.yaml", "events.jsonl:2:1: not valid YAML"),
        ("plan.yaml events.jsonl absent.csv", "absent.csv: no such file"),
        ("plan.yaml .", ".: Is a directory"),
        ("plan.yaml events.jsonl ./events.jsonl", "given twice"),
        ("plan.yaml empty.jsonl", "empty.jsonl: no events"),
        ("plan.yaml nameless.jsonl", "no usable event\n1 rejected as missing_unit"),
        ("plan.yaml events.jsonl other.csv", "other.csv: no column named unit"),
        ("plan.yaml cut.jsonl.gz", "cut.jsonl.gz: Compressed file ended"),
        ("plan.yaml events.jsonl --rejects events.jsonl", "would overwrite an input"),
        ("plan.yaml events.jsonl --rejects plan.yaml", "would overwrite an input"),
        ("plan.yaml events.jsonl --rejects absent/bad.jsonl", "absent/bad.jsonl: No such file"),
    ],
)
def test_replay_exits_2_on_an_unusable_plan_or_file(cli, arguments, message):
    Path("empty.jsonl").touch()
    Path("nameless.jsonl").write_text('{"event": "purchase", "user": "u1", "ts": 1}\n')
    Path("other.csv").write_text("event,user,ts\npurchase,u1,1\n")
    Path("cut.jsonl.gz").write_bytes(gzip.compress(json_lines(HARMFUL).encode())[:-100])
    code, out, err = cli("replay", *arguments.split(), "--json")
    assert (code, out) == (2, "")
    assert message in err
    assert (Path("plan.yaml").read_text(), Path("events.jsonl").read_text()) == (plan(), json_lines(HARMFUL))


def test_replay_reads_a_pipe(tmp_path):
    (tmp_path / "plan.yaml").write_text(plan())
    result = rampguard("replay", tmp_path / "plan.yaml", "/dev/stdin", "--json", input=json_lines(HEALTHY))
    assert (result.returncode, result.stderr) == (0, "")
    assert_matches(json.loads(result.stdout)["experiments"]["e"], unit_totals(HEALTHY, "e", ARMS, METRICS))


def test_a_closed_pipe_ends_the_command_quietly(tmp_path):
    (tmp_path / "plan.yaml").write_text(plan())
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "rampguard", "check", tmp_path / "plan.yaml"]
    with open(writing, "wb") as closed:
        result = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, timeout=60)
    assert (result.returncode, result.stderr) == (141, b"")


def test_check_says_what_the_plan_will_do(cli):
    ramp = f"{{split: {{control: 90, treatment: 10}}}}, {{split: {{control: 50, treatment: 50}}, at: {at(T0)}}}, {EVEN}"
    Path("plan.yaml").write_text(plan("{conversion: {tolerance: 5%}, errors: {}}", ramp))
    code, out, err = cli("check", "plan.yaml")
    assert (code, err) == (0, "")
    for said in (
        "plan.yaml is valid",
        "aborts if conversion falls by more than 5%",
        "aborts if errors rises",
        "stage 0 from the first event: control 90%, treatment 10%",
        f"stage 1 from {at(T0).replace('+00:00', 'Z')}: control 50%, treatment 50%",
        "has no `flag`, so stage 2 starts only when you report its split",
        "no receiver takes aborts",
    ):
        assert said in out


def test_check_explains_every_kind_of_metric_and_rule(cli):
    guardrails = "{quick: {tolerance: 5%, limit: 10%}, p95: {limit: 1500}}"
    text = plan(guardrails, f"{EVEN}, {EVEN}", "invariants: [checkout], start_stage: 1", KINDS_YAML)
    Path("plan.yaml").write_text(text + "segments: [os]\nexclude: {rate: 600/m, where: {agent: {contains: bot}}}")
    out = cli("check", "plan.yaml").out
    for said in (
        "quick: share of units with purchase, within 20s of exposure",
        "capped: value of purchase per unit, tested with a cap of 40",
        "failure_rate: (request events where status is at least 500) / (request events)",
        "p99: p99 of the values of request where status is 200",
        "worth: 1 * capped - 2 * failures",
        "leaves out events where agent contains bot",
        "leaves out units with over 600 metric events in 1m",
        "aborts if quick falls by more than 5%, or is below 0.1",
        "aborts if p95 rises, or is above 1,500",
        "holds if checkout moves either way",
        "holds on a sample ratio mismatch, and looks for its cause in os",
        "its gate opens after 10m20s, with proof for quick",
        "`start_stage` but no `since`",
    ):
        assert said in out


@pytest.mark.parametrize("command", ["check plan.yaml", "replay plan.yaml events.jsonl", "serve plan.yaml"])
def test_a_mistake_in_the_plan_is_refused_with_its_place(cli, command):
    Path("plan.yaml").write_text(plan("{conversion: {tolerence: 5%}}"))
    code, out, err = cli(*command.split())
    assert (code, out) == (2, "")
    assert re.fullmatch(r"plan\.yaml:8:\d+: .*did you mean 'tolerance'\?\n", err)


def test_a_huge_file_is_not_read_as_a_plan(cli):
    os.truncate("plan.yaml", MAX_PLAN_BYTES + 1)
    code, _, err = cli("check", "plan.yaml")
    assert code == 2
    assert "is this an event file?" in err


@pytest.fixture
def serve(cli, monkeypatch, caplog):
    """`serve` with valid settings that lead to no server, changed by keyword. Its log counts as stderr."""

    def run(secret="secret_env: HOOK_SECRET", **changes):
        url = f"http://127.0.0.1:{free_port()}/{PASSWORD}"
        Path("plan.yaml").write_text(plan() + f"receivers: {{flags: {{kind: webhook, url: '{url}', {secret}}}}}")
        settings = {
            "KAFKA": f"127.0.0.1:{free_port()}",
            "TOPICS": "events",
            "REDIS": f"redis://:{PASSWORD}@127.0.0.1:{free_port()}",
            "LISTEN": f"127.0.0.1:{free_port()}",
            "NAME": "rampguard",
        }
        monkeypatch.setenv("HOOK_SECRET", changes.pop("HOOK_SECRET", SECRET))
        for key, value in (settings | changes).items():
            monkeypatch.setenv(f"RAMPGUARD_{key}", value.format(port=free_port()))
        code, out, err = cli("serve", "plan.yaml")
        for private in (PASSWORD, SECRET.removeprefix("whsec_")):
            assert private not in out + err + caplog.text
        return code, err

    return run


def test_settings_are_tidied_and_have_defaults():
    given = {"KAFKA": "a:9092, [::1]:9093", "TOPICS": " x, y,x, ", "REDIS": "redis://r"}
    settings = Settings.from_environment({f"RAMPGUARD_{key}": value for key, value in given.items()})
    assert (settings.kafka, settings.topics) == ("a:9092,[::1]:9093", ["x", "y"])
    assert (settings.host, settings.port, settings.name) == ("127.0.0.1", 8080, "rampguard")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("KAFKA", "", "is not set"),
        ("TOPICS", " ", "is not set"),
        ("REDIS", "", "is not set"),
        ("KAFKA", "127.0.0.1", "must look like localhost:9092"),
        ("KAFKA", f"kafka://user:{PASSWORD}@127.0.0.1:{{port}}", "must look like"),
        ("KAFKA", "127.0.0.1:90920", "at most 65535"),
        ("TOPICS", "exposures events", "must look like"),
        ("TOPICS", "events,rampguard-frames", "rampguard writes itself"),
        ("REDIS", f":{PASSWORD}@127.0.0.1:{{port}}", "must be a URL"),
        ("REDIS", f"redis://127.0.0.1:{PASSWORD}", "must be a URL"),
        ("REDIS", f"redis://127.0.0.1:{{port}}?pasword={PASSWORD}", "option"),
        # Read as a URL, what comes before the slash would be the address.
        ("REDIS", f"redis://127.0.0.1:{{port}}/{PASSWORD}@127.0.0.1:{{port}}", "percent-encode"),
        ("LISTEN", "8080", "must look like 127.0.0.1:8080"),
        ("LISTEN", "127.0.0.1:80800", "at most 65535"),
        ("NAME", "a,b", "must look like"),
        ("SHARDS", "0", "from 1 to 256"),
        ("CHECKPOINT_SECONDS", "30s", "whole number"),
    ],
)
def test_serve_names_a_bad_setting(serve, key, value, message):
    code, err = serve(**{key: value})
    assert code == 2
    assert err.startswith(f"RAMPGUARD_{key} ")
    assert message in err


@pytest.mark.parametrize(
    ("secret", "value", "message"),
    [
        ("secret_env: UNSET_SECRET", SECRET, "UNSET_SECRET is not set"),
        ("secret_env: HOOK_SECRET", f"whsec_{PASSWORD}", "at least 24 bytes"),
        ("secret_env: HOOK_SECRET", f"{PASSWORD}! " * 10, "in base64"),
        ("secret_file: absent.key", SECRET, "absent.key cannot be read"),
        ("secret_file: events.jsonl", SECRET, "events.jsonl must hold"),
        (f"secret_env: '{SECRET}'", SECRET, "not the secret itself"),
        (f"secret_file: '{SECRET}'", SECRET, "not the secret itself"),
    ],
)
def test_serve_names_a_bad_secret_without_showing_it(serve, secret, value, message):
    code, err = serve(secret, HOOK_SECRET=value)
    assert code == 2
    assert "flags" in err
    assert message in err


def test_serve_exits_1_without_redis(serve):
    code, err = serve()
    assert code == 1
    assert "Cannot use the Redis in RAMPGUARD_REDIS" in err


def test_serve_exits_1_when_redis_refuses_the_password(serve, redis_url):
    code, err = serve(REDIS=re.sub(r"//(.*@)?", f"//nobody:{PASSWORD}@", redis_url))
    assert code == 1
    assert "Cannot use the Redis in RAMPGUARD_REDIS" in err


def test_serve_exits_1_without_kafka(serve, redis_url):
    code, err = serve(REDIS=redis_url)
    assert code == 1
    assert re.search(r"Cannot use Kafka at 127\.0\.0\.1:\d+ \(RAMPGUARD_KAFKA\)", err)


def test_serve_exits_1_when_its_port_is_taken(serve, deployment):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        code, err = serve(KAFKA=deployment.kafka, REDIS=deployment.redis_url, NAME=deployment.name, LISTEN=listen)
    assert code == 1
    assert f"Cannot listen on {listen} (RAMPGUARD_LISTEN)" in err


@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_long_file_gives_what_its_halves_give(tmp_path, is_sorted):
    """One file is judged while it is read, until a row proves it unsorted. Several are sorted first."""
    lines = json_lines(visitors(520_000, {"control": 0.3, "treatment": 0.29}, seed=3)).splitlines(keepends=True)
    lines = ["{\n", *(lines if is_sorted else lines[1000:] + lines[:1000])]
    for name, text in {"plan.yaml": [plan()], "all.jsonl": lines, "a.jsonl": lines[:9], "b.jsonl": lines[9:]}.items():
        (tmp_path / name).write_text("".join(text))
    whole = rampguard("replay", "plan.yaml", "all.jsonl", "--json", "--rejects", "rejects", cwd=tmp_path)
    assert whole.stdout == rampguard("replay", "plan.yaml", "a.jsonl", "b.jsonl", "--json", cwd=tmp_path).stdout
    experiment = json.loads(whole.stdout)["experiments"]["e"]
    assert (experiment["state"], sum(experiment["units"].values())) == ("aborted", 520_000)
    assert (tmp_path / "rejects").read_text().count("\n") == 1
