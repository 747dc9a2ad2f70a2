"""A worker's part in a deployment: its role, and what it tells the router."""

import argparse
from dataclasses import dataclass

from mstar.engine import Role
from mstar.errors import StartupError


@dataclass(frozen=True)
class WorkerRole:
    role: str = "aggregated"
    use_encoder: bool = False
    publish_events: bool = False
    mode: str = "token"

    def __post_init__(self) -> None:
        if self.use_encoder and self.role in ("encode", "decode"):
            raise StartupError("--use-encoder is for the aggregated and prefill roles")
        if self.publish_events and self.role == "encode":
            raise StartupError("an encode worker has no KV cache; remove --publish-events")
        if self.mode == "text" and self.needs_tokens:
            raise StartupError("roles and --publish-events need token mode; remove --dynamo-mode")

    @property
    def needs_tokens(self) -> bool:
        return self.role != "aggregated" or self.use_encoder or self.publish_events

    @property
    def engine_role(self) -> Role | None:
        if self.role in ("encode", "prefill"):
            return "encode" if self.role == "encode" else "prefill"
        return "decode" if self.role == "decode" or self.use_encoder else None


def add_mode_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dynamo-mode",
        choices=("token", "text"),
        default="token",
        help="whether Dynamo's frontend sends token ids or the request's body (default: token)",
    )


def add_role_flags(parser: argparse.ArgumentParser) -> None:
    add_mode_flag(parser)
    flag = parser.add_argument
    roles = ("aggregated", "encode", "prefill", "decode")
    flag("--role", choices=roles, default="aggregated", help="its share of each request")
    flag("--use-encoder", action="store_true", help="leave pictures to encode workers")
    flag("--publish-events", action="store_true", help="for KV routing and the planner")
