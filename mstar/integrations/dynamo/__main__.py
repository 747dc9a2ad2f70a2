"""Joins the Dynamo deployment that the DYN_* variables describe."""

import argparse
import sys

from mstar.integrations.dynamo.local import require_packages
from mstar.integrations.dynamo.roles import WorkerRole, add_role_flags
from mstar.launch import add_engine_flags, resolve_launch, run_main
from mstar.telemetry.logs import configure_logging


def main() -> int:
    parser = argparse.ArgumentParser("python -m mstar.integrations.dynamo", description=__doc__)
    add_engine_flags(parser, takes_model=True)
    add_role_flags(parser)
    arguments = parser.parse_args()
    configure_logging(arguments.log_level, arguments.log_format)

    async def start() -> int:
        require_packages("dynamo.runtime")
        from mstar.integrations.dynamo.worker import serve

        worker_role = WorkerRole(
            arguments.role, arguments.use_encoder, arguments.publish_events, arguments.dynamo_mode
        )
        return await serve(resolve_launch(arguments), worker_role)

    return run_main(start)


if __name__ == "__main__":
    sys.exit(main())
