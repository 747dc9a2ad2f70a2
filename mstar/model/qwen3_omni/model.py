"""The Thinker's tokens stream to the Talker, and the Talker's frames to Code2Wav."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
from msgspec import Meta

from mstar import graph
from mstar.model.common.qwen_audio.config import HOP
from mstar.model.common.qwen_vision.config import read_preprocessing
from mstar.model.common.qwen_vision.positions import AXES, Placed, Timeline
from mstar.model.common.speech import SpeechPrompt, prepare_passages
from mstar.model.common.talker.model import (
    ChunkSettings,
    TalkerModel,
    TalkerPassage,
    plausible_frames,
)
from mstar.model.qwen3_omni import options as choices
from mstar.model.qwen3_omni.config import SAMPLE_RATE, TalkerDefaults, read_config
from mstar.model.qwen3_omni.inputs import Attachment, MediaReader
from mstar.model.qwen3_omni.options import OmniOptions
from mstar.model.qwen3_omni.prompt import talker_prompt

# The makers' default length of a reply. Its speech about fills the Talker's.
_SPOKEN_TOKENS = 1024
# The Talker reads a long prompt in parts, so that its listeners get frames in between.
_TALKER_PART = 512
_PASSAGE_CHARACTERS = 400
_READ_ALOUD = "<|im_start|>user\nRead this aloud: {}<|im_end|>\n<|im_start|>assistant\n"
_ALIASES = dict.fromkeys(("alloy", "coral", "marin", "nova", "sage", "shimmer"), "chelsie")
_ALIASES |= dict.fromkeys(("ash", "echo", "verse"), "aiden")


class OmniSettings(ChunkSettings, kw_only=True):
    # One frame gives 57 ms of sound, and under load the next chunk takes longer than that.
    first_chunk_frames: Annotated[int, Meta(ge=1, le=64)] = 2


@dataclass(kw_only=True)
class Conversation(graph.TextPrompt):
    placed: Placed
    attachments: list[Attachment]
    speech: TalkerPassage | None
    # The indices of the tokens whose states the Talker reads.
    recalled: list[int]
    # Names the Thinker's states, which depend on its whole prompt.
    states_key: bytes


class Qwen3Omni(TalkerModel, graph.TextModel):
    default_weights = "Qwen/Qwen3-Omni-30B-A3B-Instruct"
    input_modalities = ("text", "image", "audio", "video")
    output_modalities = ("text", "audio")
    tasks = ("chat", "completions", "speech")
    options_type = OmniOptions
    settings_type = OmniSettings

    def declare(self) -> None:
        self.config = read_config(self.checkpoint)
        self.preprocessing = read_preprocessing(self.checkpoint)
        self.defaults = self.checkpoint.generation(TalkerDefaults)
        thinker, talker = self.config.thinker_config, self.config.talker_config
        self._files = MediaReader(thinker, self.preprocessing)
        names = sorted(talker.speaker_id)
        self.voices = graph.Voices(names, "ethan" if "ethan" in names else names[0], _ALIASES)
        self.sample_rate = SAMPLE_RATE
        self.placeholders |= {
            "image": "<|vision_start|><|image_pad|><|vision_end|>",
            "video": "<|vision_start|><|video_pad|><|vision_end|>",
            "audio": "<|audio_start|><|audio_pad|><|audio_end|>",
        }
        self._declare_listening()
        self._declare_speaking()

    def _declare_listening(self) -> None:
        config = self.config.thinker_config
        self.audio_encoder = graph.Node(
            "audio_encoder",
            graph.lazy("mstar.model.qwen3_omni.thinker:load_audio_encoder", config),
            [config.audio_config.attention()],
            max_batch=32,
            max_cpu_batch=4,
            parallel=("tp",),
        )
        self.vision_encoder = graph.Node(
            "vision_encoder",
            graph.lazy("mstar.model.qwen3_omni.thinker:load_tower", config, self.preprocessing),
            [config.vision_config.attention()],
            max_cpu_batch=4,
        )
        text = config.text_config
        layers = text.num_hidden_layers + config.spare_layers
        self.Thinker = graph.TokenNode(
            "Thinker",
            graph.lazy("mstar.model.qwen3_omni.thinker:load_thinker", self.config),
            [text.attention("thinker_attn", "thinker_kv", layers=layers, position_axes=2 * AXES)],
            vocab_size=text.vocab_size,
            prefill="prefill_text",
            decode="thinker_decode",
            parallel=("tp", "ep"),
        )
        self.encode_audio = self.audio_encoder.walk("prefill_audio", "encode")
        self.encode_view = self.vision_encoder.walk("prefill_vision", "encode")
        self.interleave = self.vision_encoder.walk("prefill_vision", "interleave")
        self.prefill_audio = self.Thinker.token_walk("prefill_audio")
        self.prefill_vision = self.Thinker.token_walk("prefill_vision")
        self.recall_audio = self.Thinker.walk("prefill_audio", "recall")
        self.recall_vision = self.Thinker.walk("prefill_vision", "recall")

    def _declare_speaking(self) -> None:
        size = self.config.code2wav_config.state_size
        state = graph.StateSlots(name="codec_state", shape=(size,))
        talker = graph.lazy("mstar.model.qwen3_omni.talker:load_talker", self.config)
        self.declare_talker(
            self.config.talker_config, talker, 2 * AXES, max_prefill_tokens=_TALKER_PART
        )
        code2wav = graph.lazy(
            "mstar.model.qwen3_omni.code2wav:load_code2wav",
            self.config.code2wav_config,
            self.settings.chunk_sizes,
        )
        self.Code2Wav = graph.Node("Code2Wav", code2wav, [state], max_batch=32, max_cpu_batch=4)
        self.project_states = self.Talker.walk("talker_prefill", "project_states")
        self.codec_chunk = self.Code2Wav.walk("code2wav_chunk", "codec_chunk", gathers=True)

    @cached_property
    def end_tokens(self) -> list[int]:
        return sorted({*super().end_tokens, self.config.im_end_token_id})

    def prepare(self, request: graph.GenerateRequest, options: OmniOptions) -> graph.Prompt:
        outputs = set(request.output_modalities or ["text"])
        text = _plain_text(request) if outputs == {"audio"} else None
        if options.read_aloud and text is None:
            raise graph.BadRequest(
                "read_aloud needs one text, no files, and audio as the only output"
            )
        if text is not None and options.read_aloud is not False:
            return self._prepare_reading(text, choices.for_reading(options))
        return self._prepare_conversation(request, options, "audio" in outputs)

    def _prepare_conversation(
        self, request: graph.GenerateRequest, options: OmniOptions, speaks: bool
    ) -> Conversation:
        if speaks:
            # The Talker would say what these cut from the text, or take out of it.
            options.refuse(("stop", "tools"), "cannot go with audio output")
        else:
            options.refuse(choices.OF_SPEECH, "needs audio among the outputs")
        sampling = self.sampling(choices.for_thinker(options))
        timeline, attachments = self._read_files(request, options)
        asked = options.max_output_tokens
        max_tokens = self.output_budget("thinker_kv", len(timeline), asked)
        frames = options.talker_max_output_tokens
        speech, recalled = self._speech(timeline, options, frames) if speaks else (None, [])
        # A splice has one placeholder. The model never sees that token's own embedding.
        is_media = np.isin(timeline.ids, list(self._files.marks.values()))
        content = [array.tobytes() for array in (timeline.ids, timeline.offsets, timeline.steps)]
        content += [key for attachment in attachments for key in attachment.keys]
        return Conversation(
            states_key=hashlib.sha256(b"".join(content)).digest(),
            ids=np.where(
                is_media, self.config.thinker_config.audio_token_id, timeline.ids
            ).tolist(),
            placed=timeline.place(),
            attachments=attachments,
            media_key=attachments[0].keys[0] if attachments else b"",
            prompt_tokens=len(timeline),
            sampling=sampling,
            max_tokens=min(max_tokens, asked or _SPOKEN_TOKENS) if speaks else max_tokens,
            speech=speech,
            recalled=recalled,
        )

    def _read_files(
        self, request: graph.GenerateRequest, options: OmniOptions
    ) -> tuple[Timeline, list[Attachment]]:
        """The prompt with each file's tokens in place of its mark."""
        ids = self.prompt_ids(request, self.Thinker, "thinker_kv")
        attachments: list[Attachment] = []

        def read(file: graph.Media, room: int) -> list[Timeline]:
            attachments.append(self._files.read(file, options, room))
            self._check_encoders(attachments)
            return [attachments[-1].timeline]

        pieces = self.expand_placeholders(ids, request.media, self._files.marks, "thinker_kv", read)
        return Timeline.join(pieces), attachments

    def _check_encoders(self, attachments: list[Attachment]) -> None:
        config = self.config.thinker_config
        patches = config.vision_config.spatial_merge_size**2
        self.check_segments("vit_attn", [v.tokens * patches for a in attachments for v in a.views])
        frames = [len(a.samples) // HOP for a in attachments if a.samples is not None]
        blocks = [block for count in frames for block in config.audio_config.blocks(count)]
        self.check_segments("encoder_attn", blocks)

    def _prepare_reading(self, text: str, options: OmniOptions) -> SpeechPrompt:
        """The Talker is handed the text as if the Thinker had written it."""

        def read(piece: str, asked: int | None) -> TalkerPassage:
            words = self.tokenizer.encode_text(piece)
            turn = self.tokenizer.encode(_READ_ALOUD.format(self.tokenizer.escape(piece)))
            passage, _ = self._speech(Timeline.of_line(turn), options, asked)
            passage.text[:0] = words
            passage.prompt_tokens += len(words)
            passage.limit = min(passage.limit, plausible_frames(len(words)))
            return passage

        return prepare_passages(text, _PASSAGE_CHARACTERS, options.talker_max_output_tokens, read)

    def _speech(
        self, timeline: Timeline, options: OmniOptions, asked: int | None
    ) -> tuple[TalkerPassage, list[int]]:
        speaker = self.config.talker_config.speaker_id[self.resolve_voice(options.voice)]
        prompt = talker_prompt(self.config, timeline, self._files.marks.values(), speaker)
        room = self.output_budget("talker_kv", len(prompt.positions), asked)
        first, residual = choices.for_talker(options, self.defaults)
        return TalkerPassage(
            prompt_tokens=len(prompt.positions),
            prefill=prompt.positions,
            segment=prompt.placed.segment,
            text=[self.config.tts_eos_token_id, self.config.tts_pad_token_id],
            sampling=self.talker_sampling(first, residual, options.ignore_eos),
            limit=asked or min(room, self.defaults.talker_max_new_tokens),
        ), prompt.recalled

    async def run(self, request: graph.Request, prompt: Conversation | SpeechPrompt) -> None:
        if isinstance(prompt, SpeechPrompt):
            await self.read_aloud(request, prompt)
            return
        kv, words = request.sequence("thinker_kv"), request.stream("words")
        files, speech, sampling = prompt.attachments, prompt.speech, prompt.sampling
        prefill, recall = self.prefill_audio if files else self.Thinker.prefill, self.recall_audio
        if any(attachment.views for attachment in files):
            prefill, recall = self.prefill_vision, self.recall_vision
        segment, splice = prompt.placed.segment(kv), self._encode(files)
        first = prefill(prompt.ids, segment, sampling=sampling, splice=splice, emit=words)
        states = None
        if prompt.recalled:
            # Attention is planned only for a step with a token in it, so this has a scratch one.
            recalled = recall(kv.segment(1, commit=False), indices=prompt.recalled)
            projected = self.project_states(states=recalled)
            states = graph.Splice(graph.NO_TOKEN, [projected], [prompt.states_key])
        limit = prompt.max_tokens - 1
        self.Thinker.decode.loop(first, kv, sampling=sampling, limit=limit, emit=words)
        if "text" in request.output_modalities:
            request.output("text", words)
        if speech:
            state = request.sequence("codec_state")
            self.speak(request, "passage 0", speech, speech.limit, state, states, words)

    def _encode(self, attachments: list[Attachment]) -> graph.Splice | None:
        embeddings = []
        for attachment in attachments:
            parts = [self.encode_view(pixels=view.pixels) for view in attachment.views]
            if attachment.samples is not None:
                parts.append(self.encode_audio(samples=attachment.samples))
            if attachment.order:
                parts = [self.interleave(parts=parts, order=attachment.order)]
            embeddings += parts
        keys = [key for attachment in attachments for key in attachment.keys]
        mark = self.config.thinker_config.audio_token_id
        return graph.Splice(mark, embeddings, keys) if embeddings else None


def _plain_text(request: graph.GenerateRequest) -> str | None:
    """The request's text, unless it has files or turns."""
    raw = request.raw_prompt
    if request.media or isinstance(raw, list):
        return None
    if raw is not None:
        return None if "<|im_start|>" in raw else raw
    return request.text if [turn.role for turn in request.messages] == ["user"] else None
