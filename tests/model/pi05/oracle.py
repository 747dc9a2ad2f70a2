"""transformers' Pi0.5 at tiny sizes, saved as LeRobot publishes it."""

import numpy as np
import torch
from safetensors.torch import save_file

from mstar.graph import Checkpoint, Tokenizer
from mstar.model.pi05.model import Pi05

TOKENS_PER_CAMERA, VOCAB = 16, 512
_PALIGEMMA, _EXPERT = "paligemma_with_expert.paligemma.", "paligemma_with_expert.gemma_expert."
_PUBLISHED_NAMES = {
    "model.vlm.language_model.embed_tokens.": f"{_PALIGEMMA}lm_head.",
    "model.vlm.vision_tower.": f"{_PALIGEMMA}model.vision_tower.vision_model.",
    "model.vlm.": f"{_PALIGEMMA}model.",
    "model.dit.": f"{_EXPERT}model.",
    "embed_action_time.": "",
}


def published_name(name):
    old = next((old for old in _PUBLISHED_NAMES if name.startswith(old)), "")
    return _PUBLISHED_NAMES.get(old, "") + name.removeprefix(old)


class Oracle:
    def __init__(self, folder):
        from transformers import PI05Config, PI05ForConditionalGeneration

        Pi05.write_configs(checkpoint := Checkpoint(folder), tiny=True)
        sizes = checkpoint.read("config.json", dict)
        gemma = {"model_type": "gemma", "num_key_value_heads": 1}
        vision = {"model_type": "siglip_vision_model", "vision_use_head": False}
        text = sizes["vlm_config"]["text_config"] | gemma
        paligemma = {
            "text_config": text,
            "vision_config": sizes["vlm_config"]["vision_config"] | vision,
            "projection_dim": text["hidden_size"],
            "image_token_index": VOCAB,
        }
        config = PI05Config(vlm_config=paligemma, dit_config=sizes["dit_config"] | gemma)
        self.model = PI05ForConditionalGeneration(config).requires_grad_(False).eval()
        generator = torch.Generator().manual_seed(0)
        for name, parameter in self.model.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, parameter[0].numel() ** -0.5, generator=generator)
            else:
                is_layer_norm = "vision_tower" in name and name.endswith("weight")
                parameter.normal_(float(is_layer_norm), 0.2, generator=generator)
        self.weights = {published_name(k): v for k, v in self.model.state_dict().items()}
        self.weights[f"{_EXPERT}lm_head.weight"] = torch.zeros(VOCAB, config.dit_config.hidden_size)
        save_file(self.weights, folder / "model.safetensors")
        self.folder, self.tokenizer = folder, Tokenizer(checkpoint)

    def prompt(self, task, cameras, state):
        """As transformers' processor writes it. Its picture half needs torchvision."""
        from transformers.models.pi05.processing_pi05 import PI05Processor

        class Marks:
            image_token, image_seq_length, bos_token = "", 0, "<bos>"

        Marks.tokenizer = Marks
        state = None if state is None else torch.tensor(state, dtype=torch.float32)
        return PI05Processor.build_prompts(Marks, [task], [cameras], state)[0]

    def actions(self, task, cameras, state, noise, steps=None):
        """`cameras` are uint8 arrays of the model's size, and `state` is normalised."""
        text = self.tokenizer.encode(self.prompt(task, cameras, state))
        ids = torch.tensor([[VOCAB] * TOKENS_PER_CAMERA * len(cameras) + text])
        self.model.config.chunk_size = len(noise)
        return self.model.sample_actions(
            ids,
            torch.tensor(np.stack(cameras)).permute(0, 3, 1, 2)[None] / 127.5 - 1,
            noise=torch.tensor(noise)[None],
            attention_mask=torch.ones_like(ids),
            pixel_attention_mask=torch.ones(1, len(cameras), dtype=torch.bool),
            num_steps=steps,
        )[0].numpy()
