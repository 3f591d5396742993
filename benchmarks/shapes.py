"""`make bench-shapes`: every interface on inputs unlike the reference workload, checked against a recount."""

import argparse
import json
import tempfile
import time
import timeit
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.backlog import Backlog
from benchmarks.cold import replay
from benchmarks.run import compile_product
from benchmarks.totals import check
from benchmarks.workload import Workload
from devtools.deployment import Deployment
from devtools.servers import start_kafka, start_redis, temporary

_HALF = {"events": 2_000_000, "units": 50_000}
SHAPES = {
    "reference": _HALF,
    "one-experiment": _HALF | {"units": 500_000, "experiments": 1, "experiments_per_unit": 1},
    "3000-experiments": _HALF | {"experiments": 3000},
    "nested-2kb": {"events": 400_000, "units": 10_000, "nested_bytes": 2000},
    "ids": _HALF | {"has_ids": True},
    "hot-unit": _HALF | {"hot_share": 0.5},
}
TRICKLE, TRICKLE_SECONDS = 10, 30  # events a second, for as long as from one checkpoint to the next


@dataclass(frozen=True)
class Costs:
    start_up: float
    rate: float
    status: float
    scrape: float
    idle_share: float


def time_replay(workload: Workload, folder: Path) -> tuple[float, float]:
    """The CPU seconds for a file of one event, and the events for each CPU second beyond that."""
    plan, one, events = folder / "plan.yaml", folder / "one.jsonl", folder / "events.jsonl"
    plan.write_text(workload.plan())
    one.write_bytes(next(workload.records())[1])
    with events.open("wb") as file:
        file.writelines(record + b"\n" for _, record in workload.records())
    (start_up, _), (seconds, totals) = replay(plan, one), replay(plan, events)
    check(totals, workload.recount())
    return start_up, workload.events / (seconds - start_up)


def time_serve(workload: Workload, deployment: Deployment) -> Costs:
    backlog = Backlog(deployment, workload, workload.plan())
    status, scrape = (
        min(timeit.repeat(partial(backlog.worker.get, path), number=1, repeat=3))
        for path in ("/api/v1/status", "/metrics")
    )
    backlog.wait_for_checkpoints()
    producer, before, started = deployment.producer(), backlog.cpu_seconds(), time.monotonic()
    for unit, record in islice(workload.records(), TRICKLE * TRICKLE_SECONDS):
        producer.produce(backlog.topic, json.dumps(json.loads(record) | {"ts": time.time(), "id": None}), unit)
        time.sleep(1 / TRICKLE)
    idle_share = (backlog.cpu_seconds() - before) / (time.monotonic() - started)
    return Costs(backlog.start_up, backlog.per_cpu_second, status, scrape, idle_share)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    shapes = {name: SHAPES[name] for name in parser.parse_args().shapes} or SHAPES
    compile_product()
    print("shape             replay: start   events/s | serve: start   events/s   status  /metrics  idle CPU")
    with temporary(start_kafka) as kafka, temporary(start_redis) as redis:
        for name, sizes in shapes.items():
            workload = Workload(**sizes)
            with (
                tempfile.TemporaryDirectory() as folder,
                closing(Deployment(kafka.address, redis.address, Path(folder))) as deployment,
            ):
                (start_up, rate), live = time_replay(workload, Path(folder)), time_serve(workload, deployment)
            print(
                f"{name:<24}{start_up:5.1f} s {rate:10,.0f} | {live.start_up:10.1f} s {live.rate:10,.0f}"
                f" {1000 * live.status:5.0f} ms {1000 * live.scrape:6.0f} ms {live.idle_share:9.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
