"""A video in; its latents, or predictions of masked or future ones, out."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta

from mstar.graph import BadRequest, GenerateRequest, Model, Node, Prompt, Request, lazy
from mstar.model.common.vjepa.clips import Clip, files_of, read_clip
from mstar.model.common.vjepa.config import VJepa2Config, read_normalisation
from mstar.model.common.vjepa.outputs import LATENTS, ClipOptions, output_latents, roll_out

MAX_HORIZON = 16
# A clip of so many tokens fills a GPU. In a batch it would only wait, and leave in a burst.
_LONG_CLIP = 4096

_Mask = Annotated[list[Annotated[int, Meta(ge=0, le=2**31 - 1)]], Meta(min_length=1)]
_MASKS = ("context_mask", "target_mask")


class VJepa2Options(ClipOptions, kw_only=True):
    context_mask: _Mask | None = None
    target_mask: _Mask | None = None


@dataclass(kw_only=True)
class MaskedPrompt(Prompt):
    clip: Clip
    options: VJepa2Options
    context: np.ndarray
    target: np.ndarray


class VJepa2(Model):
    default_weights = "facebook/vjepa2-vitl-fpc64-256"
    input_modalities = ("video", "image")
    output_modalities = LATENTS
    options_type = VJepa2Options
    # Over thousands of tokens SDPA, with cuDNN behind it, is faster than FlashAttention-2.
    resource_defaults: ClassVar = {
        "vit_attn": {"backend": "dense"},
        "predictor_attn": {"backend": "dense"},
    }

    def declare(self) -> None:
        config = self.config = self.checkpoint.config(VJepa2Config)
        self.normalisation = read_normalisation(self.checkpoint, config)
        limits: dict[str, Any] = {"max_batch": 4, "max_cpu_batch": 2}
        vit_attn = config.encoder.attention("vit_attn")
        attn = config.predictor.attention("predictor_attn")
        encoder = lazy("mstar.model.vjepa2.network:load_encoder", config, self.normalisation)
        self.video_encoder = Node("video_encoder", encoder, [vit_attn], **limits)
        predictor = lazy("mstar.model.vjepa2.network:load_predictor", config)
        self.predictor = Node("predictor", predictor, [attn], **limits)
        self.rollout_predictor = Node("rollout_predictor", predictor, [attn], **limits)
        self.encode_only = self.video_encoder.walk("prefill_video_encoder_only", "encode")
        self.encode = self.video_encoder.walk("prefill_video", "encode")
        self.fill = self.predictor.walk("prefill_video", "fill")
        self.encode_past = self.video_encoder.walk("prefill_video_rollout", "encode")
        self.extend = self.rollout_predictor.walk("prefill_video_rollout", "extend")

    def prepare(self, request: GenerateRequest, options: VJepa2Options) -> MaskedPrompt:
        config, tubelet = self.config, self.config.tubelet_size
        _check_options(options, tubelet)
        most, edge = config.frames_per_clip, config.shortest_edge
        clip = read_clip(files_of(request), options.num_frames, most, edge)
        clip.order += clip.order[-1:] * (-len(clip) % tubelet)
        tokens = len(clip) // tubelet * config.tokens_per_step
        context, target = _places(options, tokens)
        self.check_segments("vit_attn", [tokens])
        if not options.skip_predictor:
            predicted = config.tokens_per_step if options.rollout_horizon else len(target)
            self.check_segments("predictor_attn", [len(context) + predicted])
        return MaskedPrompt(
            prompt_tokens=tokens,
            tensor_dtype=options.latent_dtype,
            clip=clip,
            options=options,
            context=context,
            target=target,
        )

    async def run(self, request: Request, prompt: MaskedPrompt) -> None:
        clip, options = prompt.clip, prompt.options
        encode_only, encode_past, encode, fill = (
            walk.alone() if prompt.prompt_tokens >= _LONG_CLIP else walk
            for walk in (self.encode_only, self.encode_past, self.encode, self.fill)
        )
        if options.skip_predictor:
            output_latents(request, clip.encode(encode_only, options.form))
        elif steps := options.rollout_horizon:
            roll_out(request, self.extend, options, steps, latents=clip.encode(encode_past))
        else:
            latents, context, target = clip.encode(encode), prompt.context, prompt.target
            filled = fill(latents=latents, context=context, target=target, form=options.form)
            output_latents(request, filled)


def _check_options(options: VJepa2Options, tubelet: int) -> None:
    if (options.num_frames or 0) % tubelet:
        raise BadRequest(f"num_frames must be a multiple of {tubelet}")
    if options.skip_predictor:
        options.refuse_idle("with skip_predictor", "rollout_horizon", *_MASKS)
    if options.rollout_horizon is None:
        options.refuse_idle("without rollout_horizon", "stream_rollout")
    elif options.rollout_horizon > MAX_HORIZON:
        raise BadRequest(f"rollout_horizon may be {MAX_HORIZON} at most")
    else:
        options.refuse_idle("in a rollout", *_MASKS)


def _places(options: VJepa2Options, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """The context and the target. With neither, both are everything; one implies the rest."""
    everything, given = np.arange(tokens), {}
    for name in _MASKS:
        if (mask := getattr(options, name)) is not None:
            # On a GPU an index out of range would take the whole worker down.
            if max(mask) >= tokens:
                raise BadRequest(f"{name} names token {max(mask)}, and the clip has {tokens}")
            if len(set(mask)) < len(mask):
                raise BadRequest(f"{name} names a token twice")
            given[name] = np.array(mask)
    rest = everything
    if len(given) == 1:
        [(name, mask)] = given.items()
        if not len(rest := np.setdiff1d(everything, mask)):
            raise BadRequest(f"{name} covers the whole clip, so the other mask must be given too")
    return given.get("context_mask", rest), given.get("target_mask", rest)
