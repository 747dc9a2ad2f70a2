"""`mstar serve` and `mstar-serve`."""

import argparse
import os

from mstar.cli.welcome import welcome
from mstar.errors import StartupError
from mstar.launch import add_engine_flags, resolve_launch
from mstar.registry import find_family


def add_flags(parser: argparse.ArgumentParser, *, takes_model: bool) -> None:
    add_engine_flags(parser, takes_model=takes_model)
    flag = parser.add_argument
    flag("--frontend", choices=("standalone", "dynamo", "triton"), default="standalone")
    flag("--host", default="0.0.0.0", help="the address to listen on (default: 0.0.0.0)")
    flag("--port", type=int, default=8000, help="the HTTP port (default: 8000)")
    flag("--api-key", help="the key that clients must send (default: MSTAR_API_KEY, else none)")
    parser.set_defaults(run=run)


async def run(arguments: argparse.Namespace) -> int:
    launch, host, port = resolve_launch(arguments), arguments.host, arguments.port
    family, frontend = find_family(launch.config.model), arguments.frontend
    api_key = (
        os.environ.get("MSTAR_API_KEY", "") if arguments.api_key is None else arguments.api_key
    )
    if api_key and frontend != "standalone":
        raise StartupError(
            f"the {frontend} frontend cannot check an API key; "
            "check it at a gateway in front, and pass --api-key ''"
        )

    def on_ready() -> None:
        print(welcome(family, launch.name, frontend, host, port, bool(api_key)), flush=True)

    if frontend == "dynamo":
        from mstar.integrations.dynamo.local import serve as serve_dynamo

        return await serve_dynamo(launch, host, port, on_ready)
    if frontend == "triton":
        from mstar.integrations.triton.local import serve as serve_triton

        return await serve_triton(launch, host, port, on_ready)
    from mstar.server.run import serve

    return await serve(launch, host, port, api_key, on_ready)
