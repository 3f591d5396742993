"""The peer: orjson and dicts keeping the same per-unit totals and their first three power sums.

It has every advantage a plain loop can: the five metrics are written out by hand, the garbage collector is
off, and it reads no timestamps, trusts the order, keeps no histograms, tests nothing and stores nothing.

    python -m benchmarks.plain_loop FILE
    python -m benchmarks.plain_loop SERVERS TOPIC EVENTS
"""

import asyncio
import gc
import sys
import time
from collections.abc import Iterable

import orjson

units: dict[str, dict[str, list]] = {}  # unit -> experiment -> [its arm's sums, orders, revenue, errors, clicks]
arms: dict[tuple[str, str], list[float]] = {}  # units, converted, then three sums for each other metric
COLUMNS = {"error": (3, 8), "click": (4, 11)}


def fold(records: Iterable[bytes]) -> None:
    for event in map(orjson.loads, records):
        name, enrolments = event["event"], units.get(event["unit"])
        if name == "exposure":
            if enrolments is None:
                enrolments = units[event["unit"]] = {}
            experiment = sys.intern(event["experiment"])
            if experiment not in enrolments:
                sums = arms.get(key := (experiment, event["variant"])) or arms.setdefault(key, [0] * 14)
                sums[0] += 1
                enrolments[experiment] = [sums, 0, 0.0, 0, 0]
        elif enrolments is None:
            continue
        elif name == "purchase":
            value = event["value"]
            for totals in enrolments.values():
                sums, count, old = totals[0], totals[1], totals[2]
                totals[1] = count + 1
                totals[2] = new = old + value
                if not count:
                    sums[1] += 1
                sums[2] += 1
                sums[3] += 2 * count + 1
                sums[4] += 3 * count * (count + 1) + 1
                sums[5] += value
                sums[6] += new * new - old * old
                sums[7] += new * new * new - old * old * old
        else:
            column, first = COLUMNS[name]
            second, third = first + 1, first + 2
            for totals in enrolments.values():
                sums, count = totals[0], totals[column]
                totals[column] = count + 1
                sums[first] += 1
                sums[second] += 2 * count + 1
                sums[third] += 3 * count * (count + 1) + 1


async def consume(servers: str, topic: str, events: int) -> float:
    """Returns the CPU seconds that start-up took."""
    from aiokafka import AIOKafkaConsumer

    consumer = AIOKafkaConsumer(topic, bootstrap_servers=servers, auto_offset_reset="earliest")
    async with consumer:
        start_up = time.process_time()
        while events:
            for records in (await consumer.getmany(timeout_ms=1000)).values():
                fold([record.value for record in records])
                events -= len(records)
    return start_up


if __name__ == "__main__":
    gc.disable()
    if len(sys.argv) == 2:
        start_up = 0.0
        with open(sys.argv[1], "rb") as file:
            fold(file)
    else:
        start_up = asyncio.run(consume(sys.argv[1], sys.argv[2], int(sys.argv[3])))
    seconds = time.process_time() - start_up
    rows = [[*key, sums[0], *(sums[index] / sums[0] for index in (1, 2, 5, 8, 11))] for key, sums in arms.items()]
    print(orjson.dumps({"seconds": seconds, "arms": rows}).decode())
