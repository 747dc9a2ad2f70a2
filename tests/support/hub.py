"""A Hugging Face hub on loopback, which serves folders and records what is downloaded."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

_API = re.compile(r"/api/models/(?P<id>[^/]+/[^/]+)(/(?P<kind>revision|tree)/(?P<revision>[^/]+))?")
_FILE = re.compile(r"/(?P<id>[^/]+/[^/]+)/(?P<kind>resolve)/(?P<revision>[^/]+)/(?P<file>.+)")


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        asked = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not asked or not (revisions := self.server.repositories.get(asked["id"])):
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        revisions = revisions | {commit_of(folder): folder for folder in revisions.values()}
        if not (folder := revisions.get(unquote(asked["revision"] or "main"))):
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*.*")}
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        headers = {"X-Repo-Commit": commit_of(folder)}
        if asked["kind"] == "resolve":
            if (name := unquote(asked["file"])) not in files:
                return self._reply(404, headers | {"X-Error-Code": "EntryNotFound"})
            self.server.downloads += [name] * (self.command == "GET")
            return self._reply(200, headers | {"ETag": f'"{tags[name]}"'}, files[name])
        listing = {"id": asked["id"], "sha": commit_of(folder)}
        listing["siblings"] = [{"rfilename": name} for name in files]
        if asked["kind"] == "tree":
            listing = [
                {"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]}
                for name in files
            ]
        return self._reply(200, headers, json.dumps(listing).encode())

    def do_HEAD(self):
        self.do_GET()

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_hub(repositories):
    """`repositories` maps ids, then revisions, to folders. Child processes use this hub too."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.repositories, hub.downloads = repositories, []
        url = f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        files = url + "/{repo_id}/resolve/{revision}/{filename}"
        with (
            mock.patch.dict("os.environ", HF_ENDPOINT=url, no_proxy="127.0.0.1"),
            mock.patch.multiple(constants, ENDPOINT=url, HUGGINGFACE_CO_URL_TEMPLATE=files),
        ):
            try:
                yield hub
            finally:
                hub.shutdown()
