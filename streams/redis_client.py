"""The Redis client: one server, or the master that Sentinel names."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.exceptions import ReadOnlyError, ResponseError

# Every shard may publish at once, which the default of 100 connections would refuse.
_LIMITS: dict[str, Any] = {"socket_timeout": 10, "socket_connect_timeout": 3, "max_connections": 1024}
_SENTINEL_LIMITS = {"socket_timeout": 1, "socket_connect_timeout": 1, "max_connections": 1024}


@dataclass(frozen=True)
class RedisAddress:
    options: dict[str, Any] = field(repr=False)  # for redis-py's connections, like the next
    sentinel_options: dict[str, Any] = field(default_factory=dict, repr=False)
    sentinels: list[tuple[str, int]] = field(default_factory=list)
    master: str = ""


class Client(Redis):
    """Never repeats a command, since it may have been carried out."""

    async def execute_command(self, *args: Any, **options: Any) -> Any:
        try:
            return await super().execute_command(*args, **options)  # type: ignore[no-untyped-call]
        except ResponseError as error:
            # Before Redis 7, a script wraps the error in its own.
            if isinstance(error, ReadOnlyError) or "-READONLY" in str(error):
                await self.reconnect()
            raise

    async def reconnect(self) -> None:
        """A demoted master may keep its connections, while its name leads to the new one."""
        await self.connection_pool.update_active_connections_for_reconnect()  # type: ignore[no-untyped-call]
        await self.connection_pool.disconnect(inuse_connections=False)

    async def follow_sentinel(self) -> None:
        """A replaced master takes writes, which will be lost, until it hears of it. The pool leaves it on this."""
        if isinstance(pool := self.connection_pool, SentinelConnectionPool):
            await pool.get_master_address()  # type: ignore[no-untyped-call]


@asynccontextmanager
async def open_redis(address: RedisAddress) -> AsyncIterator[Client]:
    async with AsyncExitStack() as stack:
        pool: ConnectionPool
        if address.sentinels:
            sentinel = Sentinel(address.sentinels, sentinel_kwargs=_SENTINEL_LIMITS | address.sentinel_options)
            await stack.enter_async_context(sentinel)
            options = _LIMITS | address.options
            pool = SentinelConnectionPool(address.master, sentinel, **options)  # type: ignore[no-untyped-call]
        else:
            pool = ConnectionPool(**_LIMITS | address.options)
        stack.push_async_callback(pool.aclose)
        yield Client(connection_pool=pool)
