"""Text and pictures in; text, a picture, or a plan and its picture out."""

import itertools
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from mstar import graph
from mstar.model.bagel import config
from mstar.model.bagel.options import (
    BagelOptions,
    BagelSettings,
    Phase,
    plan_phases,
    refuse_idle_options,
)
from mstar.model.bagel.pictures import Picture, View, read_picture
from mstar.model.bagel.prompt import PATCH, BagelPrompt, Canvas, Markers, Piece

_PLAN_TOKENS = 1000
# The checkpoint's generation config is that of the Qwen it came from.
_GREEDY = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


class Bagel(graph.TextModel):
    default_weights = "ByteDance-Seed/BAGEL-7B-MoT"
    extra_files = (config.WEIGHTS, config.AUTOENCODER_WEIGHTS)
    input_modalities = ("text", "image")
    output_modalities = ("text", "image")
    tasks = ("chat",)
    options_type = BagelOptions
    settings_type = BagelSettings
    chat_template = Path(__file__).with_name("chat_template.jinja").read_text()

    def declare(self) -> None:
        self.config = config.read_config(self.checkpoint)
        self.placeholders["image"] = PATCH
        self._declare_codecs()
        attention, rows = [self.config.llm.attention()], self.settings.pictures_per_step
        llm = graph.lazy("mstar.model.bagel.network:load_language_model", self.config)
        self.LLM = graph.TokenNode(
            "LLM",
            llm,
            attention,
            vocab_size=self.config.llm.vocab_size,
            prefill="prefill_text",
            parallel=("tp",),
            max_batch=rows,
        )
        self.prefill_vit = self.LLM.token_walk("prefill_vit")
        self.prefill_vae = self.LLM.token_walk("prefill_vae")
        self.sample_noise = self.LLM.walk("image_gen", "sample_noise")
        self.flow = self.LLM.walk("image_gen", "flow")
        self.guided_flow = self.LLM.walk("image_gen", "guided_flow")
        self.LLM_cfg_text, self.LLM_cfg_img = (
            graph.Node(name, llm, attention, max_batch=rows, optional=True, parallel=("tp",))
            for name in ("LLM_cfg_text", "LLM_cfg_img")
        )
        combiner = graph.lazy("mstar.model.bagel.guidance:load_combiner")
        self.combine_cfg = graph.Node("combine_cfg", combiner, optional=True)
        # The LLM does the part of each of these that a config leaves out.
        self._spread = {
            "cfg_text": self.LLM_cfg_text.walk("image_gen_cfg", "velocity"),
            "cfg_img": self.LLM_cfg_img.walk("image_gen_cfg", "velocity"),
            "combine": self.combine_cfg.walk("image_gen_cfg", "combine"),
        }
        self.velocity = self.LLM.walk("image_gen", "velocity")
        self.combine = self.LLM.walk("image_gen", "combine")

    def _declare_codecs(self) -> None:
        self.vit_encoder = graph.Node(
            "vit_encoder",
            graph.lazy("mstar.model.bagel.vision:load_patch_encoder", self.config),
            [self.config.vit.attention()],
            max_batch=8,
            max_cpu_batch=2,
            beside="LLM",
            parallel=("tp", "sp"),
        )
        # One picture fills a GPU, and takes gigabytes on its way through.
        encoder = graph.lazy("mstar.model.bagel.latents:LatentEncoder", self.config)
        self.vae_encoder = graph.Node("vae_encoder", encoder, max_batch=1, beside="LLM")
        decoder = graph.lazy("mstar.model.bagel.latents:LatentDecoder", self.config)
        self.vae_decoder = graph.Node("vae_decoder", decoder, max_batch=1, beside="LLM")
        self.encode_patches = self.vit_encoder.walk("prefill_vit", "encode")
        self.encode_latents = self.vae_encoder.walk("prefill_vae", "encode")
        self.decode_latents = self.vae_decoder.walk("image_gen", "decode")

    @cached_property
    def markers(self) -> Markers:
        return Markers.of(self.tokenizer)

    @cached_property
    def end_tokens(self) -> list[int]:
        return sorted({*super().end_tokens, self.config.llm.eos_token_id})

    def warm_up(self) -> None:
        super().warm_up()
        _ = self.markers

    def prepare(self, request: graph.GenerateRequest, options: BagelOptions) -> BagelPrompt:
        outputs = request.output_modalities or ["text"]
        makes_image, markers = "image" in outputs, self.markers
        thinks = (
            makes_image and "text" in outputs if options.think_mode is None else options.think_mode
        )
        given = [name for name, value in request.options.items() if value is not None]
        refuse_idle_options(given, outputs, thinks)
        if makes_image or request.media:
            options.refuse(["prompt_logprobs"], "cannot go with pictures in this model")
        ids = self._frame(self.prompt_ids(request, self.LLM, "kv_cache"), makes_image, thinks)
        pictures: list[Picture] = []

        def read(file: graph.Media, room: int) -> list[Picture]:
            pictures.append(read_picture(file, self.config, with_latents=makes_image))
            self.check_segments("vit_attn", [picture.vit.tokens for picture in pictures])
            return pictures[-1:]

        marks, asked = {"image": markers.patch}, options.max_output_tokens
        pieces = self.expand_placeholders(ids, request.media, marks, "kv_cache", read, asked)
        length = sum(map(len, pieces))
        canvas = self._canvas(options, pictures) if makes_image else None
        *context, last = pieces
        assert isinstance(last, list)
        starts = [place for place, token in enumerate(last) if token == markers.text_start]
        cut = starts[-1] if makes_image and starts else 0
        unset = {name: value for name, value in _GREEDY.items() if getattr(options, name) is None}
        return BagelPrompt(
            ids=ids,
            media_key=pictures[0].vit.key if pictures else b"",
            prompt_tokens=length,
            context=[piece for piece in (*context, last[:cut]) if piece],
            ending=last[cut:],
            canvas=canvas,
            thinks=thinks,
            sampling=self.sampling(structs.replace(options, **unset)),
            max_tokens=self._text_budget(length, asked, canvas, thinks),
        )

    def _frame(self, ids: list[int], makes_image: bool, thinks: bool) -> list[int]:
        """Adds think mode's instruction. The marker that opens a reply goes only before text."""
        start, settings = self.markers.text_start, self.settings
        if thinks:
            instruction = (
                settings.planning_instruction if makes_image else settings.reasoning_instruction
            )
            ids = [start, *self.tokenizer.encode(instruction), self.markers.text_end, *ids]
        if makes_image:
            return ids[:-1] if ids[-1] == start else ids
        return [*ids, start] if ids[-1] == self.markers.patch else ids

    def _canvas(self, options: BagelOptions, pictures: list[Picture]) -> Canvas:
        unit, most = self.config.latent_pixels, self.config.largest_side
        source = pictures[-1].views[0].pixels.shape[:2] if pictures else (most, most)
        given = (options.height, options.width)
        height, width = (own if s is None else s for s, own in zip(given, source, strict=True))
        if any(side % unit or not unit <= side <= most for side in (width, height)):
            raise graph.BadRequest(
                f"width and height must be multiples of {unit} up to {most}, not {width} x {height}"
            )
        return Canvas(height // unit, width // unit, plan_phases(options, edits=bool(pictures)))

    def _text_budget(
        self, length: int, asked: int | None, canvas: Canvas | None, thinks: bool
    ) -> int:
        if canvas is None:
            return self.output_budget("kv_cache", length, asked)
        # A plan lies between two markers.
        needed, capacity = length + canvas.tokens + 2 * thinks, self.capacity["kv_cache"]
        if needed + (asked or thinks) > capacity:
            raise graph.ContextLengthExceeded(
                capacity,
                f"the prompt ({length} tokens){', the plan' * thinks} and the picture to make "
                f"({canvas.tokens}) exceed the limit of {capacity}",
            )
        return asked or min(_PLAN_TOKENS, capacity - needed)

    async def run(self, request: graph.Request, prompt: BagelPrompt) -> None:
        main = request.sequence("kv_cache")
        for piece in prompt.context:
            self._read(piece, main)
        if prompt.canvas is None:
            self._write(request, prompt, prompt.ending, main)
            return
        sequences = {"main": main} | self._contrasts(request, prompt, prompt.canvas, main)
        if prompt.thinks:
            opening, end = [*prompt.ending, self.markers.text_start], self.markers.text_end
            last = await self._write(request, prompt, opening, main)
            self.LLM.decode([last] if last == end else [last, end], main)
        elif prompt.ending:
            self.LLM.prefill(prompt.ending, main)
        scratch = {
            name: _at_one_position(sequence, prompt.canvas.tokens, commit=False)
            for name, sequence in sequences.items()
        }
        latents = self.sample_noise(rows=prompt.canvas.rows, columns=prompt.canvas.columns)
        for phase in prompt.canvas.phases:
            latents = self._denoise(request, latents, phase, scratch)
        request.output("image", self.decode_latents(latents=latents))

    def _read(self, piece: Piece, sequence: graph.Sequence) -> None:
        if isinstance(piece, list):
            self.LLM.prefill(piece, sequence)
            return
        if view := piece.vae:
            # Seeded by the picture, so that what it leaves in the cache can serve other requests.
            latents = self.encode_latents(pixels=view.pixels, seed=int.from_bytes(view.key[:7]))
            mark = self.markers.latent
            self._read_view(self.prefill_vae, view, latents, mark, sequence, latent_token=mark)
        patches = self.encode_patches(pixels=piece.vit.pixels)
        self._read_view(self.prefill_vit, piece.vit, patches, self.markers.patch, sequence)

    def _read_view(
        self,
        walk: graph.TokenWalk,
        view: View,
        embeddings: graph.Ref,
        mark: int,
        sequence: graph.Sequence,
        **inputs: Any,
    ) -> None:
        ids = [self.markers.picture_start, *[mark] * view.tokens, self.markers.picture_end]
        segment = _at_one_position(sequence, len(ids), commit=True)
        walk(ids, segment, splice=graph.Splice(mark, [embeddings], [view.key]), **inputs)

    def _write(
        self, request: graph.Request, prompt: BagelPrompt, ids: list[int], main: graph.Sequence
    ) -> graph.Ref:
        """Gives the last token, which is not in the cache."""
        text = request.stream("new_token") if "text" in request.output_modalities else None
        if text:
            request.output("text", text)
        sampling, limit = prompt.sampling, prompt.max_tokens - 1
        first = self.LLM.prefill(ids, main, sampling=sampling, emit=text)
        return self.LLM.decode.loop(first, main, sampling=sampling, limit=limit, emit=text)

    def _contrasts(
        self, request: graph.Request, prompt: BagelPrompt, canvas: Canvas, main: graph.Sequence
    ) -> dict[str, graph.Sequence]:
        """The sequences that guidance needs besides `main`, and that would differ from it."""
        guidance = next((phase.guidance for phase in canvas.phases if phase.guidance), None)
        contrasts = {}
        if guidance and (prompt.ending or prompt.thinks):
            contrasts["cfg_text"] = main.fork("cfg_text")
        words = [token for token in prompt.ids if token != self.markers.patch]
        if guidance and guidance["image_scale"] > 1 and (words != prompt.ids or prompt.thinks):
            contrasts["cfg_img"] = request.sequence("kv_cache", "cfg_img")
            if words:
                self.LLM.prefill(words, contrasts["cfg_img"])
        return contrasts

    def _denoise(
        self,
        request: graph.Request,
        latents: graph.Ref,
        phase: Phase,
        scratch: dict[str, graph.Segment],
    ) -> graph.Ref:
        times, markers = phase.times, [self.markers.picture_start, self.markers.picture_end]
        resident: dict[str, Any] = {"limit": len(times) - 1, "times": times, "markers": markers}
        if phase.guidance is None or len(scratch) == 1:
            return self.flow.loop(latents, scratch["main"], **resident)
        mixing: dict[str, Any] = {"guidance": phase.guidance, "branches": list(scratch)}
        placed = {part: walk for part, walk in self._spread.items() if request.is_placed(walk.node)}
        if not placed:
            return self.guided_flow.loop(latents, *scratch.values(), **resident, **mixing)
        combine = placed.get("combine", self.combine)
        for now, then in itertools.pairwise(times):
            velocities = [
                placed.get(name, self.velocity)(segment, latents=latents, time=now, markers=markers)
                for name, segment in scratch.items()
            ]
            latents = combine(latents=latents, velocities=velocities, span=now - then, **mixing)
        return latents


def _at_one_position(sequence: graph.Sequence, length: int, commit: bool) -> graph.Segment:
    """A picture's tokens all see each other, and share a position."""
    offsets = np.zeros((1, length), int)
    return sequence.segment(length, causal=False, commit=commit, advance=1, offsets=offsets)
