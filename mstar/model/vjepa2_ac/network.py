"""The frame encoder, the action-conditioned predictor, and the cost of a plan."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import Batch, Capture, Linear, NodeModule, Step, Weights
from mstar.model.common.vjepa.config import Normalisation
from mstar.model.common.vjepa.encoder import Encoder
from mstar.model.common.vjepa.latents import results, rollout_step
from mstar.model.common.vjepa.stack import FUSED, Stack
from mstar.model.vjepa2_ac.config import ActionConfig

WEIGHTS = "*.pt"
_CONTROLS = ("action_encoder", "state_encoder", "extrinsics_encoder")
# Beyond these the device takes longer over a step than Python takes to launch it.
_CAPTURED_FRAMES, _CAPTURED_ROWS = (1, 2, 4, 8), (1, 2, 3, 4, 6, 8, 12, 16)


def _standardised(latents: Tensor) -> Tensor:
    return F.layer_norm(latents, latents.shape[-1:])


class FrameEncoder(Encoder):
    """Encodes each frame by itself, repeated to fill a tubelet."""

    def captures(self) -> list[Capture]:
        frame = torch.zeros(3, self._config.crop_size, self._config.crop_size)
        return [Capture(self._encode_frames, (frame,), sizes=_CAPTURED_FRAMES)]

    def encode(self, batch: Batch) -> list[Tensor]:
        """Per row, [frames, patches, width]."""
        frames, counts = self._frames(batch)
        return results(batch, batch.replay(self._encode_frames, frames).split(counts))

    def _encode_frames(self, batch: Batch, frames: Tensor) -> Tensor:
        count, patches = len(frames), self._config.tokens_per_step
        clips = torch.stack([frames] * self._config.tubelet_size, 1).flatten(0, 1)
        latents = self._encode_clips(batch, clips, [patches] * count)
        return _standardised(latents).view(count, patches, -1)


class ActionPredictor(Stack):
    """A step is an action, a state and a frame's patches. It sees itself and the cached steps."""

    def __init__(self, config: ActionConfig) -> None:
        super().__init__(config, config.predictor, FUSED)
        width, self._config = config.pred_hidden_size, config
        self.embed = Linear(config.hidden_size, width, bias=True)
        self.proj = Linear(width, config.hidden_size, bias=True)
        # In bfloat16 a position would be rounded to some millimetres.
        self.controls = nn.ModuleDict()
        for name, inputs in zip(_CONTROLS, config.control_widths, strict=False):
            self.controls[name] = nn.Linear(inputs, width, dtype=torch.float32)

    def captures(self) -> list[Capture]:
        config = self._config
        frame = torch.zeros(config.tokens_per_step, config.hidden_size)
        example = (frame, torch.zeros(sum(config.control_widths), dtype=torch.float32))
        state, tokens = ("kv_cache",), config.step_length
        return [Capture(self._advance, example, state, tokens, sizes=_CAPTURED_ROWS)]

    def roll(self, batch: Batch) -> Step:
        """A step whose predictions are for the client."""
        return rollout_step(batch, self._step(batch, [m and m[-1] for m in batch["carry"]]))

    def imagine(self, batch: Batch) -> Tensor:
        """A step of which only the last prediction is kept."""
        return self._step(batch, batch["carry"])

    def _step(self, batch: Batch, predicted: list[Tensor]) -> Tensor:
        """A row reads its `frames`, from the `first` on, and then what it has predicted."""
        frames, controls = [], []
        inputs = (batch[name] for name in ("frames", "first", "controls"))
        for step, latest, seen, first, steering in zip(
            batch.steps, predicted, *inputs, strict=True
        ):
            frames.append(seen[first + step] if first + step < len(seen) else latest)
            controls.append(steering[step])
        stacked = torch.stack(frames).to(self.norm.weight.dtype)
        return batch.replay(self._advance, stacked, torch.stack(controls))

    def _advance(self, batch: Batch, frames: Tensor, controls: Tensor) -> Tensor:
        rows, patches, _ = frames.shape
        attention, length = batch.attention("attn"), self._config.step_length
        parts = zip(
            self.controls.values(), controls.split(self._config.control_widths, 1), strict=True
        )
        lead = torch.stack([embed(part) for embed, part in parts], 1).to(frames.dtype)
        x = torch.cat((lead, self.embed(frames.flatten(0, 1)).view(rows, patches, -1)), 1)
        # The leading tokens turn with time alone, as does the first patch.
        positions, leading = attention.positions[0], length - patches
        places = positions // length * patches + (positions % length - leading).clamp(min=0)
        x = self.transform(x.flatten(0, 1), places, attention).view(rows, length, -1)
        return _standardised(self.proj(x[:, leading:].flatten(0, 1))).view(frames.shape)


class Scorer(NodeModule):
    def score(self, batch: Batch) -> list[Tensor]:
        """Per row, each prediction's mean absolute distance from the goal."""
        return [
            (torch.stack(predictions) - goal.float()).abs_().mean((1, 2))
            for predictions, goal in zip(batch["predictions"], batch["goal"], strict=True)
        ]


def load_encoder(config: ActionConfig, weights: Weights) -> FrameEncoder:
    encoder = FrameEncoder(config, Normalisation(), FUSED)
    names = {"^patch_embed.": "^patch_embed.proj."}
    # The makers' loader passes over this table too, which rotary positions leave unused.
    return weights.load(encoder, names, ("pos_embed",), WEIGHTS, section="encoder")


def load_predictor(config: ActionConfig, weights: Weights) -> ActionPredictor:
    names = {f"^{name}.": f"^predictor_{name}." for name in ("blocks", "norm", "embed", "proj")}
    names["^controls."] = "^"
    unused = _CONTROLS[len(config.control_widths) :]
    return weights.shared(
        "predictor",
        lambda: weights.load(ActionPredictor(config), names, unused, WEIGHTS, section="predictor"),
    )


def load_scorer(weights: Weights) -> Scorer:
    return Scorer()
