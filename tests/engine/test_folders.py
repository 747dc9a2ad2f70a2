import os

import pytest

from mstar.engine.workers.folders import compile_caches, socket_folder
from mstar.errors import StartupError


def test_sockets_get_a_private_folder_and_nothing_else_is_removed(tmp_path):
    (tmp_path / "mine.txt").touch()
    for prefix in (tmp_path, tmp_path / "new"):
        with socket_folder(prefix) as folder:
            assert (folder.parent, folder.stat().st_mode & 0o077) == (prefix, 0)
            (folder / "0").touch()
        assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_an_unfit_prefix_is_refused(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    for name, cause in {"file": "cannot make", "open": "other users", "x" * 99: "too long"}.items():
        with pytest.raises(StartupError, match=cause), socket_folder(tmp_path / name):
            pass
    assert sorted(os.listdir(tmp_path)) == ["file", "open"]  # noqa: PTH208


@pytest.mark.parametrize(
    ("given", "inductor", "triton"),
    [
        ({"XDG_CACHE_HOME": "/x"}, "/x/mstar/torchinductor", "/x/mstar/torchinductor/triton"),
        ({"TORCHINDUCTOR_CACHE_DIR": "/i"}, "/i", "/i/triton"),
        ({"TORCHINDUCTOR_CACHE_DIR": "/i", "TRITON_CACHE_DIR": "/t"}, "/i", "/t"),
    ],
)
def test_compile_caches_follow_the_environment(given, inductor, triton):
    assert list(compile_caches(given).values()) == [inductor, triton]
