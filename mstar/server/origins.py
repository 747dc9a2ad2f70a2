"""Which web pages may use the server. A browser names the page in the `Origin` header."""

import socket
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from mstar.errors import RequestError
from mstar.server.responses import error_response

# No public name server answers for these, so a stranger's page cannot have such a name.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal")


class RefuseForeignOrigins:
    """CORS alone only hides the reply: a form or a WebSocket would still reach the model."""

    def __init__(self, app: ASGIApp, allowed: Sequence[str]) -> None:
        self._app = app
        self._allowed = allowed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = dict(scope["headers"]).get(b"origin", b"").decode("latin-1")
        if not origin or origin in self._allowed or _is_own(origin, scope):
            await self._app(scope, receive, send)
            return
        reason = f"pages of {origin!r:.100} may not use this server; see --allowed-origins"
        await error_response(scope["path"], RequestError(reason, 403))(scope, receive, send)


def _is_own(origin: str, scope: Scope) -> bool:
    headers, (address, own_port) = Headers(scope=scope), scope["server"]
    try:
        page = urlsplit(origin)
        port = page.port or (443 if page.scheme in ("https", "wss") else 80)
        forwarded = headers.get("x-forwarded-host", "").partition(",")[0].strip()
        hosts = [urlsplit(f"//{host}") for host in (headers.get("host"), forwarded) if host]
        # A proxy may pass on the name without its port.
        ports = (port, None) if own_port != 80 or port in (80, 443) else (port,)
        is_addressed = any(h.hostname == page.hostname and h.port in ports for h in hosts)
    except ValueError:
        return False
    if not page.hostname:
        return False
    if (page.scheme, port) == ("http", own_port) and _is_rebound(page.hostname, address):
        return False
    # Behind a proxy that hides the name. A foreign page can set neither header: the first is the
    # browser's, and the second needs a preflight, which is refused.
    is_vouched = headers.get("sec-fetch-site") == "same-origin" or "x-mstar-page" in headers
    return is_addressed or is_vouched


def _is_rebound(name: str, own_address: str) -> bool:
    """A public name that leads straight to loopback is a stranger's, pointed there by its DNS."""
    reached = _address(own_address.removeprefix("::ffff:"))
    is_private = "." not in name or name.endswith(_PRIVATE_SUFFIXES) or _address(name)
    is_ours = is_private or name == socket.gethostname().lower()
    return bool(reached and reached.is_loopback and not is_ours)


def _address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(text)
    except ValueError:
        return None
