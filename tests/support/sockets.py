"""Clients that send or read only as much as a test tells them to."""

import asyncio
import contextlib
import socket
import time


async def until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.01)


def narrow_socket(http):
    """Connected, with so small a buffer that the kernel takes little of a reply."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", http.base_url.port))
    client.setblocking(False)
    return client


@contextlib.asynccontextmanager
async def sent(http, data=b""):
    with narrow_socket(http) as client:
        await asyncio.get_running_loop().sock_sendall(client, data)
        yield client


async def rest_of(client):
    """All that comes until the server closes the connection."""
    received = bytearray()
    with contextlib.suppress(ConnectionResetError):
        async with asyncio.timeout(30):
            while data := await asyncio.get_running_loop().sock_recv(client, 1 << 20):
                received += data
    return bytes(received)


def post(path, body, kind="application/x-www-form-urlencoded", length=None):
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: {kind}\r\n"
    return f"{head}content-length: {length or len(body)}\r\n\r\n".encode() + body
