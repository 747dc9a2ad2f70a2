"""Text in, text out: one prefill and one decode loop."""

from typing import ClassVar

from mstar.graph import (
    GenerateRequest,
    Request,
    Segment,
    Sequence,
    Splice,
    TextModel,
    TextOptions,
    TextPrompt,
    TokenNode,
    lazy,
)
from mstar.model.common.decoder.config import DecoderConfig


def write_text(
    llm: TokenNode,
    request: Request,
    prompt: TextPrompt,
    kv: Sequence | Segment,
    *state: Sequence,
    splice: Splice | None = None,
) -> None:
    tokens, sampling, limit = request.stream("new_token"), prompt.sampling, prompt.max_tokens - 1
    first = llm.prefill(prompt.ids, kv, *state, sampling=sampling, splice=splice, emit=tokens)
    cache = kv.sequence if isinstance(kv, Segment) else kv
    llm.decode.loop(first, cache, *state, sampling=sampling, limit=limit, emit=tokens)
    request.output("text", tokens)


class DecoderModel(TextModel):
    tasks = ("chat", "completions")
    config_type: ClassVar[type[DecoderConfig]] = DecoderConfig
    loader: ClassVar[str] = "mstar.model.common.decoder.network:Decoder.load"
    parallel: ClassVar[tuple[str, ...]] = ("tp", "sp")

    def declare(self) -> None:
        self.config = self.checkpoint.config(self.config_type)
        decoder = lazy(self.loader, self.config)
        self.LLM = TokenNode(
            "LLM",
            decoder,
            [self.config.attention()],
            vocab_size=self.config.vocab_size,
            parallel=self.parallel,
        )

    def prepares_quickly(self, request: GenerateRequest) -> bool:
        return self.is_brief(request)

    def prepare(self, request: GenerateRequest, options: TextOptions) -> TextPrompt:
        ids = self.prompt_ids(request, self.LLM, "kv_cache")
        return TextPrompt(
            ids=ids,
            prompt_tokens=len(ids),
            sampling=self.sampling(options),
            max_tokens=self.output_budget("kv_cache", len(ids), options.max_output_tokens),
        )

    async def run(self, request: Request, prompt: TextPrompt) -> None:
        write_text(self.LLM, request, prompt, request.sequence("kv_cache"))
