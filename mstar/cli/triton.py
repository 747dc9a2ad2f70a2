"""`mstar triton init`: a model's entries in a Triton repository."""

import argparse
from pathlib import Path

from mstar.errors import StartupError
from mstar.integrations.triton.parameters import parameters_of
from mstar.integrations.triton.repository import UNARY_SUFFIX, model_files, model_name, write_files
from mstar.launch import add_engine_flags, resolve_launch


def add_flags(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    init = commands.add_parser("init", help="write a model into a repository")
    add_engine_flags(init, takes_model=True)
    init.add_argument("repository", type=Path, help="the folder, which may hold other models")
    init.add_argument("--force", action="store_true", help="replace files that differ")
    init.set_defaults(run=run)


async def run(arguments: argparse.Namespace) -> int:
    launch, repository = resolve_launch(arguments), arguments.repository
    name, parameters = model_name(launch.name), parameters_of(launch)
    if arguments.gpus:
        parameters["gpus"] = arguments.gpus
    files = model_files(name, launch.config, parameters)
    try:
        for path, text in {} if arguments.force else files.items():
            if (repository / path).exists() and (repository / path).read_text() != text:
                raise StartupError(f"{repository / path} differs; pass --force to replace it")
        write_files(repository, files)
    except OSError as error:
        raise StartupError(f"cannot write {error.filename}: {error.strerror}") from None
    print(f"Wrote {name} (streaming) and {name}{UNARY_SUFFIX} (plain infer). Serve them with:")
    print(f"\ntritonserver --model-repository={repository}")
    return 0
