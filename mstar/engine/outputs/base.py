"""The interface of the output processors, of which each modality has one."""

from dataclasses import dataclass

from mstar.engine.run import Output, Run
from mstar.graph import Model
from mstar.protocol import Chunk, Usage


@dataclass
class OutputContext:
    """What the processors of one request share."""

    run: Run
    model: Model
    detokenize: bool
    # The reply continues a raw prompt.
    is_raw: bool
    tensor_dtype: str
    usage: Usage


class ModalityProcessor:
    def __init__(self, context: OutputContext) -> None:
        self.context = context

    async def read(self, output: Output) -> list[Chunk]:
        """Takes at least the first of the output's unread messages."""
        raise NotImplementedError

    def flush(self) -> list[Chunk]:
        """What it still holds back when all outputs have ended."""
        return []

    def finish(self, last: Chunk) -> None:
        """Adds its part to the reply's last chunk and usage."""
