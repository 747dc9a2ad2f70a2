"""Finds each part of Pi0.5 in a checkpoint, since each library nests them in its own way."""

from mstar.graph import Checkpoint, StartupError
from mstar.layers import GemmaRMSNorm, RMSNorm, Weights
from mstar.layers.loading.files import find_weight_files, open_tensors
from mstar.model.pi05.config import Pi05Config
from mstar.model.pi05.network import Gemmas
from mstar.model.pi05.vision import VisionEncoder


class _Layout:
    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        self._folder = checkpoint.folder
        self.keys: list[str] = []
        self._is_made_up = checkpoint.random or weights.device.type == "meta"
        if not self._is_made_up:
            for path in find_weight_files(checkpoint):
                with open_tensors(path) as tensors:
                    self.keys += tensors
        self.vision = self.before("embeddings.patch_embedding.weight", "vlm.vision_tower.")
        self.projector = self.before("linear.weight", "vlm.multi_modal_projector.")

    def before(self, ending: str, made_up: str) -> str:
        """What leads up to `ending` in the checkpoint's keys, or `made_up` if there are none.

        Those are transformers' names, so that an adapter can be checked against them.
        """
        if self._is_made_up:
            return made_up
        for key in self.keys:
            if key.endswith(ending):
                return key.removesuffix(ending)
        raise StartupError(f"{self._folder} has no weight *{ending}, so it is not a Pi0.5")


def load_encoder(config: Pi05Config, checkpoint: Checkpoint, weights: Weights) -> VisionEncoder:
    layout = _Layout(checkpoint, weights)
    names = {
        "^patch_": f"{layout.vision}embeddings.patch_",
        "^position_": f"{layout.vision}embeddings.position_",
        "^siglip.": layout.vision,
        "^projection": f"{layout.projector}linear",
    }
    others = tuple(k for k in layout.keys if not k.startswith((layout.vision, layout.projector)))
    return weights.load(VisionEncoder(config), names, others)


def load_gemmas(config: Pi05Config, checkpoint: Checkpoint, weights: Weights) -> Gemmas:
    layout = _Layout(checkpoint, weights)
    prefix = layout.before("layers.0.input_layernorm.weight", "vlm.language_model.")
    expert = layout.before("layers.0.input_layernorm.dense.weight", "dit.")
    # The token embedding is tied to a head that nothing uses, and saved under either name.
    tables = [key for key in layout.keys if key.endswith(("lm_head.weight", "embed_tokens.weight"))]
    words = f"{prefix}embed_tokens."
    if f"{words}weight" not in tables:
        words = layout.before("paligemma.lm_head.weight", "") + "paligemma.lm_head."
    names = {
        "^words.": words,
        "^expert.action_out": layout.before("action_out_proj.weight", "") + "action_out",
        "^expert.action_in": layout.before("action_in_proj.weight", "") + "action_in",
        "^expert.time_mlp": layout.before("time_mlp_in.weight", "") + "time_mlp",
        "^expert.": expert,
        "^prefix.": prefix,
        ".o_proj": ".self_attn.o_proj",
        ".down_proj": ".mlp.down_proj",
    }
    unused = (layout.vision, layout.projector, f"{prefix}norm.weight", *tables)
    # Random weights of a norm lie around one already.
    norm = RMSNorm if checkpoint.random else GemmaRMSNorm
    gemmas = weights.load(Gemmas(config, norm), names, unused)
    gemmas.expert.tabulate_times()
    return gemmas
