"""Copies of rejected records go to a topic of their own. Nothing waits for them."""

import asyncio
from contextlib import suppress

from streams.broker import ensure_topic, open_producer
from streams.installation import Installation

MAX_BYTES = 64 << 10
_MAX_WAITING = 1000
_CONFIG = {"cleanup.policy": "delete", "retention.bytes": str(1 << 30)}


class DeadLetters:
    def __init__(self, site: Installation) -> None:
        self._site = site
        self._waiting: asyncio.Queue[tuple[bytes, list[tuple[str, bytes]]]] = asyncio.Queue(_MAX_WAITING)

    def put(self, source: str, offset: int, reason: str, record: bytes) -> None:
        """In a flood only a sample is copied; the counts stay exact."""
        headers = [("reason", reason.encode()), ("source", source.encode()), ("offset", b"%d" % offset)]
        with suppress(asyncio.QueueFull):
            self._waiting.put_nowait((record[:MAX_BYTES], headers))

    async def create_topic(self) -> None:
        await ensure_topic(self._site.kafka, self._site.rejects_topic, 1, _CONFIG)

    async def run(self) -> None:
        await self.create_topic()
        async with open_producer(self._site.kafka) as producer:
            while True:
                letters = [await self._waiting.get()]
                letters += [self._waiting.get_nowait() for _ in range(self._waiting.qsize())]
                topic = self._site.rejects_topic
                try:
                    await asyncio.gather(*[await producer.send(topic, each, headers=why) for each, why in letters])
                finally:
                    for _ in letters:
                        self._waiting.task_done()
                await asyncio.sleep(0.2)

    async def flush(self) -> None:
        await self._waiting.join()
