"""Text in, text out: one prefill and one decode loop."""

from typing import ClassVar

from mstar import graph
from mstar.model.common.decoder.config import DecoderConfig


def write_text(
    llm: graph.TokenNode,
    request: graph.Request,
    prompt: graph.TextPrompt,
    kv: graph.Sequence | graph.Segment,
    *state: graph.Sequence,
    splice: graph.Splice | None = None,
) -> None:
    tokens, sampling, limit = request.stream("new_token"), prompt.sampling, prompt.max_tokens - 1
    splice = splice if splice and splice.embeddings else None
    first = llm.prefill(prompt.ids, kv, *state, sampling=sampling, splice=splice, emit=tokens)
    cache = kv.sequence if isinstance(kv, graph.Segment) else kv
    llm.decode.loop(first, cache, *state, sampling=sampling, limit=limit, emit=tokens)
    request.output("text", tokens)


class DecoderModel(graph.TextModel):
    tasks = ("chat", "completions")
    config_type: ClassVar[type[DecoderConfig]] = DecoderConfig
    loader: ClassVar[str] = "mstar.model.common.decoder.network:Decoder.load"
    parallel: ClassVar[tuple[str, ...]] = ("tp", "sp")

    def declare(self) -> None:
        self.config = self.checkpoint.config(self.config_type)
        self.LLM = graph.TokenNode(
            "LLM",
            graph.lazy(self.loader, self.config),
            [self.config.attention()],
            vocab_size=self.config.vocab_size,
            parallel=self.parallel,
        )

    def prepares_quickly(self, request: graph.GenerateRequest) -> bool:
        return self.is_brief(request)

    def prepare(
        self, request: graph.GenerateRequest, options: graph.TextOptions
    ) -> graph.TextPrompt:
        ids = self.prompt_ids(request, self.LLM, "kv_cache")
        return graph.TextPrompt(
            ids=ids,
            prompt_tokens=len(ids),
            sampling=self.sampling(options),
            max_tokens=self.output_budget("kv_cache", len(ids), options.max_output_tokens),
        )

    async def run(self, request: graph.Request, prompt: graph.TextPrompt) -> None:
        write_text(self.LLM, request, prompt, request.sequence("kv_cache"))
