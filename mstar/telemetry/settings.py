"""What an operator asks to have measured."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Telemetry:
    metrics: bool = False
    log_stats: bool = False
    # Profiles go here rather than to standard output. It implies `log_stats`.
    log_stats_file: Path | None = None
    nvtx: bool = False
    # What metrics, the log and spans call the model. By default, it is the config's `model`.
    served_model_name: str | None = None

    @property
    def profiles(self) -> bool:
        return self.log_stats or self.log_stats_file is not None

    @property
    def measures_all(self) -> bool:
        """Whether every chunk and transfer is measured."""
        return self.metrics or self.profiles
