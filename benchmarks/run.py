"""`make bench`: replay and serve beside their peers, on the reference workload, checked against a recount."""

import argparse
import compileall
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

import alerts
import monitor
import rampguard
import streams
from benchmarks.backlog import PARTITIONS
from benchmarks.cold import plain_loop, replay, serve
from benchmarks.contenders import Peer, Serve
from benchmarks.peers.environments import kafka_streams, python_peer
from benchmarks.totals import Totals, check
from benchmarks.warm import WarmTrial
from benchmarks.workload import Workload
from devtools.deployment import Deployment
from devtools.servers import start_kafka, start_redis, temporary

Contender = Callable[[], tuple[float, Totals]]


@dataclass(frozen=True)
class Engine:
    command: Callable[[], list[str]]
    options: tuple[str, ...] = ()
    is_slow: bool = True
    uses_redis: bool = False


KAFKA_STREAMS = {
    "kafka-streams-memory": Engine(kafka_streams, ("memory",), is_slow=False),
    "kafka-streams-rocksdb": Engine(kafka_streams, ("rocksdb",), is_slow=False),
}
PYTHON_ENGINES = {
    "pathway": Engine(partial(python_peer, "pathway_tables"), ("default",)),
    "pathway-long-batches": Engine(partial(python_peer, "pathway_tables"), ("long",)),
    "quix": Engine(partial(python_peer, "quix_streams")),
    "lua": Engine(partial(python_peer, "redis_lua"), uses_redis=True),
    "faust": Engine(partial(python_peer, "faust_tables")),
}
ENGINES = KAFKA_STREAMS | PYTHON_ENGINES
# Ours, and how many times as fast it must be as the fastest of these peers.
TARGETS = [
    ("rampguard replay", 5.0, ["plain loop"]),
    ("rampguard serve", 2.5, ["aiokafka and plain loop"]),
    ("rampguard serve, warm", 2.0, list(KAFKA_STREAMS)),
    ("rampguard serve, warm", 5.0, list(PYTHON_ENGINES)),
]


def take_turns(contenders: dict[str, tuple[Contender, int]], expected: Totals, events: int) -> dict[str, float]:
    """Each one's median events per CPU second over its rounds, in turns so that a noisy machine is unfair to none."""
    seconds = {name: [] for name in contenders}
    for turn in range(max(rounds for _, rounds in contenders.values())):
        for name, (contender, rounds) in contenders.items():
            if turn < rounds:
                started = time.monotonic()
                used, totals = contender()
                check(totals, expected)
                seconds[name].append(used)
                clock = f"{time.monotonic() - started:.1f} s on the clock"
                print(f"  {name}: {used:.1f} CPU s, {events / used:,.0f} events per CPU second, {clock}", flush=True)
    return {name: events / statistics.median(each) for name, each in seconds.items()}


def compare_replay(workload: Workload, rounds: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        plan, events = Path(folder, "reference.yaml"), Path(folder, "events.jsonl")
        plan.write_text(workload.plan())
        with events.open("wb") as file:
            file.writelines(record + b"\n" for _, record in workload.records())
        pair = {
            "rampguard replay": (partial(replay, plan, events), rounds),
            "plain loop": (partial(plain_loop, events), rounds),
        }
        return take_turns(pair, workload.recount(), workload.events)


def compare_serve(kafka: str, redis: str, workload: Workload, rounds: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, closing(Deployment(kafka, redis, Path(folder))) as deployment:
        # One topic keyed by unit, since the plain loop cannot handle disorder.
        topic = deployment.add_topic("events", PARTITIONS)
        deployment.produce((topic, unit, record) for unit, record in workload.records())
        pair = {
            "rampguard serve": (partial(serve, deployment, workload), rounds),
            "aiokafka and plain loop": (partial(plain_loop, kafka, topic, workload.events), rounds),
        }
        return take_turns(pair, workload.recount(), workload.events)


def compare_engines(kafka: str, redis: str, workload: Workload, options: argparse.Namespace) -> dict[str, float]:
    trial = WarmTrial(kafka, redis, workload, options.warm_up, options.checkpoint_seconds)
    ours = partial(trial.run, partial(Serve, workload.plan()), uses_redis=True)
    contenders = {"rampguard serve, warm": (ours, options.rounds)}
    for name, engine in ENGINES.items():
        if name in options.only:
            run = partial(trial.run, partial(Peer, engine.command(), list(engine.options)), engine.uses_redis)
            contenders[name] = (run, options.slow_rounds if engine.is_slow else options.rounds)
    return take_turns(contenders, trial.expected, workload.events)


def summarise(rates: dict[str, float]) -> bool:
    """Whether every target whose contenders ran was met."""
    print(f"\n{'':<26}{'events per CPU second':>21}")
    for name, rate in rates.items():
        print(f"{name:<26}{rate:>21,.0f}")
    print()
    met = []
    for ours, target, peers in TARGETS:
        if fastest := max(rates.keys() & peers, key=rates.__getitem__, default=None):
            ratio = rates[ours] / rates[fastest]
            met.append(ratio >= target)
            print(f"{f'{ours} / {fastest}':<48}{ratio:>6.2f} (target {target}{'' if met[-1] else ', missed'})")
    return all(met)


def compile_product() -> None:
    """Bytecode and kernels, as an installation and its first run do."""
    for package in (alerts, monitor, rampguard, streams):
        compileall.compile_dir(package.__path__[0], quiet=1)
    subprocess.run([sys.executable, "-c", "from rampguard.warm_up import warm_up; warm_up()"], check=True)
    subprocess.run([sys.executable, "-m", "rampguard", "demo"], check=True, stdout=subprocess.DEVNULL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes, names = ("events", "units", "experiments", "experiments_per_unit"), ["replay", "serve", "warm", *ENGINES]
    for size in sizes:
        parser.add_argument(f"--{size.replace('_', '-')}", type=int, default=getattr(Workload, size))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--slow-rounds", type=int, default=1, help="for the Python engines")
    parser.add_argument("--warm-up", type=int, default=600_000, help="events that an engine reads before it is timed")
    parser.add_argument("--checkpoint-seconds", type=int, default=30, help="how often an engine stores its state")
    which = "replay or serve beside the plain loop; warm, for serve after a warm-up; or beside that: "
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, metavar="NAME", help=which + ", ".join(ENGINES)
    )
    options = parser.parse_args()
    if min(options.rounds, options.slow_rounds) < 1:
        parser.error("there must be at least one round")
    workload, chosen, rates = Workload(**{size: getattr(options, size) for size in sizes}), set(options.only), {}
    print(f"{workload} on {psutil.cpu_count()} cores\n", flush=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that servers and peers are stopped then too
    compile_product()
    if "replay" in chosen:
        rates |= compare_replay(workload, options.rounds)
    if chosen - {"replay"}:
        with temporary(start_kafka) as kafka, temporary(start_redis) as redis:
            if "serve" in chosen:
                rates |= compare_serve(kafka.address, redis.address, workload, options.rounds)
            if chosen - {"replay", "serve"}:
                rates |= compare_engines(kafka.address, redis.address, workload, options)
    return 0 if summarise(rates) else 1


if __name__ == "__main__":
    sys.exit(main())
