"""Pi0.5's worker inside the test's own process."""

import numpy as np
import torch
from safetensors.torch import save_file

from mstar.config.schema import parse_config
from mstar.deployment import Deployment
from mstar.graph import Checkpoint
from mstar.layers.loading.weights import _renamed, _shards
from mstar.model.pi05.config import Pi05Config
from mstar.model.pi05.model import Pi05
from mstar.model.pi05.network import Gemmas
from mstar.model.pi05.vision import VisionEncoder
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.scheduler import Scheduler
from mstar.transport import messages as wire
from mstar.worker.loader import load_rank


def save_random_weights(folder):
    """A tiny checkpoint that needs no oracle, which older transformers lacks."""
    Pi05.write_configs(checkpoint := Checkpoint(folder), tiny=True)
    config, weights = checkpoint.read("config.json", Pi05Config), {}
    names = {
        "patch_": "vision.embeddings.patch_",
        "position_": "vision.embeddings.position_",
        "siglip.": "vision.",
        "projection": "projector.linear",
        "words": "prefix.embed_tokens",
        ".o_proj": ".self_attn.o_proj",
        ".down_proj": ".mlp.down_proj",
    }
    generator = torch.Generator().manual_seed(0)
    for own, shard in [*_shards(VisionEncoder(config)), *_shards(Gemmas(config))]:
        name = _renamed(own, names)
        deviation = np.prod(shard.shape[1:]) ** -0.5 if shard.shape[1:] else 0.2
        is_layer_norm = name.startswith("vision") and "norm" in name and name.endswith("weight")
        weights[name] = torch.randn(shard.shape, generator=generator) * deviation + is_layer_norm
    save_file(weights, folder / "model.safetensors")


class Worker:
    @torch.inference_mode()
    def __init__(self, folder, random=False, **config):
        config = {"model": "pi05", "device": "cpu", "max_concurrent_requests": 8} | config
        deployment = Deployment(parse_config(config), Checkpoint(folder, random))
        self._config = deployment.model.config
        loaded, self._sent = load_rank(deployment, 0, folder, print), []
        self._dataflow = Dataflow(0, loaded.pools, lambda _, message: self._sent.append(message))
        self._scheduler = Scheduler(self._dataflow, loaded.limits, loaded.max_batch_tokens)
        self.runner, self._requests = loaded.runner, 0

    @torch.inference_mode()
    def act(self, *observations):
        """Each is cameras, token ids and noise. They all share each step."""
        self._sent.clear()
        for cameras, ids, noise in observations:
            self._requests += 1
            pixels = torch.tensor(np.stack(cameras))
            tokens = self._config.tokens_per_camera * len(cameras) + len(ids)
            calls = [
                _call(1, "vit_encoder", "prefill", None, {}, pixels=pixels),
                _call(2, "LLM", "prefill", tokens, {"pictures": 1}, ids=torch.tensor(ids)),
                _call(3, "LLM", "action_gen", 0, {}, noise=torch.tensor(noise)),
            ]
            ends = [wire.RouteValue(3, wire.CONDUCTOR), wire.FreeSequence(9, "kv_cache")]
            self._dataflow.handle(wire.Submit(self._requests, calls + ends))
        while plan := self._scheduler.schedule():
            self._scheduler.update_from_output(self.runner.collect(self.runner.launch(plan)))
        return np.stack([message.data for message in self._sent])


def _call(result, node, forward, tokens, refs, **inputs):
    uses = (
        []
        if tokens is None
        else [wire.SegmentUse(9, "kv_cache", tokens, False, True, tokens, None)]
    )
    return wire.Call(
        result=result, node=node, forward=forward, seed=0, segments=uses, inputs=inputs, refs=refs
    )
