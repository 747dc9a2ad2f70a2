"""Three overlapping stages, in the manner of an omni model: tokens, then codes, then audio."""

import torch

from mstar.graph import Node, Sampling, StateSlots, TextModel, TextPrompt, TokenNode
from mstar.layers import Step
from mstar.model.common.decoder.config import DecoderConfig
from mstar.model.common.decoder.network import Decoder

TALKER_START = [1, 2, 3]
SAMPLE_RATE = 8000


class Talker(Decoder):
    """Each step also hears one of the thinker's tokens."""

    def forward(self, batch):
        x = self.embed_tokens(batch.tokens)
        # Loops come first in a batch, with one token each.
        heard = [window.items[0] for window in batch["feed"] if window]
        x[: len(heard)] += self.embed_tokens.weight[heard]
        return self.transform(x, batch.attention("attn"))


class Codec(torch.nn.Module):
    """A sample is the sine of its code, the two before it, and the sum of all earlier windows."""

    def codec_chunk(self, batch):
        totals, audio = batch.read_slots("total"), []
        for total, window in zip(totals, batch["feed"], strict=True):
            codes = torch.tensor([0, 0, *window.items], device=batch.device)
            smoothed = (codes[2:] + codes[1:-1] + codes[:-2])[len(window.items) - window.fresh :]
            audio.append((smoothed + total).sin() if window.fresh else None)
            total.add_(codes[len(codes) - window.fresh :].sum())
        batch.write_slots("total", totals)
        return Step(None, items=audio)


class Relay(TextModel):
    output_modalities = ("text", "audio")

    def declare(self):
        config = self.checkpoint.read("config.json", DecoderConfig)
        resources, size = [config.attention()], config.vocab_size
        names = {"^": "model.", "model.lm_head": "lm_head"}
        self.Thinker = TokenNode(
            "Thinker",
            lambda weights: Decoder.load(config, weights),
            resources,
            vocab_size=size,
            parallel=["tp"],
        )
        self.Talker = TokenNode(
            "Talker",
            lambda weights: weights.load(Talker(config), names),
            resources,
            vocab_size=size,
            parallel=["tp"],
            capture=False,
        )
        self.Codec = Node("Codec", lambda _: Codec(), [StateSlots(name="total", shape=(1,))])
        self.codec_chunk = self.Codec.walk("codec_chunk")

    def prepare(self, request, options):
        ids = self.prompt_ids(request, self.Thinker, "kv_cache")
        budget = self.output_budget("kv_cache", len(ids), options.max_output_tokens)
        return TextPrompt(ids=ids, sampling=self.sampling(options), max_tokens=budget)

    async def run(self, request, prompt):
        thinker_kv, text = request.sequence("kv_cache"), request.stream("text")
        first = self.Thinker.prefill(prompt.ids, thinker_kv, sampling=prompt.sampling, emit=text)
        self.Thinker.decode.loop(
            first, thinker_kv, sampling=prompt.sampling, limit=prompt.max_tokens - 1, emit=text
        )
        request.output("text", text)
        if "audio" in request.output_modalities:
            talker_kv, codes = request.sequence("kv_cache"), request.stream("codes")
            first = self.Talker.prefill(TALKER_START, talker_kv, sampling=Sampling())
            self.Talker.decode.loop(first, talker_kv, sampling=Sampling(), feed=text, emit=codes)
            windows = codes.window(6, stride=4, flush=True)
            audio = self.codec_chunk.map(windows, request.sequence("total"))
            request.output("audio", audio, sample_rate=SAMPLE_RATE)
