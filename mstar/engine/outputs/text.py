"""The output processors for text and transcripts."""

from mstar.engine.outputs.base import ModalityProcessor, OutputContext
from mstar.engine.outputs.detokenizer import Detokenizer
from mstar.engine.run import Output
from mstar.graph import TextModel, TextOptions
from mstar.graph.options import CompletionOptions
from mstar.graph.transcription import Transcript
from mstar.processing.reasoning import ReasoningParser
from mstar.protocol import Chunk
from mstar.transport.messages import End

# Tokens and their alternatives in one chunk. More would hold up the event loop.
_MAX_ENTRIES = 1024


def _new_detokenizer(context: OutputContext, continues: bool = False) -> Detokenizer:
    stop = options.stop if isinstance(options := context.run.options, TextOptions) else []
    extra = options if isinstance(options, CompletionOptions) else CompletionOptions()
    return Detokenizer(
        context.model.tokenizer,
        [stop] if isinstance(stop, str) else stop,
        continues,
        min_tokens=extra.min_tokens,
        special=not extra.skip_special_tokens,
    )


class TextProcessor(ModalityProcessor):
    """Text that piled up while the reader was busy goes out in few chunks."""

    # That of the output being read. Outputs of one modality come one after another.
    _detokenizer: Detokenizer | None = None

    def __init__(self, context: OutputContext) -> None:
        super().__init__(context)
        model, is_chat = context.model, context.detokenize and not context.is_raw
        # Dynamo's frontend splits the text itself, but counts by chunks unless it is given a count.
        tags = context.run.reasoning if is_chat or not context.detokenize else None
        self._parser = ReasoningParser(tags) if tags else None
        if is_chat and isinstance(model, TextModel) and model.reasoning_format:
            context.usage.reasoning_tokens = 0

    async def read(self, output: Output) -> list[Chunk]:
        chunk, pieces, entries, context = Chunk("text"), [], 0, self.context
        while output.unread and entries < _MAX_ENTRIES:
            items = output.unread.popleft()
            entries += len(items.items) * (1 + len(items.logprobs[0].top) if items.logprobs else 1)
            for index, item in enumerate(items.items):
                if isinstance(item, str):
                    pieces.append(item)
                    continue
                chunk.token_ids.append(item)
                if items.logprobs:
                    chunk.logprobs.append(items.logprobs[index])
                if context.detokenize or self._parser:
                    detokenizer = self._detokenizer or _new_detokenizer(context, context.is_raw)
                    self._detokenizer = detokenizer
                    shown = context.run.shown_tokens.get(item)
                    text = detokenizer.write(shown) if shown else detokenizer.push(item)
                    pieces.append(self._answer(chunk, text) if self._parser else text)
                    if detokenizer.stopped:
                        output.unread.clear()
                        context.run.close_output(output, End("stop"))
                        break
        if output.end and not output.unread and self._detokenizer:
            text = self._detokenizer.finish()
            pieces.append(self._answer(chunk, text, last=True) if self._parser else text)
            self._detokenizer = None
        if not (context.detokenize or context.usage.completion_tokens):
            # A reader that detokenizes may stop before the usage comes.
            chunk.metadata["prompt_tokens"] = context.usage.prompt_tokens
        context.usage.completion_tokens += len(chunk.token_ids)
        chunk.data = "".join(pieces).encode()
        return [chunk] if chunk.data or chunk.reasoning or chunk.token_ids else []

    def _answer(self, chunk: Chunk, text: str, last: bool = False) -> str:
        """Of one token's text, or of what was held back. The reasoning goes into the chunk."""
        assert self._parser
        # As in Dynamo's frontend, the closing tag counts and the opening one does not.
        if self._parser.is_inside and not last:
            self.context.usage.reasoning_tokens = (self.context.usage.reasoning_tokens or 0) + 1
        reasoning, answer = self._parser.push(text, last)
        chunk.reasoning += reasoning
        return answer


class TranscriptProcessor(ModalityProcessor):
    """Each piece is an output of its own. They share a detokenizer, and so its stop strings."""

    _detokenizer: Detokenizer | None = None

    async def read(self, output: Output) -> list[Chunk]:
        piece: Transcript = output.unread.popleft().items[0]
        count, text = len(piece.token_ids), piece.prefix
        output.end = End(piece.finish_reason, piece.stop_token)
        for index, token in enumerate(piece.token_ids if self.context.detokenize else ()):
            self._detokenizer = self._detokenizer or _new_detokenizer(self.context)
            text += self._detokenizer.push(token)
            if self._detokenizer.stopped:
                count = index + 1
                self._stop_at(output)
                break
        self.context.usage.completion_tokens += count
        tokens, logprobs = piece.token_ids[:count], piece.logprobs[:count]
        return [Chunk("text", text.encode(), piece.metadata, tokens, logprobs)]

    def flush(self) -> list[Chunk]:
        held = self._detokenizer.finish() if self._detokenizer else ""
        return [Chunk("text", held.encode())] if held else []

    def _stop_at(self, output: Output) -> None:
        run = self.context.run
        for later in run.outputs[run.outputs.index(output) :]:
            later.unread.clear()
            later.end = End("stop")
        run.end()
