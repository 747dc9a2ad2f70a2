"""What a request and a config may choose, and the schedule of denoising that follows from it."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict

from msgspec import Meta, Struct

from mstar.graph import BadRequest, ChatOptions, Options
from mstar.graph.grammar.reply import FORMAT_OPTIONS

Renorm = Literal["global", "channel", "text_channel"]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Scale = Annotated[float, Meta(ge=0, le=100)]


class BagelSettings(Struct, kw_only=True):
    pictures_per_step: Annotated[int, Meta(ge=1, le=64)] = 2
    # What think mode puts before the prompt, when the reply is text and when it is a picture.
    reasoning_instruction: str = (
        "Work out your reasoning before you reply. "
        "Write it between <think> and </think>, and give the answer after that."
    )
    planning_instruction: str = (
        "Plan the image before you generate it. "
        "Write the plan between <think> and </think>, and give the image after that."
    )


class BagelOptions(ChatOptions, kw_only=True):
    """Guidance options left as None depend on whether the prompt has a picture."""

    # None thinks only if both text and a picture are asked for.
    think_mode: bool | None = None
    width: int | None = None
    height: int | None = None
    num_timesteps: Annotated[int, Meta(ge=2, le=250)] = 50
    timestep_shift: Annotated[float, Meta(ge=0.1, le=100)] = 3.0
    cfg_text_scale: _Scale = 4.0
    cfg_img_scale: _Scale | None = None
    cfg_interval: Annotated[list[_Share], Meta(min_length=2, max_length=2)] | None = None
    cfg_renorm_type: Renorm | None = None
    cfg_renorm_min: _Share = 0.0

    def __post_init__(self) -> None:
        if self.cfg_interval and self.cfg_interval[0] > self.cfg_interval[1]:
            raise ValueError("cfg_interval is [low, high]")
        if self.cfg_text_scale <= 1 < (self.cfg_img_scale or 1):
            raise ValueError("cfg_img_scale needs a cfg_text_scale above 1")

    @classmethod
    def output_of(cls, name: str) -> str | None:
        return "text" if name in _OF_TEXT else "image" if name in _OF_PICTURES else None


_OF_TEXT = set(ChatOptions.__struct_fields__) - set(Options.__struct_fields__)
_OF_PICTURES = {*BagelOptions.__struct_fields__} - {*ChatOptions.__struct_fields__, "think_mode"}


def refuse_idle_options(given: Collection[str], outputs: Collection[str], thinks: bool) -> None:
    if "image" not in outputs:
        idle, reason = _OF_PICTURES, "is for image output"
    elif thinks:
        idle = {"stop", *FORMAT_OPTIONS} | ({"logprobs"} if "text" not in outputs else set())
        reason = "cannot apply to a picture's plan"
    elif "text" in outputs:
        raise BadRequest("the text beside a picture is its plan, so it needs think_mode")
    else:
        idle, reason = _OF_TEXT, "is for text, and a picture has none without think_mode"
    if found := idle.intersection(given):
        raise BadRequest(f"{min(found)!r} {reason}")


class Guidance(TypedDict):
    text_scale: float
    image_scale: float
    renorm: Renorm
    renorm_min: float


@dataclass(frozen=True)
class Phase:
    """Steps from each time to the next, which are all guided or all not."""

    times: list[float]
    guidance: Guidance | None


def plan_phases(options: BagelOptions, edits: bool) -> list[Phase]:
    image_scale = options.cfg_img_scale
    guidance = Guidance(
        text_scale=options.cfg_text_scale,
        image_scale=(2.0 if edits else 1.0) if image_scale is None else max(1.0, image_scale),
        renorm=options.cfg_renorm_type or ("text_channel" if edits else "global"),
        renorm_min=options.cfg_renorm_min,
    )
    low, high = options.cfg_interval or (0.0 if edits else 0.4, 1.0)
    steps, shift = options.num_timesteps - 1, options.timestep_shift
    # Rounded, so that a time on the interval's edge does not fall to either side by chance.
    times = [round(shift * n / (steps + (shift - 1) * n), 9) for n in range(steps, -1, -1)]
    phases = []
    for guided, run in itertools.groupby(
        range(steps), lambda step: options.cfg_text_scale > 1 and low < times[step] <= high
    ):
        numbers = list(run)
        phases.append(Phase(times[numbers[0] : numbers[-1] + 2], guidance if guided else None))
    return phases
