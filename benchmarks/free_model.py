"""A model that counts instead of computing, which leaves only the cost of serving."""

from typing import Any

from mstar.graph import Node, Request, TextPrompt
from mstar.model.llama.model import Llama


class Counter:
    def count(self, batch: Any) -> list[int]:
        return [300 + step % 200 for step in batch.steps]


class Free(Llama):
    """It keeps a tiny Llama for its tokenizer and limits, and never runs it."""

    def declare(self) -> None:
        super().declare()
        self.counter = Node("counter", lambda _: Counter(), max_batch=512)
        self.count = self.counter.walk("count")

    async def run(self, request: Request, prompt: TextPrompt) -> None:
        tokens = request.stream("tokens")
        self.count.loop(0, limit=prompt.max_tokens, emit=tokens)
        request.output("text", tokens)
