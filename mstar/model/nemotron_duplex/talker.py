"""The talker, which turns each frame's text token into that frame's codes.

Guidance needs a second stream without the text. Both advance together, so they share one
sequence, in which each has half of the heads.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import (
    Batch,
    CodeSampler,
    FrameModule,
    GemmaRMSNorm,
    Linear,
    PagedAttention,
    RMSNorm,
    Rotary,
    Rotation,
    Weights,
    refuse_lora,
)
from mstar.model.common.codec.causal import parameter
from mstar.model.nemotron_duplex import gemma
from mstar.model.nemotron_duplex.config import Config, Flags, GemmaConfig, keys_beside
from mstar.model.nemotron_duplex.mixture import MixtureHead, Quantiser, plan_iterations
from mstar.model.nemotron_duplex.subwords import SubwordEncoder, subword_names
from mstar.model.nemotron_duplex.vocabulary import Vocabulary

_KEYS = "tts_model.tts_model."
# The makers divide by this, whatever the number of codebooks.
_SOUND_DIVISOR = 31


class PairAttention(gemma.Projections):
    """Its heads are widened with zeros, since FlashInfer has no kernel for their size of 72."""

    def __init__(self, config: GemmaConfig, layer: int) -> None:
        super().__init__(config)
        self._layer, self._is_global = layer, (layer + 1) % config.sliding_window_pattern == 0
        self.q_norm = RMSNorm(config.head_dim, config.rms_norm_eps)
        self.k_norm = RMSNorm(config.head_dim, config.rms_norm_eps)
        refuse_lora(self)

    def after_load(self) -> None:
        size, padded = self.config.head_dim, self.config.padded_head_dim

        def widen(weight: nn.Parameter, axis: int) -> None:
            heads = weight.movedim(axis, -1).unflatten(-1, (-1, size))
            weight.data = (
                F.pad(heads, (0, padded - size)).flatten(-2).movedim(-1, axis).contiguous()
            )

        widen(self.qkv.weight, 0)
        widen(self.o_proj.weight, 1)
        # The zeros lower each head's mean square, and the engine scales scores by the wider size.
        query_scale = (padded / self.config.query_pre_attn_scalar) ** 0.5
        for norm, scale in ((self.q_norm, query_scale), (self.k_norm, 1)):
            norm.weight.copy_((norm.weight.float() + 1) * scale * (size / padded) ** 0.5)
            norm.eps *= size / padded
            widen(norm.weight, 0)

    def forward(self, x: Tensor, attention: PagedAttention, rotations: list[Rotation]) -> Tensor:
        heads = self.qkv(x).view(len(x) // 2, 2, -1, self.config.padded_head_dim)
        q, k, v = (part.flatten(1, 2) for part in heads.split(self.head_counts, dim=2))
        rotation, norms = rotations[self._is_global], (self.q_norm, self.k_norm)
        return self.o_proj(attention(self._layer, q, k, v, rotation, norms).view(len(x), -1))


class Fusion(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.audio_proj, self.text_proj = Linear(width, width, True), Linear(width, width, True)
        self.gate, self.residual_scale = parameter(width), parameter()
        self.final_norm = GemmaRMSNorm(width, 1e-6)

    def forward(self, sound: Tensor, text: Tensor) -> Tensor:
        """[tokens, width] and [tokens, 2, width] to [tokens * 2, width]."""
        sound = self.audio_proj(sound / _SOUND_DIVISOR)[:, None]
        x = self.text_proj(text).lerp(sound, self.gate.sigmoid()) * self.residual_scale.sigmoid()
        return self.final_norm(x.flatten(0, 1))[0]


class Talker(FrameModule):
    """A frame is the codec's codes and then its `Flags`.

    Its condition is a text token or, from the vocabulary's size up, a frame of the voice prompt.
    """

    def __init__(self, config: Config, vocabulary: Vocabulary) -> None:
        super().__init__()
        speaker, talker = config.speaker, config.speaker.tts_config
        backbone, width = talker.backbone_config, talker.backbone_config.hidden_size
        self._speaker, self._pad = speaker, vocabulary.pad
        self._start, self._end = vocabulary.start, vocabulary.end
        self._iterations = plan_iterations(talker)
        self.backbone = gemma.Stack(
            [PairAttention(backbone, n) for n in range(backbone.num_hidden_layers)]
        )
        bases = backbone.rope_local_base_freq, backbone.rope_theta or 1_000_000
        self._rotaries = [Rotary(backbone.head_dim, {"rope_theta": base}) for base in bases]
        self.embed_subword = SubwordEncoder(
            talker.cas_config.backbone_config.encoder, vocabulary, width
        )
        self.embed_code = Linear(talker.latent_size, width)
        self.gated_fusion_audio_text = Fusion(width)
        # `prepare` puts the voice prompt through these.
        refuse_lora(self.embed_code, self.gated_fusion_audio_text)
        self.mog_head = MixtureHead(speaker)
        self.quantiser = Quantiser(talker.num_quantizers, talker.codebook_size, talker.latent_size)
        self.bos_emb, self.null_emb = parameter(width), parameter(width)
        self.voice = parameter(1, config.voice_frames, width)
        self.silent_codes = parameter(talker.num_quantizers, dtype=torch.float32)

    @torch.no_grad()
    def prepare(self) -> None:
        """Once loaded: embed every token, and the voice prompt that opens each call."""
        self._text = self.embed_subword.table()
        codes = self.silent_codes.long().clamp(0, self.quantiser.books.shape[1] - 1)
        self._silence = self.quantiser.look_up(codes[None])
        # The prompt's last frame starts the speech. Only the last two have their text spelled.
        sound = torch.cat([self.voice[0, :-1], self._embed(self._silence) + self.bos_emb])
        unspelled = self.embed_subword.unspelled(torch.full((len(sound) - 2,), self._pad))
        text = torch.cat([unspelled, self._text[[self._pad, self._end]]])
        self._prompt = self._fuse(sound, text).unflatten(0, (-1, 2))
        del self.embed_subword

    def forward(self, batch: Batch) -> Tensor:
        codes, flags, condition = batch.tokens[:, :-2], batch.tokens[:, -2], batch.tokens[:, -1]
        text, voice_frame = condition.clamp(max=len(self._text) - 1), condition - len(self._text)
        silent = flags & Flags.SILENT != 0
        if self._speaker.inference_force_speech_silence_on_eos:
            silent |= text == self._end
        last = self.quantiser.look_up(codes) * (codes[:, :1] >= 0)
        last = torch.where(silent[:, None], self._silence, last)
        x = self._fuse(self._embed(last), self._text[text]).unflatten(0, (-1, 2))
        x = torch.where(voice_frame[:, None, None] < 0, x, self._prompt[voice_frame.clamp(min=0)])
        attention = batch.attention("talker_attn")
        rotations = [rotary(attention.positions) for rotary in self._rotaries]
        return self.backbone(x.flatten(0, 1), attention, rotations).unflatten(0, (-1, 2))

    def sample_frame(self, hidden: Tensor, previous: Tensor, sample: CodeSampler) -> Tensor:
        rows, width = len(hidden), self._silence.shape[1]
        noise = sample.noise(len(self._iterations) * width).view(rows, -1, width)
        latent, codes = noise.new_zeros(rows, width), []
        for number, books in enumerate(self._iterations):
            rest = self.mog_head(hidden + self._embed(latent)[:, None], sample, noise[:, number])
            codes.append(self.quantiser.quantise(rest, books))
            latent = latent + self.quantiser.look_up(codes[-1], books.start)
        flags, text = previous[:, -2:-1], previous[:, -1:]
        hushes, in_turn = flags & Flags.HUSHES, flags & Flags.IN_TURN != 0
        silent = (hushes != 0) & ~in_turn & (text == self._pad)
        in_turn = (text == self._start) | in_turn & (text != self._end)
        return torch.cat([*codes, hushes + silent * Flags.SILENT + in_turn * Flags.IN_TURN], dim=1)

    def _embed(self, latent: Tensor) -> Tensor:
        return self.embed_code(latent.to(self.bos_emb.dtype))

    def _fuse(self, sound: Tensor, text: Tensor) -> Tensor:
        both = torch.stack([text, self.null_emb.expand_as(text)], dim=1)
        return self.gated_fusion_audio_text(sound, both)


def load_talker(config: Config, vocabulary: Callable[[], Vocabulary], weights: Weights) -> Talker:
    names = subword_names(config.speaker.tts_config.cas_config.backbone_config.encoder) | {
        "proj_mus": "proj_mus.weight",
        "quantiser.books": "rvq_embs",
        "^": _KEYS,
        f"{_KEYS}voice": f"tts_model.audio_prompt_latents.{config.voice}",
        f"{_KEYS}silent_codes": "tts_model.codec_silence_tokens",
    }
    talker = weights.load(Talker(config, vocabulary()), names, keys_beside(_KEYS))
    if weights.device.type != "meta":
        talker.prepare()
    return talker
