"""Faust spreads the internal topic's partitions over the workers and delivers their frames.

It is kept thin: raw bytes, no tables and no commits. It starts at a partition's end, and shards fetch what they lack.
"""

import asyncio
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import faust

from streams.connection import CLIENT_ID, security_of
from streams.installation import Installation

SESSION_TIMEOUT = 6.0  # seconds until a dead worker's shards move; the least that brokers allow by default
# A frame is under 1 MiB, which bounds the bytes. aiokafka holds up to two fetches more, of 1 MiB a partition.
BUFFERED_FRAMES = 16

OnFrame = Callable[[int, int, bytes], Awaitable[None]]  # shard, offset, value


class Member:
    """One life of a Faust app in the consumer group. `on_frame` must not raise."""

    def __init__(self, site: Installation, on_frame: OnFrame, on_assignment: Callable[[], None]) -> None:
        self._site, self._on_frame, self._on_assignment = site, on_frame, on_assignment
        self.shards: set[int] | None = None  # None until the group has assigned them, and during a rebalance
        self.confirmed_at = time.monotonic()  # when the group last knew this member
        self._is_following_heartbeats = False
        self._unused_data_folder = tempfile.TemporaryDirectory(prefix="rampguard-")
        self.app = self._make_app()
        self._starting = asyncio.create_task(self.app.start())

    @property
    def failure(self) -> str | None:
        if self._starting.done() and not self._starting.cancelled() and (error := self._starting.exception()):
            return repr(error)
        return repr(self.app.crash_reason) if self.app.crashed or self.app.should_stop else None

    def holds(self, shard: int) -> bool:
        """After a session without a heartbeat, the shard may be another worker's, whom a claim would fence."""
        return shard in (self.shards or ()) and time.monotonic() - self.confirmed_at < SESSION_TIMEOUT

    async def leave(self, seconds: float) -> bool:
        """Whether Faust stopped in that time. It swallows cancellations, so it is left behind if not."""
        self.shards = None
        stopping = asyncio.create_task(self.app.stop())
        await asyncio.wait([stopping], timeout=seconds)
        self._starting.cancel()
        self._unused_data_folder.cleanup()
        return stopping.done() and not stopping.cancelled() and not stopping.exception()

    def _make_app(self) -> Any:
        app = faust.App(
            self._site.group,
            broker=[f"kafka://{server}" for server in self._site.kafka.split(",")],
            broker_client_id=CLIENT_ID,
            broker_credentials=_credentials(self._site.kafka),
            broker_session_timeout=SESSION_TIMEOUT,
            broker_heartbeat_interval=1.0,
            consumer_auto_offset_reset="latest",
            datadir=self._unused_data_folder.name,
            stream_buffer_maxsize=BUFFERED_FRAMES,
            stream_wait_empty=False,
            table_standby_replicas=0,
            topic_allow_declare=False,
            topic_disable_leader=True,
            web_enabled=False,
        )

        async def fold_frames(stream: Any) -> None:
            async for event in stream.events():
                await self._on_frame(event.message.partition, event.message.offset, event.message.value)

        # Faust crashes when a commit fails, and its list of acknowledgements grows for ever after a dropped message.
        app.agent(app.topic(self._site.frames_topic, key_serializer="raw", value_serializer="raw", acks=False))(
            fold_frames
        )
        app.on_partitions_revoked.connect(self._on_revoked)
        app.on_partitions_assigned.connect(self._on_assigned)
        # A full buffer then blocks the fetcher. Faust would pause the partition, and sleep a second if it was the last.
        app.consumer.on_buffer_full = lambda _: None
        thread = app.consumer._thread
        thread.on_crash = lambda *_: None  # it would print past the log, which gets the crash as well
        thread.Worker = _as_daemon(thread.Worker)
        return app

    async def _on_revoked(self, *_: Any, **__: Any) -> None:
        self.shards = None

    async def _on_assigned(self, _: Any, assigned: set[Any], **__: Any) -> None:
        self.shards = {each.partition for each in assigned if each.partition < self._site.shards}
        self.confirmed_at = time.monotonic()
        self._on_assignment()
        if not self._is_following_heartbeats:
            self._is_following_heartbeats = True
            self._follow_heartbeats(self.app.consumer._thread._consumer._coordinator)

    def _follow_heartbeats(self, coordinator: Any) -> None:
        """aiokafka goes on fetching while it cannot reach the group's coordinator, and tells nobody."""
        send = coordinator._do_heartbeat

        async def send_and_note() -> bool:
            sent_at = time.monotonic()
            if is_known := bool(await send()):
                self.confirmed_at = sent_at
            return is_known

        coordinator._do_heartbeat = send_and_note


def _credentials(servers: str) -> Any:
    security = security_of(servers)
    if login := security.login:
        return faust.SASLCredentials(
            username=login.username, password=login.password, mechanism=login.mechanism, ssl_context=security.tls
        )
    return security.tls


def _as_daemon(make: Callable[[Any], threading.Thread]) -> Callable[[Any], threading.Thread]:
    """A consumer that hangs must not keep the process from ending."""

    def make_daemon(service: Any) -> threading.Thread:
        thread = make(service)
        thread.daemon, run = True, thread.run

        def run_quietly() -> None:
            with suppress(asyncio.CancelledError):  # how it ends if it is stopped while Kafka is away
                run()

        thread.run = run_quietly  # type: ignore[method-assign]
        return thread

    return make_daemon
