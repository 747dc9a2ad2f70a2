"""The standalone server inside the test's own loop, so that its engine can be inspected."""

import asyncio
import contextlib

import httpx

from mstar.launch import bind
from mstar.server.run import Server


@contextlib.asynccontextmanager
async def client_of(engine, name="test", **options):
    server = Server(engine, name, **options)
    with bind("127.0.0.1", 0) as listener:
        listener.listen()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        try:
            async with httpx.AsyncClient(base_url=url, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            await serving
