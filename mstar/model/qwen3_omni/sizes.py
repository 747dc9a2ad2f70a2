"""The files that stand in for a checkpoint's under `--weights random` and `tiny`."""

from typing import Any

from mstar.graph import Checkpoint, write_toy_tokenizer
from mstar.model.common.moe.config import QWEN3_30B_A3B, TINY

# Each one's name in the config, and its text. The last ends a reply.
_TOKENS = {
    "user": "user", "assistant": "assistant",
    "audio_start": "<|audio_start|>", "audio": "<|audio_pad|>", "audio_end": "<|audio_end|>",
    "vision_start": "<|vision_start|>", "image": "<|image_pad|>", "video": "<|video_pad|>",
    "vision_end": "<|vision_end|>",
    "tts_pad": "<tts_pad>", "tts_bos": "<tts_text_bos>", "tts_eos": "<tts_text_eod>",
    "im_start": "<|im_start|>", "im_end": "<|im_end|>",
}  # fmt: skip
_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role + '\\n' }}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
_CODEC_IDS = {
    "codec_pad_id": 2148, "codec_bos_id": 2149, "codec_eos_token_id": 2150,
    "codec_nothink_id": 2155, "codec_think_bos_id": 2156, "codec_think_eos_id": 2157,
    "speaker_id": {"chelsie": 2301, "ethan": 2302, "aiden": 2303},
}  # fmt: skip

_DECODER = (
    "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "intermediate_size",
)  # fmt: skip
_EXPERTS = (
    "num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size"
)  # fmt: skip
_AUDIO = (
    "encoder_layers", "d_model", "encoder_attention_heads", "encoder_ffn_dim",
    "downsample_hidden_size",
)  # fmt: skip
_VISION = ("depth", "hidden_size", "num_heads", "intermediate_size", "deepstack_visual_indexes")


def write_configs(checkpoint: Checkpoint, tiny: bool) -> None:
    def sizes(names: tuple[str, ...], published: tuple[Any, ...], small: tuple[Any, ...]) -> Any:
        return dict(zip(names, small if tiny else published, strict=True))

    text: dict[str, Any] = QWEN3_30B_A3B | {"vocab_size": 152_064, "max_position_embeddings": 65536}
    text = TINY | {"num_hidden_layers": 4} if tiny else text
    words, width, groups = text["vocab_size"], text["hidden_size"], 4 if tiny else 16
    ids = {f"{name}_token_id": id_ for id_, name in enumerate(_TOKENS, words - len(_TOKENS))}
    rope = {"rope_type": "default", "mrope_section": [12, 10, 10] if tiny else [24, 20, 20]}
    turning = {"rope_theta": 1_000_000, "rope_scaling": rope}
    shared = ids | {"position_id_per_seconds": 13}

    audio = sizes(_AUDIO, (32, 1280, 20, 5120, 480), (2, 128, 2, 96, 8))
    vision = sizes(_VISION, (27, 1152, 16, 4304, [8, 16, 24]), (3, 64, 1, 48, [0, 1]))
    thinker = {
        "text_config": text | turning,
        "audio_config": audio | {"output_dim": width},
        "vision_config": vision | {"out_hidden_size": width},
    }
    voice = sizes(_DECODER, (20, 1024, 16, 2, 128, 2048), (2, 48, 4, 2, 64, 40))
    voice |= sizes(_EXPERTS, (128, 6, 384, 768), (4, 2, 16, 32))
    voice |= {"vocab_size": 3072, "norm_topk_prob": True}
    predictor = sizes(_DECODER, (5, 1024, 16, 8, 128, 3072), (1, 48, 4, 2, 16, 48))
    predictor |= {"vocab_size": 2048, "num_code_groups": groups, "rope_theta": 1_000_000}
    talker = {
        "text_config": voice
        | turning
        | {"max_position_embeddings": text["max_position_embeddings"]},
        "code_predictor_config": predictor,
        "num_code_groups": groups,
        "thinker_hidden_size": width,
        "accept_hidden_layer": 3 if tiny else 24,
        "spatial_merge_size": 2,
    }
    codec = sizes(_DECODER, (8, 1024, 16, 16, 64, 3072), (2, 32, 2, 2, 16, 32))
    codec |= sizes(("decoder_dim", "sliding_window"), (1536, 72), (64, 6))
    codec |= {"codebook_size": 2048, "num_quantizers": groups}
    codec |= {"upsampling_ratios": [2, 2], "upsample_rates": [8, 5, 4, 3]}
    config = {
        "model_type": "qwen3_omni_moe",
        "thinker_config": thinker | shared,
        "talker_config": talker | shared | _CODEC_IDS,
        "code2wav_config": codec,
    }
    checkpoint.write("config.json", config | ids)
    # Random weights seldom draw the end code.
    checkpoint.write("generation_config.json", {"talker_max_new_tokens": 25 if tiny else 4096})
    areas = sizes(("min_pixels", "max_pixels"), (3136, 12_845_056), (3136, 65_536))
    levels = dict.fromkeys(("image_mean", "image_std"), (0.5, 0.5, 0.5))
    checkpoint.write("preprocessor_config.json", areas | levels)
    write_toy_tokenizer(checkpoint, words, list(_TOKENS.values()))
    checkpoint.write("chat_template.json", {"chat_template": _TEMPLATE})
