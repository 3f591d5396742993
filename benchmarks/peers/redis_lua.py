"""aiokafka and a pipelined call of fold.lua for each event. All state is in Redis."""

import asyncio
import gc
import signal
import struct
import sys
import time
from pathlib import Path

import orjson
import uvloop
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from redis.asyncio import Redis

SUMS = {"purchase": 7, "error": 3, "click": 3}


async def arms_in(redis: Redis, prefix: str) -> list:
    arms = {arm: [int(units)] for arm, units in (await redis.hgetall(f"{prefix}exposure")).items()}
    for name, count in SUMS.items():
        stored = await redis.hgetall(prefix + name)
        for arm, sums in arms.items():
            sums += struct.unpack(f"<{count}d", stored.get(arm, bytes(8 * count)))
    return [[*arm.decode().split("/"), sums] for arm, sums in arms.items()]


async def main(kafka: str, url: str, name: str) -> None:
    stopping, prefix = asyncio.Event(), f"{{{name}}}:"
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    consumer = AIOKafkaConsumer(
        f"{name}-events",
        bootstrap_servers=kafka,
        group_id=name,
        auto_offset_reset="earliest",
        enable_auto_commit=False,
        isolation_level="read_committed",
    )
    async with consumer, AIOKafkaProducer(bootstrap_servers=kafka) as producer, Redis.from_url(url) as redis:
        script = await redis.script_load(Path(__file__).with_name("fold.lua").read_text())
        events, reported, reported_at = 0, 0, 0.0
        while not stopping.is_set():
            for records in (await consumer.getmany(timeout_ms=200, max_records=2000)).values():
                pipeline = redis.pipeline(transaction=False)
                for record in records:
                    event = orjson.loads(record.value)
                    kind = event["event"]
                    own = (event["experiment"], event["variant"]) if kind == "exposure" else (event["value"],)
                    pipeline.evalsha(script, 2, f"{prefix}unit:{event['unit']}", prefix + kind, kind, *own)
                await pipeline.execute()
                events += len(records)
            if events > reported and time.monotonic() > reported_at + 1:
                await consumer.commit()
                report = {"part": "all", "events": events, "arms": await arms_in(redis, prefix)}
                await producer.send(f"{name}-sums", orjson.dumps(report))
                reported, reported_at = events, time.monotonic()


if __name__ == "__main__":
    gc.freeze()
    gc.set_threshold(100_000)
    uvloop.run(main(*sys.argv[1:4]))
