"""`make bench-latency`: from Kafka's acknowledgement of the deciding events to the shutdown's arrival.

Meanwhile one receiver of the aborts hangs, and another answers 429.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
import timeit
from contextlib import closing
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil
from confluent_kafka import Producer

from benchmarks.workload import Workload
from devtools.deployment import Deployment, eventually
from devtools.flag_hook import FlagHook, HookedFlag
from devtools.receiver import SECRET, Receiver
from devtools.servers import start_kafka, start_redis, temporary

UNITS_PER_TRIAL = 40


def background(kafka: str, topic: str, records: list[tuple[bytes, bytes]], rate: int, seconds: float) -> None:
    producer, stream = Producer({"bootstrap.servers": kafka, "linger.ms": 20}), cycle(records)
    start, sent = time.monotonic(), 0
    while (elapsed := time.monotonic() - start) < seconds:
        for unit, record in islice(stream, min(20_000, int(elapsed * rate) - sent)):
            producer.produce(topic, record, unit)
            sent += 1
        producer.poll(0)
        time.sleep(0.005)
    producer.flush()
    print(f"background load: {sent / seconds:,.0f} events a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load", type=int, default=100_000, help="reference events a second in the background")
    parser.add_argument("--trials", type=int, default=200)
    options = parser.parse_args()
    workload, rng = Workload(), random.Random(1)
    body = "{flag: {}, guardrails: {errors: {}}, ramp: [{split: {control: 50, treatment: 50}}]}"
    plan = workload.plan() + "".join(f"  trial-{trial}: {body}\n" for trial in range(options.trials))
    seconds = 0.35 * options.trials
    records = list(islice(workload.records(), int(options.load * seconds)))

    with (
        tempfile.TemporaryDirectory() as folder,
        temporary(start_kafka) as kafka,
        temporary(start_redis) as redis,
        closing(FlagHook()) as flags,
        closing(Receiver()) as hanging,
        closing(Receiver()) as limited,
        closing(Deployment(kafka.address, redis.address, Path(folder))) as deployment,
    ):
        topic, deployment.environment = deployment.add_topic("events", 6), {"HOOK_SECRET": SECRET}
        hanging.answering.clear()
        limited.answer = lambda *_: (429, {"retry-after": "30"})
        flags.flags.default_factory = lambda: HookedFlag(True, {"control": 50, "treatment": 50})
        plan += f"flag_services: {{main: {flags.in_plan()}}}\nreceivers:\n"
        for name, each in (("hanging", hanging), ("limited", limited)):
            plan += f"  {name}: {{kind: webhook, url: '{each.url}', secret_env: HOOK_SECRET, actions: [abort]}}\n"
        worker = deployment.serve(plan)
        worker.status_after(0)
        load = multiprocessing.Process(target=background, args=(kafka.address, topic, records, options.load, seconds))
        load.start()
        process, producer, acknowledged = psutil.Process(worker.process.pid), deployment.producer(), {}
        process.cpu_percent()
        for trial in range(options.trials):
            time.sleep(rng.uniform(0.25, 0.4))
            # Every treated unit fails and no other does: enough to abort, in one batch.
            for unit in range(UNITS_PER_TRIAL):
                shared = {"unit": f"{trial}-{unit}", "ts": time.time(), "experiment": f"trial-{trial}"}
                names = ["exposure", "error"] if unit % 2 else ["exposure"]
                for name in names:
                    event = shared | {"event": name, "variant": "treatment" if unit % 2 else "control"}
                    producer.produce(topic, json.dumps(event), partition=trial % 6)
            producer.flush()
            acknowledged[f"trial-{trial}"] = time.time()
        print(f"worker: {process.cpu_percent():.0f}% of a core")
        load.join()

        def arrivals() -> dict[str, float]:
            messages = [(json.loads(body), at) for at, _, body in reversed(flags.requests)]
            return {each["data"]["experiment"]: at for each, at in messages if each["type"] == "flag.switch_off"}

        eventually(lambda: acknowledged.keys() <= arrivals().keys(), explain=worker.log)
        arrived = arrivals()
        delays = 1000 * np.array([arrived[name] - sent for name, sent in acknowledged.items()])
        median, p99, worst = np.percentile(delays, [50, 99, 100])
        print(f"{len(delays)} aborts: median {median:.0f} ms, p99 {p99:.0f} ms, worst {worst:.0f} ms")
        for path in ("/api/v1/status", "/metrics", "/api/v1/experiments/trial-0"):
            seconds = min(timeit.repeat(partial(worker.get, path), number=1, repeat=3))
            print(f"GET {path}: {1000 * seconds:.0f} ms")


if __name__ == "__main__":
    main()
