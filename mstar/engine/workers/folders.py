"""The folders that a running engine and its workers use."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from mstar.errors import StartupError
from mstar.processing.transformers_cache import cache_folder

# A Unix socket's path may have 107 bytes, and ours add a rank to the folder's.
_MAX_PATH_BYTES = 100


@contextlib.contextmanager
def socket_folder(prefix: Path | None) -> Iterator[Path]:
    """A new folder inside `prefix` that only this user can enter. Nothing else there is touched."""
    with contextlib.ExitStack() as cleanup:
        try:
            if prefix and not prefix.is_dir():
                prefix.mkdir(0o700, parents=True, exist_ok=True)
                cleanup.callback(_remove_if_empty, prefix)
            if prefix and _others_can_replace_entries(prefix):
                raise StartupError(
                    f"other users control {prefix}, so it is no place for sockets; "
                    "give --socket-path-prefix a folder of your own"
                )
            folder = Path(tempfile.mkdtemp(prefix="mstar-", dir=prefix)).absolute()
        except OSError as error:
            raise StartupError(
                f"cannot make a socket folder in {prefix or 'TMPDIR'}: {error}"
            ) from None
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        if len(os.fsencode(folder)) > _MAX_PATH_BYTES:
            raise StartupError(f"{folder} is too long for sockets; shorten --socket-path-prefix")
        yield folder


def compile_caches(environment: Mapping[str, str]) -> dict[str, str]:
    """Where compiled kernels go unless the operator has said: a place that outlasts /tmp."""
    default = cache_folder(environment) / "torchinductor"
    inductor = Path(environment.get("TORCHINDUCTOR_CACHE_DIR") or default)
    triton = environment.get("TRITON_CACHE_DIR") or inductor / "triton"
    return {"TORCHINDUCTOR_CACHE_DIR": str(inductor), "TRITON_CACHE_DIR": str(triton)}


def _others_can_replace_entries(folder: Path) -> bool:
    status = folder.stat()
    is_open = status.st_mode & stat.S_IWOTH and not status.st_mode & stat.S_ISVTX
    return bool(is_open) or not {status.st_uid, folder.lstat().st_uid} <= {0, os.getuid()}


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
