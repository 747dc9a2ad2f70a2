"""Turns a run's outputs into the chunks that its client reads."""

import asyncio
from collections.abc import AsyncGenerator
from operator import attrgetter

from mstar.engine.outputs.base import ModalityProcessor, OutputContext
from mstar.engine.outputs.media import (
    ActionProcessor,
    ArrayProcessor,
    AudioProcessor,
    ImageProcessor,
)
from mstar.engine.outputs.prompt_logprobs import PromptLogprobs
from mstar.engine.outputs.text import TextProcessor, TranscriptProcessor
from mstar.engine.run import Output, Run
from mstar.graph import Model, Prompt, TextPrompt
from mstar.graph.transcription import Transcript
from mstar.protocol import Chunk, GenerateRequest, Usage

# Any other modality, such as video, is plain arrays.
_PROCESSORS: dict[str, type[ModalityProcessor]] = {
    "text": TextProcessor,
    "transcript": TranscriptProcessor,
    "audio": AudioProcessor,
    "image": ImageProcessor,
    "action": ActionProcessor,
}
_UNREAD = attrgetter("unread")


class OutputProcessor:
    """Gives each of a request's outputs to the processor for its modality."""

    def __init__(self, run: Run, model: Model, request: GenerateRequest, prompt: Prompt) -> None:
        self._run = run
        is_raw, usage = request.raw_prompt is not None, Usage(run.prompt_tokens)
        self._context = OutputContext(
            run, model, request.detokenize, is_raw, prompt.tensor_dtype, usage
        )
        self._processors: dict[str, ModalityProcessor] = {}
        self._prompt_logprobs = None
        if (
            isinstance(prompt, TextPrompt)
            and (count := prompt.sampling.prompt_logprobs) is not None
        ):
            self._prompt_logprobs = PromptLogprobs(prompt.ids, count, model.tokenizer)
        if run.trace:
            run.trace.usage = usage

    async def chunks(self) -> AsyncGenerator[Chunk]:
        """Closing the generator early aborts the request."""
        run = self._run
        try:
            while True:
                await run.changed.wait()
                run.changed.clear()
                if self._prompt_logprobs:
                    for chunk in self._prompt_logprobs.chunks(run.prompt_scores):
                        yield chunk
                        await asyncio.sleep(0)
                chunks: list[Chunk] = []
                # One piece per modality. The rest stays in the run, where it can be freed.
                taken = set()
                for output in list(run.outputs):
                    if output.unread and output.modality not in taken:
                        taken.add(output.modality)
                        chunks += await self._processor_of(output).read(output)
                is_behind = any(map(_UNREAD, run.outputs))
                last = run.ended and not is_behind
                if last and not run.error:
                    self._finish(chunks)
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

    def _processor_of(self, output: Output) -> ModalityProcessor:
        items = output.unread[0].items
        kind = "transcript" if items and isinstance(items[0], Transcript) else output.modality
        if kind not in self._processors:
            self._processors[kind] = _PROCESSORS.get(kind, ArrayProcessor)(self._context)
        return self._processors[kind]

    def _finish(self, chunks: list[Chunk]) -> None:
        """Completes the reply's last chunks."""
        outputs, usage = self._run.outputs, self._context.usage
        chunks += [chunk for processor in self._processors.values() for chunk in processor.flush()]
        if not chunks:
            modality = self._run.request.output_modalities[0]
            metadata = next((out.metadata for out in outputs if out.modality == modality), {})
            chunks.append(Chunk(modality, metadata=dict(metadata)))
        last, ends = chunks[-1], [output.end for output in outputs if output.end]
        last.finish_reason = "length" if any(end.reason == "length" for end in ends) else "stop"
        stop_tokens = [end.stop_token for end in ends if end.stop_token is not None]
        last.stop_token, last.usage = stop_tokens[0] if stop_tokens else None, usage
        last.stop_logprobs = next((end.stop_logprobs for end in ends if end.stop_logprobs), None)
        usage.completion_tokens += len(stop_tokens)
        for processor in self._processors.values():
            processor.finish(last)
