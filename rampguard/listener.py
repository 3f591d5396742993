"""The worker's port, which opens first and stays open while what answers on it is replaced."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web

from streams.runtime import ServiceError


@asynccontextmanager
async def listen(
    host: str, port: int, first: web.Application
) -> AsyncIterator[Callable[[web.Application], Awaitable[None]]]:
    """Gives a function that puts another application in the place of the present one."""
    runner = await _runner(first)

    async def replace(application: web.Application) -> None:
        nonlocal runner
        old, runner = runner, await _runner(application)
        await old.cleanup()

    def new_connection() -> asyncio.Protocol:
        assert runner.server
        return runner.server()

    async with AsyncExitStack() as stack:
        stack.push_async_callback(lambda: runner.cleanup())
        try:
            server = await asyncio.get_running_loop().create_server(new_connection, host, port, backlog=128)
        except OSError as error:
            raise ServiceError(f"Cannot listen on {host}:{port} (RAMPGUARD_LISTEN): {error.strerror}") from None
        stack.callback(server.close)
        yield replace


async def _runner(application: web.Application) -> web.AppRunner:
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    return runner
