"""Text, pictures and videos in, text out."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct, field

from mstar import graph
from mstar.model.common.decoder.model import write_text
from mstar.model.common.qwen_vision.config import read_preprocessing
from mstar.model.common.qwen_vision.positions import AXES, UNIT, Placed, Timeline, grid
from mstar.model.common.qwen_vision.views import MAX_FRAME_TOKENS, View, VisionProcessor
from mstar.model.qwen3_5 import config as files
from mstar.model.qwen3_5.config import Qwen35Config


class TemplateOptions(Struct):
    enable_thinking: bool | None = None


class Qwen35Options(graph.ChatOptions, kw_only=True):
    # None leaves it to the chat template.
    enable_thinking: bool | None = None
    # Where the makers' examples put that option.
    chat_template_kwargs: TemplateOptions = field(default_factory=TemplateOptions)
    # None takes the checkpoint's rate.
    video_fps: Annotated[float, Meta(gt=0, le=60)] | None = None
    max_video_frames: Annotated[int, Meta(ge=1, le=256)] = 32


@dataclass(kw_only=True)
class ViewPrompt(graph.TextPrompt):
    views: list[View]
    placed: Placed


class Qwen35(graph.TextModel):
    default_weights = "Qwen/Qwen3.5-0.8B"
    input_modalities = ("text", "image", "video")
    options_type = Qwen35Options
    tasks = ("chat", "completions")

    def declare(self) -> None:
        self.config = self.checkpoint.config(Qwen35Config)
        self.preprocessing = read_preprocessing(self.checkpoint)
        self._video = files.read_video_preprocessing(self.checkpoint, self.preprocessing)
        text, vision = self.config.text_config, self.config.vision_config
        self._processor = VisionProcessor(vision, self.preprocessing)
        for modality, mark in (("image", files.IMAGE), ("video", files.VIDEO)):
            self.placeholders[modality] = files.VISION_START + mark + files.VISION_END
        tower = graph.lazy("mstar.model.qwen3_5.network:load_tower", vision, self.preprocessing)
        self.vit_encoder = graph.Node(
            "vit_encoder", tower, [vision.attention()], max_batch=16, max_cpu_batch=2
        )
        self.encode_view = self.vit_encoder.walk("prefill", "encode")
        llm = graph.lazy("mstar.model.qwen3_5.network:load_hybrid", text)
        attn = text.attention(layers=text.layer_types.count("full_attention"), position_axes=AXES)
        self.LLM = graph.TokenNode("LLM", llm, [attn, text.state()], vocab_size=text.vocab_size)

    def template_variables(self, request: graph.GenerateRequest) -> dict[str, Any]:
        thinks = _asks_to_think(request)
        # A grammar holds from the first token, so it leaves no room for thoughts.
        if thinks is None and _has_format(request):
            thinks = False
        return {} if thinks is None else {"enable_thinking": thinks}

    def prepare(self, request: graph.GenerateRequest, options: Qwen35Options) -> ViewPrompt:
        self._check_thinking(request)
        timeline, views = self._expand(request, options)
        ids = timeline.ids.tolist()
        return ViewPrompt(
            ids=ids,
            views=views,
            placed=timeline.place(),
            media_key=views[0].key if views else b"",
            prompt_tokens=len(ids),
            sampling=self.sampling(options),
            max_tokens=self.output_budget("kv_cache", len(ids), options.max_output_tokens),
        )

    async def run(self, request: graph.Request, prompt: ViewPrompt) -> None:
        views = prompt.views
        embeddings = [self.encode_view(pixels=view.pixels) for view in views]
        splice = graph.Splice(self.config.image_token_id, embeddings, [view.key for view in views])
        kv, state = request.sequence("kv_cache"), request.sequence("recurrent_state")
        segment = prompt.placed.segment(kv) if views else kv
        write_text(self.LLM, request, prompt, segment, state, splice=splice)

    def _check_thinking(self, request: graph.GenerateRequest) -> None:
        thinks = _asks_to_think(request)
        if thinks is not None and request.raw_prompt is not None:
            raise graph.BadRequest(
                "enable_thinking is for the chat template, which a raw prompt skips"
            )
        if thinks and _has_format(request):
            raise graph.BadRequest(
                "enable_thinking cannot go with response_format: all of it is JSON"
            )

    def _expand(
        self, request: graph.GenerateRequest, options: Qwen35Options
    ) -> tuple[Timeline, list[View]]:
        config, media = self.config, request.media
        ids = self.prompt_ids(request, self.LLM, "kv_cache")
        marks = {"image": config.image_token_id, "video": config.video_token_id}
        found = [token for token in ids if token in marks.values()]
        if found != [marks[file.modality] for file in media]:
            raise graph.BadRequest(
                f"the prompt has {len(found)} marks for {len(media)} files; in their order, each "
                f"picture needs one {files.IMAGE} and each video one {files.VIDEO}"
            )
        opening, closing = config.vision_start_token_id, config.vision_end_token_id
        views: list[View] = []

        def show(view: View) -> Timeline:
            views.append(view)
            patches = config.vision_config.spatial_merge_size**2
            self.check_segments("vit_attn", [each.tokens * patches for each in views])
            # A view of a video is spliced in like a picture, so one mark serves both.
            placeholders = np.full(view.tokens, config.image_token_id)
            return Timeline.of_block(placeholders, UNIT * grid(view.rows, view.columns))

        def read(file: graph.Media, room: int) -> Iterator[list[int] | Timeline]:
            if file.modality == "image":
                yield show(self._processor.picture(file))
                return
            rate, most = options.video_fps or self._video.fps or 2.0, options.max_video_frames
            for view in self._processor.video(file, rate, most, self._frame_areas):
                time = self.tokenizer.encode(f"<{view.second:.1f} seconds>")
                yield from ([*time, opening], show(view), [closing])

        # Each view of a video gets a pair of its own in place of that around the mark.
        for place in reversed(range(len(ids))) if marks["video"] in found else ():
            if ids[place : place + 3] == [opening, marks["video"], closing]:
                ids = [*ids[:place], marks["video"], *ids[place + 3 :]]
        asked = options.max_output_tokens
        pieces = self.expand_placeholders(ids, media, marks, "kv_cache", read, asked)
        return Timeline.join(pieces), views

    def _frame_areas(self, frames: int) -> tuple[float, float]:
        bounds, cap = self._video.size, MAX_FRAME_TOKENS * self.config.vision_config.token_side**2
        return bounds.shortest_edge / frames, min(bounds.longest_edge / frames, cap)

    @cached_property
    def end_tokens(self) -> list[int]:
        """A base model's files all leave out the token that ends a turn."""
        # Not `self.tokenizer`, which a worker would then keep.
        markers = graph.Tokenizer(self.tokenizer_files).encode("".join(files.END_TOKENS))
        own = markers if len(markers) == len(files.END_TOKENS) else []
        return sorted({*super().end_tokens, *(n for n in own if n < self.LLM.vocab_size)})


def _asks_to_think(request: graph.GenerateRequest) -> bool | None:
    places = request.options, request.options.get("chat_template_kwargs", {})
    choices = {place.get("enable_thinking") for place in places} - {None}
    if len(choices) > 1:
        raise graph.BadRequest("enable_thinking and chat_template_kwargs disagree")
    return choices.pop() if choices else None


def _has_format(request: graph.GenerateRequest) -> bool:
    return bool((request.options.get("response_format") or {}).get("type", "text") != "text")
