"""Pictures, videos and text in, text out."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta, structs

from mstar import graph
from mstar.model.common.decoder.model import write_text
from mstar.model.smolvlm.config import Preprocessing, SmolVLMConfig
from mstar.model.smolvlm.tiles import IMAGE, Tiler


class SmolVLMOptions(graph.ChatOptions, kw_only=True):
    video_fps: Annotated[float, Meta(gt=0, le=60)] = 1.0
    max_video_frames: Annotated[int, Meta(ge=1, le=64)] = 16


@dataclass(kw_only=True)
class PicturePrompt(graph.TextPrompt):
    tiles: list[np.ndarray]
    tile_keys: list[bytes]


class SmolVLM(graph.TextModel):
    default_weights = "HuggingFaceTB/SmolVLM-256M-Instruct"
    input_modalities = ("text", "image", "video")
    options_type = SmolVLMOptions
    tasks = ("chat", "completions")

    def declare(self) -> None:
        self.config = self.checkpoint.config(SmolVLMConfig)
        self.preprocessing = self.checkpoint.processor(
            "image_processor",
            Preprocessing,
            "idefics3.image_processing_pil_idefics3:Idefics3ImageProcessorPil",
        )
        self._tiler = Tiler(self.preprocessing)
        self.placeholders |= {"image": IMAGE, "video": IMAGE}
        text, vision = self.config.text_config, self.config.vision_config
        encoder = graph.lazy(
            "mstar.model.smolvlm.network:load_encoder", self.config, self.preprocessing
        )
        self.vit_encoder = graph.Node(
            "vit_encoder", encoder, [vision.attention()], max_cpu_batch=2, parallel=("tp", "sp")
        )
        self.encode_tile = self.vit_encoder.walk("prefill")
        self.LLM = graph.TokenNode(
            "LLM",
            graph.lazy("mstar.model.smolvlm.network:load_decoder", text),
            [text.attention()],
            vocab_size=text.vocab_size,
            parallel=("tp", "sp"),
        )

    def prepare(self, request: graph.GenerateRequest, options: SmolVLMOptions) -> PicturePrompt:
        tiles: list[np.ndarray] = []

        def read(file: graph.Media, room: int) -> Iterator[list[int]]:
            for tiling in self._tiler(file, options.video_fps, options.max_video_frames):
                tiles.extend(tiling.tiles)
                self.check_segments("vit_attn", [self.config.patches_per_side**2] * len(tiles))
                yield self.tokenizer.encode(tiling.prompt(self.config.tokens_per_tile))

        ids = self.prompt_ids(_videos_as_pictures(request), self.LLM, "kv_cache")
        marks = dict.fromkeys(("image", "video"), self.config.image_token_id)
        asked = options.max_output_tokens
        pieces = self.expand_placeholders(ids, request.media, marks, "kv_cache", read, asked)
        ids = [token for piece in pieces for token in piece]
        keys = [hashlib.sha256(tile.tobytes()).digest() for tile in tiles]
        return PicturePrompt(
            ids=ids,
            tiles=tiles,
            tile_keys=keys,
            media_key=keys[0] if keys else b"",
            prompt_tokens=len(ids),
            sampling=self.sampling(options),
            max_tokens=self.output_budget("kv_cache", len(ids), asked),
        )

    async def run(self, request: graph.Request, prompt: PicturePrompt) -> None:
        embeddings = [self.encode_tile(tile=tile) for tile in prompt.tiles]
        splice = graph.Splice(self.config.image_token_id, embeddings, prompt.tile_keys)
        write_text(self.LLM, request, prompt, request.sequence("kv_cache"), splice=splice)


def _videos_as_pictures(request: graph.GenerateRequest) -> graph.GenerateRequest:
    """For the chat template, which has a mark for pictures only."""
    mark = graph.Media("image", b"")
    messages = [
        structs.replace(turn, parts=[p if isinstance(p, str) else mark for p in turn.parts])
        for turn in request.messages
    ]
    return structs.replace(request, messages=messages)
