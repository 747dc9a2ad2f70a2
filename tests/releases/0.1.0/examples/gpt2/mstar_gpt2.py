"""GPT-2 as an mstar family."""

import msgspec
import torch
from torch import Tensor, nn

from mstar import graph, layers


class Config(msgspec.Struct):
    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    eos_token_id: int = 50256


class Conv1D(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight)


class Block(nn.Module):
    def __init__(self, d: int, heads: int) -> None:
        super().__init__()
        self.heads, self.gelu = heads, nn.GELU(approximate="tanh")
        self.ln_1, self.ln_2 = nn.LayerNorm(d), nn.LayerNorm(d)
        self.attn = nn.ModuleDict({"c_attn": Conv1D(d, 3 * d), "c_proj": Conv1D(d, d)})
        self.mlp = nn.ModuleDict({"c_fc": Conv1D(d, 4 * d), "c_proj": Conv1D(4 * d, d)})

    def forward(self, x: Tensor, layer: int, attention: layers.PagedAttention) -> Tensor:
        q, k, v = self.attn["c_attn"](self.ln_1(x)).view(len(x), 3, self.heads, -1).unbind(1)
        x = x + self.attn["c_proj"](attention(layer, q, k, v))
        return x + self.mlp["c_proj"](self.gelu(self.mlp["c_fc"](self.ln_2(x))))


class Network(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.wte = nn.Embedding(c.vocab_size, c.n_embd)
        self.wpe = nn.Embedding(c.n_positions, c.n_embd)
        self.h = nn.ModuleList(Block(c.n_embd, c.n_head) for _ in range(c.n_layer))
        self.ln_f = nn.LayerNorm(c.n_embd)

    def forward(self, batch: layers.Batch) -> Tensor:
        attention = batch.attention("attn")
        x = self.wte(batch.tokens) + self.wpe(attention.positions[0])
        for layer, block in enumerate(self.h):
            x = block(x, layer, attention)
        return self.ln_f(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden @ self.wte.weight.T


class Gpt2(graph.TextModel):
    default_weights = "openai-community/gpt2"
    tasks = ("completions",)

    @classmethod
    def write_configs(cls, checkpoint: graph.Checkpoint, tiny: bool) -> None:
        config = Config(512, 256, 128, 2, 2, 511) if tiny else Config()
        checkpoint.write("config.json", config)
        graph.write_toy_tokenizer(checkpoint, config.vocab_size, ["<|endoftext|>"])

    def declare(self) -> None:
        c = self.checkpoint.read("config.json", Config)
        heads, dim = c.n_head, c.n_embd // c.n_head
        cache = graph.PagedCache(
            name="kv", layers=c.n_layer, kv_heads=heads, head_dim=dim, max_seq_len=c.n_positions
        )
        attn = graph.Attention(name="attn", heads=heads, head_dim=dim, cache=cache)
        masks = tuple(f"h.{layer}.attn.bias" for layer in range(c.n_layer))
        self.LLM = graph.TokenNode(
            "LLM", lambda w: w.load(Network(c), ignore=masks), [attn], vocab_size=c.vocab_size
        )

    def prepare(self, request: graph.GenerateRequest, options: graph.TextOptions) -> graph.Prompt:
        ids, sampling = self.prompt_ids(request, self.LLM, "kv"), self.sampling(options)
        most = self.output_budget("kv", len(ids), options.max_output_tokens)
        return graph.TextPrompt(ids=ids, prompt_tokens=len(ids), sampling=sampling, max_tokens=most)

    async def run(self, request: graph.Request, prompt: graph.TextPrompt) -> None:
        kv, text, sampling = request.sequence("kv"), request.stream("text"), prompt.sampling
        first = self.LLM.prefill(prompt.ids, kv, sampling=sampling, emit=text)
        self.LLM.decode.loop(first, kv, sampling=sampling, limit=prompt.max_tokens - 1, emit=text)
        request.output("text", text)
