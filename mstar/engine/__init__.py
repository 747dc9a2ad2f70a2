"""The engine that every frontend drives, with its conductor. It runs on one asyncio loop."""

from mstar.config.schema import EngineConfig, load_config, parse_config
from mstar.engine.call import LiveCall
from mstar.engine.engine import Engine
from mstar.engine.events import CacheUsage, EngineEvent, PagesRemoved, PagesStored
from mstar.engine.inputs.budget import Reservation
from mstar.engine.stats_collector import EngineStats
from mstar.protocol import StepLoad
from mstar.telemetry.settings import Telemetry
from mstar.transport.settings import Role, Transport

__all__ = [
    "CacheUsage",
    "Engine",
    "EngineConfig",
    "EngineEvent",
    "EngineStats",
    "LiveCall",
    "PagesRemoved",
    "PagesStored",
    "Reservation",
    "Role",
    "StepLoad",
    "Telemetry",
    "Transport",
    "load_config",
    "parse_config",
]
