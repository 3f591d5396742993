"""`rampguard serve` as a process, on real Kafka and Redis."""

import json
import random
import time

import pytest
from confluent_kafka import Consumer, TopicPartition
from prometheus_client.parser import text_string_to_metric_families

from devtools.deployment import eventually
from streams.running_shard import LONGEST_DETAIL_INTERVAL
from tests.helpers import (
    ARMS,
    EVEN,
    METRICS,
    METRICS_YAML,
    T0,
    actions,
    at,
    event,
    exposure,
    messages,
    plan,
    replayed,
    visitors,
)
from tests.recount import assert_levels, assert_matches, enrolled, unit_totals
from tests.shop import KINDS, KINDS_YAML, shoppers

RAMP_TIME = T0 + 1500
THREE_ARMS = [*ARMS, "other"]
PLAN = f"""{METRICS_YAML}
experiments:
  harmful:
    guardrails: {{conversion: {{tolerance: 5%}}, revenue: {{}}}}
    ramp: [{EVEN}]
  healthy:
    guardrails: {{conversion: {{}}, errors: {{}}}}
    ramp:
      - {{split: {{control: 40, treatment: 40, other: 20}}}}
      - {{split: {{control: 20, treatment: 40, other: 40}}, at: {at(RAMP_TIME)}}}
"""


def traffic(units=30_000, seed=5):
    """Units in two experiments, with repeats, duplicates and events before exposure, mildly out of order."""
    rng, events = random.Random(seed), []
    for index in range(units):
        unit, ts = f"user-{index}", T0 + index / 10
        arm = rng.choice(ARMS)
        weights = [40, 40, 20] if ts < RAMP_TIME else [20, 40, 40]
        events += [
            exposure(unit, arm, ts, "harmful"),
            exposure(unit, rng.choices(THREE_ARMS, weights)[0], ts, "healthy"),
        ]
        if rng.random() < 0.2:
            events.append(exposure(unit, arm, ts + 30, "harmful"))
        if rng.random() < 0.3:
            events.append(event("error", unit, ts + rng.randint(-40, 40)))
        # The harm starts late, so that the abort falls after the crash in the middle of the stream.
        if rng.random() < (0.1 if arm == "treatment" and index > 0.6 * units else 0.3):
            for order in range(rng.randint(1, 3)):
                purchase = event("purchase", unit, ts + rng.randint(0, 60), value=rng.randint(1, 9999) / 100, id=order)
                events += [purchase] * rng.choice([1, 1, 1, 2])
    return sorted(events, key=lambda each: each["ts"] + rng.uniform(0, 120))


def assert_totals(status, events):
    assert status["events"]["read"] == len(events)
    assert_matches(status["experiments"]["harmful"], unit_totals(events, "harmful", ARMS, METRICS))
    assert_matches(status["experiments"]["healthy"], unit_totals(events, "healthy", THREE_ARMS, METRICS, RAMP_TIME))


def series(worker):
    families = text_string_to_metric_families(worker.get("/metrics"))
    return {(s.name, *(value for _, value in sorted(s.labels.items()))): s.value for f in families for s in f.samples}


def read_topic(deployment, topic, count):
    consumer = Consumer({"bootstrap.servers": deployment.kafka, "group.id": deployment.name})
    consumer.assign([TopicPartition(topic, 0, 0)])
    found = consumer.consume(count, timeout=30)
    consumer.close()
    return found


@pytest.fixture
def topics(deployment):
    return deployment.add_topic("exposures", 3), deployment.add_topic("metrics", 5)


