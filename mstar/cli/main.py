"""Entry points."""

import argparse
import functools

from mstar import __version__
from mstar.cli import bench, check, install, serve, triton
from mstar.launch import run_main
from mstar.telemetry.logs import configure_logging


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mstar", description="Serve composite multimodal models.")
    parser.add_argument("--version", action="version", version=f"mstar {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    serve.add_flags(commands.add_parser("serve", help="serve a model"), takes_model=True)
    check.add_flags(commands.add_parser("check", help="validate a model and estimate its memory"))
    bench.add_flags(commands.add_parser("bench", help="measure a running server"))
    triton.add_flags(commands.add_parser("triton", help="prepare a Triton repository"))
    install.add_flags(commands.add_parser("install", help="add optional parts to this environment"))
    return parser


def main() -> int:
    return _run(build_parser().parse_args())


def serve_config() -> int:
    parser = argparse.ArgumentParser("mstar-serve", description="Serve the model of a config file.")
    serve.add_flags(parser, takes_model=False)
    return _run(parser.parse_args())


def _run(arguments: argparse.Namespace) -> int:
    configure_logging(arguments.log_level, getattr(arguments, "log_format", None))
    return run_main(functools.partial(arguments.run, arguments))
