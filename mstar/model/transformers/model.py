"""Served as the dense families are. `inspection` supplies what those read from their configs."""

import logging

import numpy as np

from mstar import graph
from mstar.model.common.decoder.model import DecoderModel, write_text
from mstar.model.transformers.architecture import find_architecture

log = logging.getLogger(__name__)


class Transformers(DecoderModel):
    # The first is shown at start-up, and not every checkpoint has a chat template.
    tasks = ("completions", "chat")

    def declare(self) -> None:
        self.architecture = found = find_architecture(self.checkpoint)
        self.LLM = graph.TokenNode(
            "LLM",
            graph.lazy("mstar.model.transformers.network:Network", self.checkpoint, found),
            [found.attention()],
            vocab_size=found.vocab_size,
            capture=found.capturable,
            parallel=("tp",),
        )

    def warm_up(self) -> None:
        super().warm_up()
        found = self.architecture
        if found.replacements.unused:
            unused = ", ".join(found.replacements.unused)
            log.warning("%s is served for text alone, without %s", found.name, unused)
        if (fault := found.own_code_fault) is not None:
            log.warning(
                "transformers' %s replaces the checkpoint's own code: %s", found.name, fault
            )
        if not found.capturable:
            log.warning("%s waits for the device in its forward, so it runs eagerly", found.name)

    async def run(self, request: graph.Request, prompt: graph.TextPrompt) -> None:
        short, length = self.architecture.short_context, len(prompt.ids)
        if short and length > short:
            offsets = short + np.arange(length)[None]
            kv = request.sequence("kv_cache").segment(offsets=offsets, advance=short + length)
            write_text(self.LLM, request, prompt, kv)
        else:
            await super().run(request, prompt)
