"""Faust spreads the internal topic's partitions over the workers and delivers their frames.

It is kept thin: raw bytes, no tables, and no reliance on its offsets, which can run ahead or behind.
"""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from typing import Any

import faust

from streams.installation import Installation
from streams.runtime import ServiceError

SESSION_TIMEOUT = 8.0  # seconds until a dead worker's shards move


async def consume_frames(
    site: Installation, owned: set[int], on_frame: Callable[[int, int, bytes], Awaitable[None]]
) -> None:
    """Run until cancelled or something fails, keeping `owned` equal to this worker's shards."""
    failed: asyncio.Future[None] = asyncio.Future()
    with tempfile.TemporaryDirectory(prefix="rampguard-") as unused_data_folder:
        app = faust.App(
            site.group,
            broker=[f"kafka://{server}" for server in site.kafka.split(",")],
            broker_client_id="rampguard",
            broker_session_timeout=SESSION_TIMEOUT,
            broker_heartbeat_interval=1.0,
            consumer_auto_offset_reset="latest",
            datadir=unused_data_folder,
            stream_buffer_maxsize=256,
            stream_wait_empty=False,
            table_standby_replicas=0,
            topic_allow_declare=False,
            topic_disable_leader=True,
            web_enabled=False,
        )

        async def fold_frames(stream: Any) -> None:
            async for event in stream.events():
                try:
                    await on_frame(event.message.partition, event.message.offset, event.message.value)
                except Exception as error:
                    # Faust would restart the agent and go on with a half-folded frame.
                    owned.clear()
                    failed.set_exception(error)

        async def take_ownership(_: Any, assigned: set[Any], **__: Any) -> None:
            owned.clear()
            owned.update(each.partition for each in assigned if each.partition < site.shards)

        app.agent(app.topic(site.frames_topic, key_serializer="raw", value_serializer="raw"))(fold_frames)
        app.on_partitions_assigned.connect(take_ownership)
        try:
            await app.start()
            while not (app.crashed or app.should_stop or failed.done()):
                await asyncio.wait([failed], timeout=1)
            raise (failed.done() and failed.exception()) or ServiceError(f"Faust stopped: {app.crash_reason!r}")
        finally:
            await app.stop()
