"""Weights that come as one file: on disk or at a URL, and perhaps a training run's own."""

import copy
import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from mstar.engine.download import resolve_weights
from mstar.errors import StartupError
from mstar.graph import Model
from tests.layers.test_weights import convolutions, weights_in


@pytest.fixture
def trained(tmp_path):
    network = convolutions()
    wrapped = torch.nn.DataParallel(torch.nn.ModuleDict({"backbone": copy.deepcopy(network)}))
    torch.save({"net": wrapped.state_dict(), "epoch": 3, "scaler": None}, tmp_path / "run.pt")
    return network


def assert_loads(checkpoint, trained):
    loaded = weights_in(checkpoint.folder).load(convolutions(), file="*.pt", section="net")
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict())


def test_a_section_of_one_file_is_loaded(tmp_path, trained):
    assert_loads(resolve_weights(Model, str(tmp_path / "run.pt"), tmp_path / "new", None), trained)
    with pytest.raises(StartupError, match="no weights under the key 'other'"):
        weights_in(tmp_path).load(convolutions(), file="*.pt", section="other")
    (tmp_path / "best.pt").touch()
    with pytest.raises(StartupError, match=r"must have one file \*.pt, and has best.pt, run.pt"):
        weights_in(tmp_path).load(convolutions(), file="*.pt", section="net")


def test_a_url_is_fetched_once_and_only_whole(tmp_path, trained, monkeypatch):
    asked, cache = [], tmp_path / "cache"
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

        def copyfile(self, source, target):
            target.write(source.read(100 if "cut" in self.path else -1))

    handler = functools.partial(Handler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            resolve_weights(Model, f"{url}/run.pt", tmp_path / "sizes", cache, with_weights=False)
            assert not asked
            for scratch in ("first", "second"):
                checkpoint = resolve_weights(Model, f"{url}/run.pt", tmp_path / scratch, cache)
                assert_loads(checkpoint, trained)
            assert asked == ["/run.pt"]
            for name, cause in (("none.pt", "404"), ("run.pt?cut", "complete")):
                with pytest.raises(StartupError, match=f"cannot fetch .*{cause}"):
                    resolve_weights(Model, f"{url}/{name}", tmp_path / cause, cache)
        finally:
            server.shutdown()
    assert len([path for path in cache.rglob("*") if path.is_file()]) == 1


def test_a_rank_builds_a_shared_module_once(tmp_path):
    weights = weights_in(tmp_path)
    first = weights.shared("net", convolutions)
    assert weights.shared("net", convolutions) is first
    assert weights.shared("other", convolutions) is not first
