"""Text, pictures and videos in, text out: how Qwen3-VL and Qwen3.5 serve a request."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta

from mstar import graph
from mstar.model.common.decoder.model import write_text
from mstar.model.common.qwen_vision.config import (
    ViewConfig,
    VisionConfig,
    read_preprocessing,
    read_video_preprocessing,
)
from mstar.model.common.qwen_vision.positions import UNIT, Placed, Timeline, grid
from mstar.model.common.qwen_vision.views import MAX_FRAME_TOKENS, View, VisionProcessor

VISION_START, VISION_END = "<|vision_start|>", "<|vision_end|>"
IMAGE, VIDEO = "<|image_pad|>", "<|video_pad|>"
END_TOKENS = ("<|endoftext|>", "<|im_end|>")


class ViewOptions(graph.ChatOptions, kw_only=True):
    # None takes the checkpoint's rate.
    video_fps: Annotated[float, Meta(gt=0, le=60)] | None = None
    max_video_frames: Annotated[int, Meta(ge=1, le=256)] = 32


@dataclass(kw_only=True)
class ViewPrompt(graph.TextPrompt):
    views: list[View]
    placed: Placed


class ViewModel(graph.TextModel):
    """A text-only checkpoint gets no `vit_encoder`, and takes only text."""

    input_modalities: tuple[str, ...] = ("text", "image", "video")
    options_type: ClassVar[type[graph.Options]] = ViewOptions
    tasks = ("chat", "completions")
    config_type: ClassVar[type[ViewConfig]]

    def declare(self) -> None:
        given = self.checkpoint.config(dict)
        nested = given if "text_config" in given else {"text_config": given}
        self.config = self.checkpoint.convert("config.json", nested, self.config_type)
        if self.config.vision_config:
            self._declare_encoder(self.config.vision_config)
        else:
            self.input_modalities = ("text",)
        self.LLM = self.declare_llm(self.config)

    def declare_llm(self, config: Any) -> graph.TokenNode:
        """The node "LLM", with the cache "kv_cache"."""
        raise NotImplementedError

    def _declare_encoder(self, vision: VisionConfig) -> None:
        self._vision, self.preprocessing = vision, read_preprocessing(self.checkpoint)
        self._video = read_video_preprocessing(self.checkpoint, self.preprocessing)
        self._processor = VisionProcessor(vision, self.preprocessing)
        for modality, mark in (("image", IMAGE), ("video", VIDEO)):
            self.placeholders[modality] = VISION_START + mark + VISION_END
        tower = graph.lazy(
            "mstar.model.common.qwen_vision.loading:load_tower", vision, self.preprocessing
        )
        self.vit_encoder = graph.Node(
            "vit_encoder", tower, [vision.attention()], max_batch=16, max_cpu_batch=2
        )
        self.encode_view = self.vit_encoder.walk("prefill", "encode")

    def prepare(self, request: graph.GenerateRequest, options: ViewOptions) -> ViewPrompt:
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
        kv = request.sequence("kv_cache")
        slots = [r for r in self.LLM.resources if isinstance(r, graph.RecurrentState)]
        states = [request.sequence(resource.name) for resource in slots]
        segment = prompt.placed.segment(kv) if views else kv
        write_text(self.LLM, request, prompt, segment, *states, splice=splice)

    def _expand(
        self, request: graph.GenerateRequest, options: ViewOptions
    ) -> tuple[Timeline, list[View]]:
        config, media = self.config, request.media
        ids = self.prompt_ids(request, self.LLM, "kv_cache")
        if not config.vision_config:
            return Timeline.of_line(ids), []
        marks = {"image": config.image_token_id, "video": config.video_token_id}
        found = [token for token in ids if token in marks.values()]
        if found != [marks[file.modality] for file in media]:
            raise graph.BadRequest(
                f"the prompt has {len(found)} marks for {len(media)} files; in their order, each "
                f"picture needs one {IMAGE} and each video one {VIDEO}"
            )
        opening, closing = config.vision_start_token_id, config.vision_end_token_id
        views: list[View] = []

        def show(view: View) -> Timeline:
            views.append(view)
            patches = self._vision.spatial_merge_size**2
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
        bounds, cap = self._video.size, MAX_FRAME_TOKENS * self._vision.token_side**2
        return bounds.shortest_edge / frames, min(bounds.longest_edge / frames, cap)

    @cached_property
    def end_tokens(self) -> list[int]:
        """A base model's files all leave out the token that ends a turn."""
        # Not `self.tokenizer`, which a worker would then keep.
        markers = graph.Tokenizer(self.tokenizer_files).encode("".join(END_TOKENS))
        own = markers if len(markers) == len(END_TOKENS) else []
        return sorted({*super().end_tokens, *(n for n in own if n < self.LLM.vocab_size)})
