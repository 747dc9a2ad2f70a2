"""A call fed live by its client, in the manner of a duplex voice model."""

import torch

from mstar.graph import Model, Node, Prompt
from mstar.layers import Step
from mstar.media import decode_audio
from mstar.model.llama.config import DecoderConfig
from mstar.model.llama.network import Decoder

# A frame this loud hangs up.
LOUD = 0.9


class Ear(torch.nn.Module):
    def encode(self, batch):
        return [2 * window.items[0] for window in batch["feed"]]


class Network(Decoder):
    def listen(self, batch):
        frames = torch.stack([window.items[0] for window in batch["feed"]])
        carried = torch.tensor(batch["carry"], device=batch.device)
        hidden = self.transform(frames + carried[:, None], batch.attention("attn"))
        counts = [carry + 1 for carry in batch["carry"]]
        return Step(counts, items=hidden, done=frames.mean(1) > 2 * LOUD)

    def recall(self, batch):
        return self.transform(self.embed_tokens.weight[[0] * len(batch)], batch.attention("attn"))


class Listener(Model):
    input_modalities = ("audio",)
    output_modalities = ("tensor",)
    client_streams = ("audio_in",)

    def declare(self):
        config = self.config = self.checkpoint.read("config.json", DecoderConfig)
        names = {"^": "model.", "model.lm_head": "lm_head"}
        self.ear = Node("ear", lambda _: Ear())
        self.LLM = Node("LLM", lambda w: w.load(Network(config), names), [config.attention()])
        self.stream_limits["audio_in"] = 1000
        self.encode = self.ear.walk("encode")
        self.listen, self.recall = self.LLM.walk("listen"), self.LLM.walk("recall")

    def prepare(self, request, options):
        return Prompt()

    def prepare_input(self, stream, part):
        return list(decode_audio(part, 16_000, 10).reshape(-1, self.config.hidden_size))

    async def run(self, request, prompt):
        kv, states = request.sequence("kv_cache"), request.stream("states")
        frames = self.encode.map(request.client_stream("audio_in"))
        request.output("tensor", states)
        if await self.listen.loop(0, kv.segment(1), feed=frames, emit=states):
            request.output("tensor", self.recall(kv.segment(1)))
