"""What a request to either V-JEPA family may ask for, and how the latents reach it."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from mstar.graph import Options, Request, Segment, Walk

# Two names for one output.
LATENTS = ("video", "tensor")


class ClipOptions(Options, kw_only=True):
    num_frames: Annotated[int, Meta(ge=1, le=128)] | None = None
    skip_predictor: bool = False
    rollout_horizon: Annotated[int, Meta(ge=1)] | None = None
    stream_rollout: bool = False
    pooling: Literal["none", "mean"] = "none"
    latent_dtype: Literal["float32", "float16"] = "float32"

    @property
    def form(self) -> dict[str, Any]:
        """The arguments of `latents.for_client`."""
        return {"dtype": self.latent_dtype, "pooled": self.pooling == "mean"}

    def refuse_idle(self, when: str, *names: str) -> None:
        self.refuse(names, f"has no effect {when}")


def output_latents(request: Request, source: Any) -> None:
    for modality in LATENTS:
        if modality in request.output_modalities:
            request.output(modality, source)


def roll_out(
    request: Request, walk: Walk, options: ClipOptions, steps: int, *state: Segment, **inputs: Any
) -> None:
    """Loop `walk`, which ends in `latents.rollout_step`, and output its last predictions."""
    stream = request.stream("rollout") if options.stream_rollout else None
    whole = walk.loop(
        None,
        *state,
        limit=steps,
        emit=stream,
        outputs=[steps - (options.rollout_horizon or steps), steps],
        streams=options.stream_rollout,
        form=options.form,
        **inputs,
    )
    output_latents(request, stream or whole)
