"""The address rule is tested with no connection. Fetching reaches only servers started here."""

import socket
import ssl
import subprocess

import httpx
import pytest

from mstar.errors import BadRequest
from mstar.media import fetch
from mstar.protocol import Media
from tests.support.files import file_server

CONTENT = bytes(range(256)) * 40
PUBLIC = "93.184.216.34"


def resolving_to(*addresses):
    async def resolve(host, port):
        if not addresses:
            raise socket.gaierror
        return list(addresses)

    return resolve


@pytest.fixture(autouse=True)
def no_real_look_ups(monkeypatch):
    """Also puts back what `rule` and `get` replace."""
    monkeypatch.setattr(fetch, "_ask_system", resolving_to())


def rule(url, *addresses, allowed=()):
    fetch._ask_system = resolving_to(*addresses)
    return fetch.checked_addresses(httpx.URL(url), allowed)


@pytest.mark.parametrize(
    "address", [PUBLIC, "2606:4700::1", f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}"]
)
async def test_public_addresses_pass_the_rule(address):
    assert await rule("https://files.test/a", address) == [address]


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.0.1", "100.64.0.1"),
        *("169.254.1.1", "224.0.0.1", "255.255.255.255", "::1", "::", "fe80::1%2", "fd00::1"),
        *("fec0::1", "ff0e::1", "::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1"),
        *("2002:a00:1::", "2001::1"),
    ],
)
async def test_one_address_that_is_not_public_fails_the_rule(address):
    with pytest.raises(BadRequest, match="not public"):
        await rule("http://files.test/a", PUBLIC, address)


async def test_an_unknown_name_looks_like_a_private_one():
    with pytest.raises(BadRequest) as unknown:
        await rule("http://files.test/a")
    with pytest.raises(BadRequest) as private:
        await rule("http://files.test/a", "10.0.0.1")
    assert str(unknown.value) == str(private.value)


async def test_the_operator_allows_hosts_by_name_and_perhaps_port():
    allowed = ["Files.test", "store.test:9000", "[fd00::1]:80"]
    for url in ("https://FILES.test:1/a", "http://store.test:9000", "http://[fd00::1]/a"):
        assert await rule(url, "10.0.0.1", allowed=allowed) == ["10.0.0.1"]
    for url in ("http://store.test", "http://my.files.test", "http://files.test.other.test"):
        with pytest.raises(BadRequest, match="not public"):
            await rule(url, "10.0.0.1", allowed=allowed)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("file:///a.png", "only http"),
        ("ftp://files.test/a", "only http"),
        ("http:///a", "only http"),
        ("http://me:secret@files.test/", "user name"),
        ("http://files.test:70000/", "not a port"),
    ],
)
async def test_other_urls_fail_the_rule(url, cause):
    with pytest.raises(BadRequest, match=cause):
        await rule(url, PUBLIC)


@pytest.fixture
async def server():
    async with file_server(CONTENT) as server:
        yield server


async def get(server, *paths, scheme="http", host="files.test", resolve=None):
    files = [Media("image", b"", url=f"{scheme}://{host}:{server.port}{path}") for path in paths]
    fetch._ask_system = resolve or resolving_to("127.0.0.1")
    await fetch.fetch_media(files, [f"{host}:{server.port}"], reserve=lambda _: True)
    return files


async def test_the_checked_address_is_the_one_connected_to(server, monkeypatch):
    lookups = []

    async def resolve(host, port):
        lookups.append(host)
        return ["127.0.0.1"]

    async with file_server(b"") as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{proxy.port}")
        assert await get(server, "/to?url=/file", resolve=resolve) == [Media("image", CONTENT)]
    assert server.asked == [(f"files.test:{server.port}", path) for path in ("/to", "/file")]
    assert (lookups, proxy.asked) == (["files.test"] * 2, [])


async def test_a_redirect_is_checked_again(server):
    async with file_server(CONTENT) as other:
        with pytest.raises(BadRequest, match="not public"):
            await get(server, f"/to?url=http://127.0.0.1:{other.port}/file")
    assert other.asked == []


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["/missing"], "answered 404"),
        (["/loop"], "redirected more than 5"),
        (["/to?url=file:///a.png"], "only http"),
        (["/to?url=http://[bad"], "cannot fetch"),
        (["/compressed"], "compressed"),
        (["/endless"], "together hold more"),
        (["/file", "/file"], "together hold more"),
    ],
)
async def test_bad_answers_are_a_400(server, monkeypatch, paths, cause):
    monkeypatch.setattr(fetch, "MAX_BYTES", len(CONTENT) + 100)
    with pytest.raises(BadRequest, match=cause):
        await get(server, *paths)


async def test_a_server_that_drips_is_given_up_on(server, monkeypatch):
    monkeypatch.setattr(fetch, "MAX_SECONDS", 0.2)
    with pytest.raises(BadRequest, match=r"within 0\.2 s"):
        await get(server, "/drip")


async def test_a_certificate_is_checked_against_the_name(tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t"
    names = ["-addext", "subjectAltName=DNS:files.test", "-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)  # noqa: ASYNC221
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    async with file_server(CONTENT, tls) as server:
        with pytest.raises(BadRequest, match="CERTIFICATE_VERIFY_FAILED"):
            await get(server, "/file", scheme="https")
        monkeypatch.setattr(
            fetch, "_tls_context", lambda: ssl.create_default_context(cafile=certificate)
        )
        assert await get(server, "/file", scheme="https") == [Media("image", CONTENT)]
        with pytest.raises(BadRequest, match="mismatch"):
            await get(server, "/file", scheme="https", host="other.test")
