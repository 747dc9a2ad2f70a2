"""Downloads the files that a request names by URL, without letting clients reach private hosts."""

import asyncio
import contextlib
import functools
import io
import socket
import ssl
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx

from mstar.errors import BadRequest, RequestError
from mstar.protocol import Media

# For all the URLs of a request together.
MAX_BYTES, MAX_SECONDS = 128 * 2**20, 30.0
MAX_REDIRECTS = 5
_CONNECT_SECONDS = 5.0
_PORTS = {"http": 80, "https": 443}

_GLOBAL_UNICAST, _NAT64 = ip_network("2000::/3"), ip_network("64:ff9b::/96")
# Azure's host agent answers here, in what is otherwise public space.
_AZURE_HOST = ip_address("168.63.129.16")

_tls_context = functools.cache(httpx.create_ssl_context)


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast and address != _AZURE_HOST
    if address.ipv4_mapped or address in _NAT64:
        return is_public(IPv4Address(address.packed[-4:]))
    # The two tunnels could end at any IPv4 address.
    tunnelled = address.sixtofour or address.teredo
    return address in _GLOBAL_UNICAST and address.is_global and not tunnelled


async def _ask_system(host: str, port: int) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


async def checked_addresses(url: httpx.URL, private_hosts: Collection[str]) -> list[str]:
    """Where the URL may be fetched from. `private_hosts` has entries "host" and "host:port"."""
    if url.scheme not in _PORTS or not url.host:
        raise BadRequest("only http and https URLs are fetched")
    if url.userinfo:
        raise BadRequest("a URL may not hold a user name or password")
    host, port = url.raw_host.decode("ascii"), _PORTS[url.scheme] if url.port is None else url.port
    if not 0 < port < 2**16:
        raise BadRequest(f"{port} is not a port")
    name = f"[{host}]" if ":" in host else host
    allowed = any(entry.lower() in (name, f"{name}:{port}") for entry in private_hosts)
    try:
        addresses = await _ask_system(host, port)
    except (OSError, UnicodeError):
        addresses = []
    if addresses and (allowed or all(is_public(ip_address(address)) for address in addresses)):
        return addresses
    # One answer for both, so that a client cannot learn which private names exist.
    raise BadRequest(f"{name:.100} is unknown, or not public and not in private_media_hosts")


async def fetch_media(
    files: Sequence[Media], private_hosts: Collection[str], reserve: Callable[[int], bool]
) -> None:
    """Fill in the `data` of each file from its `url`. Raises `RequestError`.

    `reserve` says whether there is memory for so many bytes in all.
    """
    download = _Download(private_hosts, reserve, await asyncio.to_thread(_tls_context))
    try:
        async with asyncio.timeout(MAX_SECONDS), asyncio.TaskGroup() as group:
            for media in files:
                group.create_task(download.fill(media))
    except TimeoutError:
        raise BadRequest(f"the URLs were not fetched within {MAX_SECONDS:g} s") from None
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


@dataclass
class _Download:
    _private_hosts: Collection[str]
    _reserve: Callable[[int], bool]
    _tls: ssl.SSLContext
    _received: int = 0

    async def fill(self, media: Media) -> None:
        try:
            media.data, media.url = await self._follow(httpx.URL(media.url)), ""
        except (BadRequest, httpx.HTTPError, httpx.InvalidURL, ValueError, OSError) as error:
            reason = str(error) or type(error).__name__
            raise BadRequest(f"cannot fetch the {media.modality}: {reason:.200}") from None

    async def _follow(self, url: httpx.URL) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            # A bare transport takes no proxy from the environment, and keeps no cookies.
            async with (
                httpx.AsyncHTTPTransport(verify=self._tls) as transport,
                contextlib.aclosing(await self._get(transport, url)) as response,
            ):
                if not response.has_redirect_location:
                    return await self._read(response)
                url = url.join(response.headers["location"])
        raise BadRequest(f"it is redirected more than {MAX_REDIRECTS} times")

    async def _get(self, transport: httpx.AsyncHTTPTransport, url: httpx.URL) -> httpx.Response:
        """Connects to an address that was checked, as a second look-up could give another."""
        *others, last = await checked_addresses(url, self._private_hosts)
        headers = {
            "host": url.netloc.decode("ascii"),
            "user-agent": "mstar",
            "accept": "*/*",
            "accept-encoding": "identity",
        }
        extensions = {
            "sni_hostname": url.raw_host.decode("ascii"),
            "timeout": {"connect": _CONNECT_SECONDS},
        }

        def ask(address: str) -> Awaitable[httpx.Response]:
            target = url.copy_with(host=address)
            request = httpx.Request("GET", target, headers=headers, extensions=extensions)
            return transport.handle_async_request(request)

        for address in others:
            with contextlib.suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return await ask(address)
        return await ask(last)

    async def _read(self, response: httpx.Response) -> bytes:
        if response.status_code != 200:
            raise BadRequest(f"its server answered {response.status_code}")
        if response.headers.get("content-encoding", "identity") != "identity":
            raise BadRequest("its server compressed it unasked")
        too_large = BadRequest(f"the URLs together hold more than {MAX_BYTES / 2**20:g} MiB")
        if int(response.headers.get("content-length", 0)) > MAX_BYTES - self._received:
            raise too_large
        file = io.BytesIO()
        async for piece in response.aiter_raw():
            self._received += len(piece)
            if self._received > MAX_BYTES:
                raise too_large
            if not self._reserve(self._received):
                raise RequestError("no memory is free for the URLs (upload_memory_mb); retry", 503)
            file.write(piece)
        return file.getvalue()
