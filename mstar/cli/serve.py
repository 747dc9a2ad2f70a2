"""`mstar serve` and `mstar-serve`."""

import argparse
import getpass
import json
import os
import re
import tempfile
from pathlib import Path

from mstar.api.openai.images import max_images
from mstar.cli.welcome import welcome
from mstar.config.schema import locating_faults
from mstar.errors import StartupError
from mstar.integrations.dynamo.roles import add_mode_flag
from mstar.launch import add_engine_flags, resolve_launch
from mstar.processes import API_KEY_VARIABLES
from mstar.registry import find_family
from mstar.telemetry.logs import announce


def add_flags(parser: argparse.ArgumentParser, *, takes_model: bool) -> None:
    add_engine_flags(parser, takes_model=takes_model)
    flag = parser.add_argument
    choice = parser.add_mutually_exclusive_group().add_argument
    choice("--frontend", choices=("standalone", "dynamo", "triton"), default="standalone")
    choice(
        "--rust-frontend",
        action="store_const",
        const="dynamo",
        dest="frontend",
        help="the same as --frontend dynamo",
    )
    add_mode_flag(parser)
    flag("--host", default="0.0.0.0", help="the address to listen on (default: 0.0.0.0)")
    flag("--port", type=int, default=8000, help="the HTTP port (default: 8000)")
    flag("--api-key", help="the key that clients must send (default: MSTAR_API_KEY, else none)")
    flag("--upload-dir", type=Path, help="where large uploads wait while they arrive")
    flag(
        "--allowed-origins",
        type=_origins,
        action="extend",
        default=[],
        help="the websites whose pages may call the server, as in https://a.example,"
        "http://localhost:3000, or '*' (default: none, or all if a key is set)",
    )
    uploads = f"mstar_uploads_{_user()}" if takes_model else "mstar_uploads"
    parser.set_defaults(run=run, default_upload_dir=Path(tempfile.gettempdir(), uploads))


def _origins(text: str) -> list[str]:
    """A comma list, or a JSON list as vLLM takes it. Each comes out as a browser would send it."""
    origins = []
    for given in json.loads(text) if text.startswith("[") else text.split(","):
        entry = str(given).strip().lower()
        if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*?#@]+/?", entry):
            raise argparse.ArgumentTypeError(f"{entry!r} is not like https://a.example[:PORT]")
        usual_port = {"http": ":80", "https": ":443"}.get(entry.partition(":")[0], "")
        origins.append(entry.removesuffix("/").removesuffix(usual_port))
    return origins


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        # A container may run as a user that has no name.
        return str(os.getuid())


async def run(arguments: argparse.Namespace) -> int:
    host, port = arguments.host, arguments.port
    if arguments.socket_path_prefix is None:
        arguments.socket_path_prefix = Path(tempfile.gettempdir(), f"mstar_{_user()}_{port}")
    launch = resolve_launch(arguments)
    with locating_faults(launch.config):
        family, frontend = find_family(launch.config.model), arguments.frontend
    if "image" in family.output_modalities:
        max_images()
    if (api_key := arguments.api_key) is None:
        # A server that took vLLM's place must not lose its key.
        api_key = next(filter(None, map(os.environ.get, API_KEY_VARIABLES)), "")
    if api_key and frontend != "standalone":
        raise StartupError(
            f"the {frontend} frontend cannot check an API key; "
            "check it at a gateway in front, and pass --api-key ''"
        )
    if arguments.upload_dir and frontend != "standalone":
        raise StartupError(f"the {frontend} frontend stores no uploads; remove --upload-dir")
    if arguments.allowed_origins and frontend != "standalone":
        raise StartupError(f"the {frontend} frontend checks no origins; remove --allowed-origins")
    if arguments.dynamo_mode != "token" and frontend != "dynamo":
        raise StartupError("--dynamo-mode needs --frontend dynamo")

    def on_ready() -> None:
        announce(welcome(family, launch.name, frontend, host, port, bool(api_key)))

    if frontend == "dynamo":
        from mstar.integrations.dynamo.local import serve as serve_dynamo

        return await serve_dynamo(launch, host, port, arguments.dynamo_mode, on_ready)
    if frontend == "triton":
        from mstar.integrations.triton.local import serve as serve_triton

        return await serve_triton(launch, host, port, on_ready)
    from mstar.server.run import serve

    upload_dir = arguments.upload_dir or arguments.default_upload_dir
    return await serve(launch, host, port, api_key, upload_dir, arguments.allowed_origins, on_ready)
