"""Installs a Triton server into this Python environment, for machines without its container.

`mstar install triton` runs it, as does `python -m mstar.integrations.triton.install`.
"""

import os
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

HOME = Path(sys.prefix) / "triton"
# NVIDIA's PyTriton wheel carries Triton 2.51 and its Python backend.
_CARRIER = "nvidia-pytriton==0.7.0"
_SERVER = HOME / "carrier" / "pytriton" / "tritonserver"
# That backend corrupts tensors under numpy 2, so it gets numpy 1 in front of our packages.
_STUB_NUMPY = "numpy==1.26.4"
_STUB_ENVIRONMENT = HOME / "stub-environment"
_COMMAND = [str(_SERVER / "bin" / "tritonserver"), f"--backend-directory={_SERVER / 'backends'}"]
# The stub takes the first python3 on the path, and must load that interpreter's own library.
_PREFIXES = {
    "PATH": str(_STUB_ENVIRONMENT / "bin"),
    "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
}


def installed_server() -> tuple[list[str], dict[str, str]] | None:
    """The command and the environment variables that start the server installed here."""
    if not (HOME / "complete").exists():
        return None
    paths = {name: [first, os.environ.get(name)] for name, first in _PREFIXES.items()}
    return [*_COMMAND], {name: ":".join(filter(None, parts)) for name, parts in paths.items()}


def write_command(folder: Path) -> None:
    """A `tritonserver` that does the same from a shell. One that is already there stays."""
    if (script := folder / "tritonserver").exists():
        return
    lines = [f'export {n}={shlex.quote(first)}"${{{n}:+:${n}}}"' for n, first in _PREFIXES.items()]
    lines.append(f'[ -n "$MSTAR_PYTHON" ] || export MSTAR_PYTHON={shlex.quote(sys.executable)}')
    script.write_text("\n".join(["#!/bin/sh", *lines, f'exec {shlex.join(_COMMAND)} "$@"\n']))
    script.chmod(0o755)


def install() -> None:
    if sys.version_info >= (3, 13):
        sys.exit("This Triton needs numpy 1, which needs Python 3.12 or older.")
    version = sysconfig.get_python_version()
    shutil.rmtree(HOME, ignore_errors=True)
    _pip_install(_CARRIER, HOME / "carrier")
    stub = _SERVER / "python_backend_stubs" / version / "triton_python_backend_stub"
    shutil.copy(stub, _SERVER / "backends" / "python")
    venv.create(_STUB_ENVIRONMENT, symlinks=True)
    packages = _STUB_ENVIRONMENT / "lib" / f"python{version}" / "site-packages"
    _pip_install(_STUB_NUMPY, packages)
    share_packages(Path(site.getsitepackages()[0]), packages)
    write_command(Path(sysconfig.get_path("scripts")))
    (HOME / "complete").touch()


def share_packages(ours: Path, stubs: Path) -> None:
    (stubs / "mstar.pth").write_text(f"import site; site.addsitedir({str(ours)!r})\n")


def _pip_install(requirement: str, target: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", str(target), requirement], check=True)


if __name__ == "__main__":
    install()
