"""Guidance over three forked sequences with a flow loop, in the manner of an image model."""

from dataclasses import dataclass

import numpy as np
import torch

from mstar.graph import Model, Node, Options, Prompt, TokenNode
from mstar.model.common.decoder.config import DecoderConfig
from mstar.model.common.decoder.network import Decoder

SYSTEM = list(range(10, 30))
PICTURE = [7, 8, 9, 7, 8]
LATENT_TOKENS, STEP_SIZE = 4, 0.2


def guide(latent, velocities, scale):
    full, no_picture, no_text = velocities
    return latent - STEP_SIZE * (no_text + scale * (full - no_picture))


class Network(Decoder):
    def noise(self, batch):
        return batch.noise(LATENT_TOKENS, self.embed_tokens.weight.shape[1])

    def flow(self, batch):
        latents = batch.stack("carry")
        velocities = self._velocities(latents.repeat_interleave(3, 0), batch).unflatten(0, (-1, 3))
        return list(map(guide, latents, velocities, batch["scale"]))

    def branch(self, batch):
        return self._velocities(batch.stack("latent"), batch)

    def _velocities(self, latents, batch):
        x = latents.flatten(0, 1).to(self.embed_tokens.weight.dtype)
        return self.transform(x, batch.attention("attn")).view_as(latents).float()


class Combiner(torch.nn.Module):
    def combine(self, batch):
        return list(map(guide, batch["latent"], batch["velocities"], batch["scale"]))


class GuidedOptions(Options, kw_only=True):
    steps: int = 3
    scale: float = 2.0


@dataclass(kw_only=True)
class GuidedPrompt(Prompt):
    ids: list[int]
    options: GuidedOptions


def one_position(sequence, length, commit):
    offsets = np.zeros((1, length))
    return sequence.segment(length, causal=False, commit=commit, advance=1, offsets=offsets)


class Guided(Model):
    output_modalities = ("tensor",)
    options_type = GuidedOptions

    def declare(self):
        config = self.checkpoint.read("config.json", DecoderConfig)
        attention = [config.attention()]

        def build(weights):
            return weights.load(Network(config), {"^": "model.", "model.lm_head": "lm_head"})

        self.LLM = TokenNode("LLM", build, attention, vocab_size=config.vocab_size, parallel=["sp"])
        self.LLM_cfg_img = Node("LLM_cfg_img", build, attention, optional=True)
        self.LLM_cfg_text = Node("LLM_cfg_text", build, attention, optional=True)
        self.combine_cfg = Node("combine_cfg", lambda _: Combiner(), optional=True)
        self.noise = self.LLM.walk("image_gen", forward="noise")
        self.flow = self.LLM.walk("image_gen", forward="flow")
        nodes = (self.LLM, self.LLM_cfg_img, self.LLM_cfg_text)
        self.branches = [node.walk("image_gen", forward="branch") for node in nodes]
        self.combine = self.combine_cfg.walk("combine")

    def prepare(self, request, options):
        return GuidedPrompt(ids=request.raw_prompt, options=options)

    async def run(self, request, prompt):
        main, scale = request.sequence("kv_cache"), prompt.options.scale
        self.LLM.prefill(SYSTEM, main)
        no_text = main.fork("cfg_text")
        self.LLM.prefill(prompt.ids, main)
        no_picture = main.fork("cfg_img")
        self.LLM.prefill(PICTURE, one_position(main, len(PICTURE), commit=True))
        scratch = [
            one_position(s, LATENT_TOKENS, commit=False) for s in (main, no_picture, no_text)
        ]
        latent = self.noise()
        request.output("tensor", latent)
        if request.is_placed("combine_cfg"):
            for _ in range(prompt.options.steps):
                velocities = [
                    branch(segment, latent=latent)
                    for branch, segment in zip(self.branches, scratch, strict=True)
                ]
                latent = self.combine(latent=latent, velocities=velocities, scale=scale)
        else:
            latent = self.flow.loop(latent, *scratch, limit=prompt.options.steps, scale=scale)
        request.output("tensor", latent)
