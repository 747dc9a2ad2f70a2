"""`mstar install`: optional parts, with no checkout and without asking an index for "mstar"."""

import argparse
import asyncio
import importlib.util
import shlex
import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement

from mstar.errors import StartupError
from mstar.integrations.triton.install import install as install_triton

_EXTRAS = (
    "bench",
    "cuda",
    "dynamo",
    "dynamo-frontend",
    "heic",
    "kokoro",
    "metrics",
    "mooncake",
    "otel",
)
_PIP = [sys.executable, "-m", "pip", "install"]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parts = (*_EXTRAS, "triton")
    parser.add_argument("parts", nargs="+", choices=parts, metavar="PART", help=", ".join(parts))
    parser.set_defaults(run=run, log_level="WARNING")


async def run(arguments: argparse.Namespace) -> int:
    await asyncio.to_thread(_install, arguments.parts)
    print(f"Installed {', '.join(arguments.parts)} into {sys.prefix}")
    return 0


def pip_commands(parts: list[str]) -> list[list[str]]:
    wanted: dict[str, str] = {}
    for requirement in map(Requirement, metadata.requires("mstar") or ()):
        marker, requirement.marker = requirement.marker, None
        if marker and any(marker.evaluate({"extra": part}) for part in parts):
            wanted[str(requirement)] = requirement.name
    commands = [[*_PIP, *wanted]] if wanted else []
    if "dynamo-frontend" in parts:
        # Its own requirements include one that only NVIDIA's index has. The extra lists the rest.
        runtime = next(text for text, name in wanted.items() if name == "ai-dynamo-runtime")
        commands.append([*_PIP, "--no-deps", runtime.replace("-runtime", "")])
    return commands


def _install(parts: list[str]) -> None:
    if not importlib.util.find_spec("pip"):
        raise StartupError(f"this needs pip; add it with {sys.executable} -m ensurepip")
    try:
        for command in pip_commands(parts):
            subprocess.run(command, check=True)
        if "triton" in parts:
            install_triton()
    except subprocess.CalledProcessError as error:
        raise StartupError(f"this failed, as it says above: {shlex.join(error.cmd)}") from None
    except metadata.PackageNotFoundError:
        raise StartupError("mstar is on the path but not installed; pip install it first") from None
    except OSError as error:
        raise StartupError(f"cannot write {error.filename}: {error.strerror}") from None