def test_harm_is_aborted_and_totals_are_exact_across_a_kill(deployment, topics, receiver, tmp_path):
    events = traffic()
    half = len(events) // 2
    worker = deployment.serve(PLAN + receiver.in_plan())
    deployment.produce(messages(events[: half // 2], *topics))
    worker.status_after(half // 2)
    eventually(lambda: deployment.redis.hlen(f"{{{deployment.name}}}:shard:3:chunks"))

    deployment.produce(messages(events[half // 2 : half], *topics))
    worker.kill()
    assert not receiver.decisions("abort")
    deployment.produce(messages(events[half:], *topics))
    worker = deployment.serve(PLAN + receiver.in_plan())

    [abort] = eventually(lambda: receiver.decisions("abort"), explain=worker.log)
    assert (abort["experiment"], abort["variant"], abort["cause"]) == ("harmful", "treatment", "guardrail")
    status = worker.status_after(len(events))
    assert_totals(status, events)
    assert status["experiments"]["harmful"]["state"] == "aborted"
    assert abort in status["experiments"]["harmful"]["decisions"]
    assert status["experiments"]["healthy"]["state"] == "running"
    assert actions(status["experiments"]["healthy"]) == [("advance", "schedule")]

    scraped = series(worker)
    assert scraped["rampguard_experiment_state", "harmful", "aborted"] == 1
    assert scraped["rampguard_experiment_state", "healthy", "aborted"] == 0
    assert scraped["rampguard_decisions_total", "abort", "harmful"] == 1
    assert scraped["rampguard_units", "harmful", "control"] == status["experiments"]["harmful"]["units"]["control"]
    assert scraped["rampguard_events_read_total",] == len(events)

    from_file = replayed(tmp_path, PLAN, events)
    assert_totals(from_file, events)
    assert from_file["events"] == status["events"]
    assert from_file["events"]["duplicates"] > 1000
    assert [from_file["experiments"][name]["state"] for name in ("harmful", "healthy")] == ["aborted", "running"]
    assert worker.stop() == 0
    assert "Traceback" not in worker.log()


def test_every_kind_of_metric_and_the_segments_outlast_a_kill(deployment, topics, receiver):
    rules = "segments: [browser]\nexclude: {where: {staff: true}}\n"
    text = (
        plan("{basket: {tolerance: 30%}, p95: {}, failure_rate: {}}", metrics=KINDS_YAML) + rules + receiver.in_plan()
    )
    before, after = shoppers(2000, seed=1), shoppers(4000, seed=2, start=T0 + 2000, prefix="v")
    after = [each for each in after if (each.get("variant"), each.get("browser")) != ("treatment", "safari")]
    staff = [exposure(f"staff{n}", "control", T0) | {"staff": True} for n in range(30)]
    deployment.produce(messages(before + staff, *topics))
    worker = deployment.serve(text)
    worker.status_after(len(before + staff))
    eventually(lambda: deployment.redis.hlen(f"{{{deployment.name}}}:shard:3:chunks"))
    worker.kill()
    deployment.produce(messages(after, *topics))
    worker = deployment.serve(text)

    [hold] = eventually(receiver.decisions, explain=worker.log)
    assert (hold["action"], hold["cause"], hold["variant"]) == ("hold", "srm", "treatment")
    assert (hold["details"]["segment"], hold["details"]["value"]) == ("browser", "safari")
    worker.status_after(len(before + staff + after))
    time.sleep(LONGEST_DETAIL_INTERVAL + 1)  # histograms are published less often than sums
    experiment, scraped = worker.status()["experiments"]["e"], series(worker)
    assert_levels(experiment, KINDS, enrolled(before + after, "e", ARMS))
    ends = [scraped[f"rampguard_metric_lift_{end}_ratio", "e", "p95", "treatment"] for end in ("lower", "upper")]
    assert ends == experiment["metrics"]["p95"]["treatment"]["interval"]
    assert [scraped["rampguard_gate_verdict", "e", each] for each in ("open", "waiting", "closed")] == [0, 0, 1]
    assert scraped["rampguard_events_excluded_total",] == len(staff)
    assert "Traceback" not in worker.log()


def test_a_decision_outlives_a_crash_before_its_delivery(deployment, topics, receiver):
    receiver.answering.clear()
    harm = visitors(2000, {"control": 0.4, "treatment": 0.1}, seed=1)
    deployment.produce(messages(harm, *topics))
    worker = deployment.serve(plan() + receiver.in_plan())
    eventually(receiver.decisions, explain=worker.log)
    worker.kill()

    receiver.answering.set()
    recovery = visitors(20_000, {"control": 0.3, "treatment": 0.4}, seed=2, prefix="later")
    deployment.produce(messages(recovery, *topics))
    worker = deployment.serve(plan() + receiver.in_plan())
    eventually(lambda: len(receiver.requests) == 2, explain=worker.log)
    first, second = receiver.decisions("abort")
    assert first == second
    assert worker.status_after(len(harm + recovery))["experiments"]["e"]["state"] == "aborted"
    eventually(lambda: series(worker)["rampguard_undelivered_decisions", "flags"] == 0)


def test_only_committed_well_formed_records_count(deployment, topics):
    exposures, metrics = topics
    good = visitors(4000, {"control": 0.3, "treatment": 0.3}, seed=3)
    bad = [b"{", b"\xff\xfe", b"[1]", b"", b'{"event": "purchase", "ts": 1}']
    codecs = ["none", "gzip", "snappy", "lz4", "zstd"]
    for index, codec in enumerate(codecs):
        batch = list(messages(good[index :: len(codecs) + 1], *topics))
        batch[10:10] = [(metrics, b"bad", bad[index]), (metrics, b"tombstone", None)]
        deployment.produce(batch, **{"compression.type": codec})

    producer = deployment.producer(**{"transactional.id": deployment.name})
    producer.init_transactions()
    ghosts = visitors(500, {"treatment": 1}, seed=4, prefix="ghost")
    committed = good[len(codecs) :: len(codecs) + 1]
    for batch, finish in ((ghosts, producer.abort_transaction), (committed, producer.commit_transaction)):
        producer.begin_transaction()
        for topic, key, value in messages(batch, exposures, metrics):
            producer.produce(topic, value, key)
        producer.flush()
        finish()

    worker = deployment.serve(plan())
    status = worker.status_after(len(good) + len(bad))
    assert status["events"]["read"] == len(good) + len(bad)
    assert status["events"]["rejected_by_reason"] == {
        "invalid_json": 2,
        "not_utf8": 1,
        "not_an_object": 1,
        "missing_unit": 1,
    }
    assert_matches(status["experiments"]["e"], unit_totals(good, "e", ARMS, METRICS))
    letters = read_topic(deployment, f"{deployment.name}-rejected", len(bad))
    assert [each.value() for each in letters] == bad
    assert dict(letters[-1].headers())["reason"] == b"missing_unit"


def test_history_is_judged_at_its_end_and_a_lopsided_backlog_is_no_mismatch(deployment, topics, receiver):
    events = visitors(120_000, {"control": 0.3, "treatment": 0.3}, seed=7, gap=0.001)
    # The control comes first, so every prefix of the topics shows a mismatch.
    in_control = {each["unit"] for each in events if each.get("variant") == "control"}
    deployment.produce(messages(sorted(events, key=lambda each: each["unit"] not in in_control), *topics))
    worker = deployment.serve(plan("{conversion: {}, orders: {}}") + receiver.in_plan())
    worker.status_after(len(events))
    time.sleep(5)  # longer than the judge waits for exposures in flight
    experiment = worker.status()["experiments"]["e"]
    assert_matches(experiment, unit_totals(events, "e", ARMS, METRICS))
    assert experiment["decisions"] == receiver.decisions() == []


def test_a_feed_that_died_during_the_history_holds_at_its_end(deployment, receiver):
    now = int(time.time())
    events = visitors(18_000, dict.fromkeys(ARMS, 0.3), seed=9, start=now - 18_000, gap=1)
    topic, producer = deployment.add_topic("events", 1), deployment.producer(**{"batch.num.messages": 20})
    for each in events:
        if "variant" in each or each["ts"] < now - 1800:
            producer.produce(topic, json.dumps(each), timestamp=int(1000 * each["ts"]))
    assert not producer.flush(60)
    worker = deployment.serve(plan() + receiver.in_plan())
    [hold] = eventually(lambda: receiver.decisions("hold"), explain=worker.log)
    assert (hold["cause"], hold["details"]["event"]) == ("silent", "purchase")
    assert at(now - 1900) < hold["details"]["since"] < at(now - 1700)


def test_lost_units_and_a_missing_topic_hold(deployment, topics, receiver):
    deployment.topics.append(f"{deployment.name}-typo")
    deployment.produce(messages(visitors(6000, dict.fromkeys(ARMS, 0.3), seed=8, weights=[55, 45]), *topics))
    worker = deployment.serve(plan() + receiver.in_plan() + "stale_after: 8s")
    eventually(lambda: len(receiver.decisions("hold")) == 2, explain=worker.log)
    holds = {each["cause"]: each for each in receiver.decisions("hold")}
    assert holds["srm"]["variant"] == "treatment"
    assert f"{deployment.name}-typo does not exist" in holds["stale"]["reason"]
    assert worker.status()["data"]["state"] == "stale"

    deployment.add_topic("typo", 1)
    [resume] = eventually(lambda: receiver.decisions("resume"), explain=worker.log)
    assert resume["cause"] == "stale"
    assert worker.status()["experiments"]["e"]["state"] == "held"


def test_restarts_with_an_edited_plan_lost_frames_and_a_lost_redis(deployment, topics):
    deployment.environment["RAMPGUARD_CHECKPOINT_SECONDS"] = "600"
    parts = [visitors(3000, dict.fromkeys(ARMS, 0.3), seed=n, prefix=f"part{n}-") for n in range(3)]
    worker = deployment.serve(plan())
    deployment.produce(messages(parts[0], *topics))
    worker.status_after(len(parts[0]))
    assert worker.stop() == 0

    edited = plan().replace("experiments:\n", f"experiments:\n  added: {{ramp: [{EVEN}]}}\n")
    edited = edited.replace("metrics:\n", "metrics:\n  clicks: {kind: conversion, event: click}\n")
    worker = deployment.serve(edited)
    worker.status_after(len(parts[0]))
    time.sleep(2)  # past the checkpoint that follows recovery, so that the next part is in none
    deployment.produce(messages(parts[1], *topics))
    status = worker.status_after(len(parts[0] + parts[1]))
    assert_matches(status["experiments"]["e"], unit_totals(parts[0] + parts[1], "e", ARMS, METRICS))
    assert status["experiments"]["added"]["state"] == "waiting"

    worker.kill()
    deployment.delete_topic(f"{deployment.name}-frames")
    deployment.produce(messages(parts[2], *topics))
    events = [each for part in parts for each in part]
    worker = deployment.serve(edited)
    assert_matches(worker.status_after(len(events))["experiments"]["e"], unit_totals(events, "e", ARMS, METRICS))
    assert "will be read again" in worker.log()

    deployment.forget()
    assert worker.process.wait(60) == 1
    assert "Redis has lost" in worker.log()
    status = deployment.serve(edited).status_after(len(events))
    assert status["events"]["read"] == len(events)
    assert_matches(status["experiments"]["e"], unit_totals(events, "e", ARMS, METRICS))


def test_a_source_topic_made_anew_or_cut_short_is_followed(deployment):
    topic = deployment.add_topic("events", 1)
    parts = [
        visitors(count, dict.fromkeys(ARMS, 0.3), seed=count, prefix=f"{count}-") for count in (900, 300, 200, 100)
    ]
    deployment.produce(messages(parts[0], topic, topic))
    worker = deployment.serve(plan())
    worker.status_after(len(parts[0]))
    deployment.delete_topic(topic)
    deployment.add_topic("events", 1)
    deployment.produce(messages(parts[1], topic, topic))
    worker.status_after(len(parts[0] + parts[1]))
    assert worker.stop() == 0

    deployment.produce(messages(parts[2] + parts[3], topic, topic))
    cut = TopicPartition(topic, 0, len(parts[1] + parts[2]))
    next(iter(deployment.admin.delete_records([cut]).values())).result()
    kept = parts[0] + parts[1] + parts[3]
    worker = deployment.serve(plan())
    assert_matches(worker.status_after(len(kept))["experiments"]["e"], unit_totals(kept, "e", ARMS, METRICS))
    assert series(worker)["rampguard_records_lost_total",] == len(parts[2])


def test_a_shard_whose_records_are_gone_publishes_the_rest_and_pages_once(deployment, receiver):
    topic, text = deployment.add_topic("events", 1), plan() + receiver.in_plan()
    saved, gone, kept = (visitors(n, dict.fromkeys(ARMS, 0.3), seed=n, prefix=f"{n}-") for n in (500, 900, 100))
    deployment.produce(messages(saved, topic, topic))
    worker = deployment.serve(text)
    worker.status_after(len(saved))
    assert worker.stop() == 0

    # As if a worker had published more, and died before its next checkpoint.
    for shard in range(4):
        deployment.redis.hset(f"{{{deployment.name}}}:shard:{shard}", "events", len(saved + gone + kept))
    deployment.produce(messages(gone + kept, topic, topic))
    next(iter(deployment.admin.delete_records([TopicPartition(topic, 0, len(saved + gone))]).values())).result()
    worker = deployment.serve(text)
    [hold] = eventually(lambda: [each for each in receiver.decisions() if each["cause"] == "lost"], explain=worker.log)
    assert f"{len(gone):,} records" in hold["reason"]
    status = worker.status_after(len(saved + kept))
    assert_matches(status["experiments"]["e"], unit_totals(saved + kept, "e", ARMS, METRICS))

    worker.post("/api/v1/experiments/e/resume", {})
    time.sleep(1.5)
    assert actions(worker.status()["experiments"]["e"]) == [("hold", "lost"), ("resume", "lost")]


def test_stages_follow_the_stream_when_it_is_ahead_of_the_clock(deployment, topics):
    tomorrow = int(time.time()) + 86_400
    ramp = f"{EVEN}, {{split: {{control: 50, treatment: 50}}, at: {at(tomorrow + 200)}}}"
    worker = deployment.serve(plan(ramp=ramp))
    events = visitors(1000, dict.fromkeys(ARMS, 0.3), seed=1, start=time.time() - 100)
    events += [event("error", "wrong-clock", tomorrow + 1000)] * 500
    deployment.produce(messages(events, *topics))
    assert worker.status_after(len(events))["experiments"]["e"]["stage"] == 0

    later = visitors(4000, dict.fromkeys(ARMS, 0.3), seed=2, start=tomorrow, prefix="later")
    deployment.produce(messages(later, *topics))
    experiment = worker.status_after(len(events + later))["experiments"]["e"]
    assert experiment["stage"] == 1
    assert_matches(experiment, unit_totals(later, "e", ARMS, METRICS, tomorrow + 200))
