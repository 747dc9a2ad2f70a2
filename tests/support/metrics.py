"""Reading Prometheus's text format, and checking it with promtool."""

import asyncio
import subprocess
import sys
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [s for f in text_string_to_metric_families(text) for s in f.samples]

    @classmethod
    def of(cls, engine):
        return cls(engine.metrics.exposition().decode())

    def __call__(self, name, **labels):
        """The sum of the series that have these labels."""
        return sum(s.value for s in self._matching(name, labels))

    def by(self, name, *keys, **labels):
        """The series that are not zero, by the values of the labels in `keys`."""
        found = [s for s in self._matching(name, labels) if s.value]
        return {" ".join(s.labels[key] for key in keys): s.value for s in found}

    def _matching(self, name, labels):
        return [
            s
            for s in self.samples
            if s.name == f"mstar_{name}" and labels.items() <= s.labels.items()
        ]


async def reported(engine):
    """A scrape once every worker has reported on all that came before."""
    began = time.monotonic()
    while True:
        waited, scrape = time.monotonic() - began, Scrape.of(engine)
        # A report may have been made a moment before it arrived.
        if scrape("conductor_status_age_seconds") < waited - 0.2:
            return scrape
        assert waited < 30
        await asyncio.sleep(0.05)


def promtool(*arguments, text=None):
    command = [Path(sys.executable).with_name("promtool"), *arguments]
    result = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    return result.returncode, result.stdout + result.stderr
