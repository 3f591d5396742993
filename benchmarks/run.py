"""`make bench`: replay and serve beside the plain loop, on the reference workload, checked against a recount."""

import argparse
import compileall
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import alerts
import monitor
import rampguard
import streams
from benchmarks.workload import METRICS, Workload
from devtools.deployment import Deployment, eventually
from devtools.servers import start_kafka, start_redis, temporary

Totals = dict[tuple[str, str], list[float]]
Contender = Callable[[], tuple[float, Totals]]
REPLAY_TARGET, SERVE_TARGET = 5.0, 2.5


def totals_in(status: Any) -> Totals:
    return {
        (name, arm): [units, *(experiment["metrics"][metric][arm]["mean"] for metric in METRICS)]
        for name, experiment in status["experiments"].items()
        for arm, units in experiment["units"].items()
    }


def run_module(*arguments: object) -> tuple[float, Any]:
    """The process's CPU seconds, all threads and start-up included, and its JSON."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, json.loads(output)


def plain_loop(*source: object) -> tuple[float, Totals]:
    _, result = run_module("benchmarks.plain_loop", *source)
    return result["seconds"], {(name, arm): values for name, arm, *values in result["arms"]}


def replay(plan: Path, events: Path) -> tuple[float, Totals]:
    seconds, status = run_module("rampguard", "replay", plan, events, "--json")
    return seconds, totals_in(status)


def serve(deployment: Deployment, workload: Workload) -> tuple[float, Totals]:
    """From process start to exit: start-up, judging, publishing and the final checkpoint all count."""

    def redis_seconds() -> float:
        return sum(value for name, value in deployment.redis.info("cpu").items() if "main_thread" not in name)

    def is_done() -> bool:
        shards = deployment.redis.keys(f"{{{deployment.name}}}:shard:?")
        return bool(shards) and all(int(deployment.redis.hget(key, "events") or 0) == workload.events for key in shards)

    deployment.forget()
    deployment.name += "-again"  # or it would find the decisions of the round before in Kafka
    eventually(lambda: not deployment.redis.info("persistence")["aof_rewrite_in_progress"])
    before = redis_seconds()
    worker = deployment.serve(workload.plan())
    eventually(is_done, timeout=1200, explain=worker.log)
    status = worker.status_after(workload.events)
    worker.process.terminate()
    _, code, usage = os.wait4(worker.process.pid, 0)
    if code:
        raise RuntimeError(worker.log())
    eventually(lambda: not deployment.redis.info("persistence")["aof_rewrite_in_progress"])
    in_redis = redis_seconds() - before
    print(f"    worker {usage.ru_utime + usage.ru_stime:.1f} s, Redis {in_redis:.1f} s")
    return usage.ru_utime + usage.ru_stime + in_redis, totals_in(status)


def compare(contenders: dict[str, Contender], target: float, workload: Workload, rounds: int) -> bool:
    """Ours, then the peer, in turns so that a noisy machine is unfair to neither."""
    expected, seconds = workload.recount(), {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            started = time.monotonic()
            used, totals = contender()
            np.testing.assert_allclose([totals[key] for key in expected], list(expected.values()), rtol=1e-8)
            seconds[name].append(used)
            print(f"  {name}: {used:.1f} CPU s, {time.monotonic() - started:.1f} s on the clock", flush=True)
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    ours, peer = medians.values()
    for name, median in medians.items():
        print(f"{name:<24}{workload.events / median:>12,.0f} events per CPU second")
    print(f"{'ratio':<24}{peer / ours:>12.1f} (target {target})\n", flush=True)
    return peer / ours >= target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("events", "units", "experiments", "experiments_per_unit"):
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=getattr(Workload, name))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["replay", "serve"])
    options = vars(parser.parse_args())
    rounds, only = options.pop("rounds"), options.pop("only")
    workload, met = Workload(**options), []
    print(f"{workload} on {psutil.cpu_count()} cores\n", flush=True)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        plan, events = folder / "reference.yaml", folder / "events.jsonl"
        plan.write_text(workload.plan())
        with events.open("wb") as file:
            file.writelines(record + b"\n" for _, record in workload.records())
        # Bytecode and kernels are compiled first, as they are by an installation and its first run.
        for package in (alerts, monitor, rampguard, streams):
            compileall.compile_dir(package.__path__[0], quiet=1)
        compile_once = "from rampguard.warm_up import warm_up; warm_up()"
        subprocess.run([sys.executable, "-c", compile_once], check=True)
        subprocess.run([sys.executable, "-m", "rampguard", "demo"], check=True, stdout=subprocess.DEVNULL)

        if only != "serve":
            pair = {"rampguard replay": lambda: replay(plan, events), "plain loop": lambda: plain_loop(events)}
            met.append(compare(pair, REPLAY_TARGET, workload, rounds))
        if only != "replay":
            with (
                temporary(start_kafka) as kafka,
                temporary(start_redis) as redis,
                closing(Deployment(kafka.address, redis.address, folder)) as deployment,
            ):
                # One topic keyed by unit, since the plain loop cannot handle disorder.
                topic = deployment.add_topic("events", 6)
                deployment.produce((topic, unit, record) for unit, record in workload.records())
                pair = {
                    "rampguard serve": lambda: serve(deployment, workload),
                    "aiokafka and plain loop": lambda: plain_loop(kafka.address, topic, workload.events),
                }
                met.append(compare(pair, SERVE_TARGET, workload, rounds))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
