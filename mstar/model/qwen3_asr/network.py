"""Where each layout of the checkpoint keeps the encoder's weights and the decoder's."""

from mstar.layers import Weights
from mstar.model.common.decoder.network import Decoder, tied_as_stored
from mstar.model.common.qwen_audio.network import LAYER_NAMES, AudioEncoder
from mstar.model.qwen3_asr.config import Qwen3ASRConfig


def load_encoder(config: Qwen3ASRConfig, weights: Weights) -> AudioEncoder:
    names = dict(LAYER_NAMES)
    if config.makers_layout:
        names["^"] = "thinker.audio_tower."
        others = ("thinker.model.", "thinker.lm_head.")
    else:
        names["^"] = "model.audio_tower."
        names["audio_tower.proj"] = "multi_modal_projector.linear_"
        others = ("model.language_model.", "lm_head.")
    return weights.load(AudioEncoder(config.audio_config), names, others)


def load_decoder(config: Qwen3ASRConfig, weights: Weights) -> Decoder:
    if config.makers_layout:
        body, head, others = "thinker.model.", "thinker.lm_head.", ["thinker.audio_tower."]
    else:
        body, head = "model.language_model.", "lm_head."
        others = ["model.audio_tower.", "model.multi_modal_projector."]
    names = {"^": body, f"^{body}lm_head.": head}
    text = tied_as_stored(config.text_config, weights, body, head)
    return weights.load(Decoder(text), names, tuple(others))
