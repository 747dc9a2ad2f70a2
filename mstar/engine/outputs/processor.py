"""Turns a run's outputs into the chunks that its client reads."""

import asyncio
from collections.abc import AsyncGenerator

from msgspec.structs import asdict

from mstar.engine.outputs.detokenizer import Detokenizer
from mstar.engine.run import Output, Run
from mstar.graph import Model
from mstar.graph.transcription import Transcript
from mstar.media.encode import encode_item, is_slow_to_encode
from mstar.protocol import Chunk, Usage
from mstar.transport import messages as wire

# Tokens and their alternatives in one chunk. More would hold up the event loop.
_MAX_ENTRIES = 1024


class OutputProcessor:
    """Text that piled up while the reader was busy goes out in few chunks."""

    def __init__(self, run: Run, model: Model, stop_strings: list[str], detokenize: bool) -> None:
        self._run = run
        self._model = model
        self._stop_strings = stop_strings
        self._detokenize = detokenize
        self._detokenizers: dict[Output | None, Detokenizer] = {}
        self._usage = Usage(run.prompt_tokens)

    async def chunks(self) -> AsyncGenerator[Chunk]:
        """Closing the generator early aborts the request."""
        run = self._run
        try:
            while True:
                await run.changed.wait()
                run.changed.clear()
                chunks: list[Chunk] = []
                # One piece per modality. The rest stays in the run, where it can be freed.
                taken = set()
                for output in list(run.outputs):
                    if output.unread and output.modality not in taken:
                        taken.add(output.modality)
                        if output.modality == "text":
                            chunks += self._read_text(output)
                        else:
                            chunks += await self._read_media(output)
                is_behind = any(output.unread for output in run.outputs)
                last = run.ended and not is_behind
                if last and not run.error:
                    chunks += self._end_transcript()
                    chunks = chunks or [self._empty_chunk()]
                    self._conclude(chunks[-1])
                for chunk in chunks:
                    yield chunk
                if last and run.error:
                    raise run.error
                if last:
                    return
                if is_behind:
                    run.changed.set()
                    await asyncio.sleep(0)
        finally:
            run.abort()

    def _empty_chunk(self) -> Chunk:
        """Clients read the rate from every audio chunk."""
        modality = self._run.request.output_modalities[0]
        rates = [output.sample_rate for output in self._run.outputs if output.modality == modality]
        return Chunk(modality, metadata={"sample_rate": rates[0]} if any(rates) else {})

    def _conclude(self, chunk: Chunk) -> None:
        ends = [output.end for output in self._run.outputs if output.end]
        chunk.finish_reason = "length" if any(end.reason == "length" for end in ends) else "stop"
        stop_tokens = [end.stop_token for end in ends if end.stop_token is not None]
        chunk.stop_token = stop_tokens[0] if stop_tokens else None
        self._usage.completion_tokens += len(stop_tokens)
        spoken = [out.end for out in self._run.outputs if out.modality == "audio" and out.end]
        self._usage.completion_tokens += sum(end.fed_items for end in spoken)
        chunk.usage = self._usage
        if any(end.reason == "length" for end in spoken) and not self._met_own_limit():
            chunk.metadata["truncated"] = True

    def _met_own_limit(self) -> bool:
        """Whether the reply is as long as its request allowed. Not every model counts tokens."""
        options, made = asdict(self._run.options), self._usage.completion_tokens
        limits = [value for name, value in options.items() if name.endswith("max_output_tokens")]
        return any(limit and not 0 < made < limit for limit in limits)

    def _read_text(self, output: Output) -> list[Chunk]:
        if (first := output.unread[0].items) and isinstance(first[0], Transcript):
            return [self._read_transcript(output)]
        chunk, pieces, entries = Chunk("text"), [], 0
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
                if self._detokenize:
                    detokenizer = self._detokenizer(output)
                    pieces.append(detokenizer.push(item))
                    if detokenizer.stopped:
                        output.unread.clear()
                        self._run.close_output(output, wire.End("stop"))
                        break
        if output.end and not output.unread and output in self._detokenizers:
            pieces.append(self._detokenizers.pop(output).finish())
        self._usage.completion_tokens += len(chunk.token_ids)
        chunk.data = "".join(pieces).encode()
        return [chunk] if chunk.data or chunk.token_ids else []

    def _read_transcript(self, output: Output) -> Chunk:
        """Each piece is an output of its own. They share a detokenizer, and so its stop strings."""
        piece: Transcript = output.unread.popleft().items[0]
        count, text = len(piece.token_ids), piece.prefix
        output.end = wire.End(piece.finish_reason, piece.stop_token)
        for index, token in enumerate(piece.token_ids if self._detokenize else ()):
            detokenizer = self._detokenizer(None)
            text += detokenizer.push(token)
            if detokenizer.stopped:
                count, output.end = index + 1, wire.End("stop")
                self._end_after(output)
                break
        self._usage.completion_tokens += count
        return Chunk(
            "text", text.encode(), piece.metadata, piece.token_ids[:count], piece.logprobs[:count]
        )

    def _end_after(self, output: Output) -> None:
        for later in self._run.outputs[self._run.outputs.index(output) + 1 :]:
            later.unread.clear()
            later.end = wire.End("stop")
        self._run.end()

    def _end_transcript(self) -> list[Chunk]:
        held = self._detokenizers.pop(None).finish() if None in self._detokenizers else ""
        return [Chunk("text", held.encode())] if held else []

    def _detokenizer(self, output: Output | None) -> Detokenizer:
        if output not in self._detokenizers:
            self._detokenizers[output] = Detokenizer(self._model.tokenizer, self._stop_strings)
        return self._detokenizers[output]

    async def _read_media(self, output: Output) -> list[Chunk]:
        chunks = []
        for item in output.unread.popleft().items:
            arguments = (output.modality, item, output.sample_rate, self._run.tensor_dtype)
            if is_slow_to_encode(output.modality, item, self._run.tensor_dtype):
                chunks.append(await asyncio.to_thread(encode_item, *arguments))
            else:
                chunks.append(encode_item(*arguments))
        return chunks
