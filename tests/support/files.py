"""A web server on loopback for the tests of media URLs."""

import asyncio
import contextlib
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class FileServer:
    port: int = 0
    # The Host header and the path of each request.
    asked: list = field(default_factory=list)


@contextlib.asynccontextmanager
async def file_server(content, tls=None):
    """/file is the content. /to?url= redirects. The other paths misbehave as they are named."""
    server = FileServer()

    async def answer(request):
        server.asked.append((request.host, request.path))
        match request.path:
            case "/file":
                return web.Response(body=content)
            case "/to":
                return web.Response(status=302, headers={"location": request.query["url"]})
            case "/loop":
                return web.Response(status=307, headers={"location": "/loop"})
            case "/compressed":
                return web.Response(body=content, headers={"content-encoding": "gzip"})
            case "/endless" | "/drip":
                response = web.StreamResponse()
                await response.prepare(request)
                while True:
                    await response.write(b"x" * (1 if request.path == "/drip" else 4096))
                    await asyncio.sleep(0.01)
        return web.Response(status=404)

    runner = web.ServerRunner(web.Server(answer, handler_cancellation=True))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        server.port = runner.addresses[0][1]
        yield server
    finally:
        await runner.cleanup()
