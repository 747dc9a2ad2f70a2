"""The engine that every frontend drives, with its conductor. It runs on one asyncio loop."""

from mstar.config.schema import EngineConfig, load_config, parse_config
from mstar.engine.call import LiveCall
from mstar.engine.engine import Engine, EngineStats
from mstar.telemetry.settings import Telemetry
from mstar.transport.settings import Transport

__all__ = [
    "Engine",
    "EngineConfig",
    "EngineStats",
    "LiveCall",
    "Telemetry",
    "Transport",
    "load_config",
    "parse_config",
]
