"""`replay` and `serve` with their start-up, and the plain loop. Each gives its CPU seconds and its totals."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.totals import Totals, totals_in
from benchmarks.workload import Workload
from devtools.deployment import Deployment, eventually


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


def redis_seconds(deployment: Deployment) -> float:
    """Waits for a rewrite of the append-only file, whose time Redis adds only when it ends."""
    eventually(lambda: not deployment.redis.info("persistence")["aof_rewrite_in_progress"])
    return sum(value for name, value in deployment.redis.info("cpu").items() if "main_thread" not in name)


def has_published(deployment: Deployment, events: int) -> bool:
    shards = deployment.redis.keys(f"{{{deployment.name}}}:shard:?")
    return bool(shards) and all(int(deployment.redis.hget(key, "events") or 0) == events for key in shards)


def serve(deployment: Deployment, workload: Workload) -> tuple[float, Totals]:
    """From process start to exit: start-up, judging, publishing and the final checkpoint all count."""
    deployment.forget()
    deployment.name += "-again"  # or it would find the decisions of the round before in Kafka
    before = redis_seconds(deployment)
    worker = deployment.serve(workload.plan())
    eventually(lambda: has_published(deployment, workload.events), timeout=1200, explain=worker.log)
    status = worker.status_after(workload.events)
    worker.process.terminate()
    _, code, usage = os.wait4(worker.process.pid, 0)
    if code:
        raise RuntimeError(worker.log())
    in_redis = redis_seconds(deployment) - before
    print(f"    worker {usage.ru_utime + usage.ru_stime:.1f} s, Redis {in_redis:.1f} s")
    return usage.ru_utime + usage.ru_stime + in_redis, totals_in(status)
