"""Where each layout of the checkpoint keeps the encoder's weights and the decoder's."""

from mstar.layers import Weights
from mstar.model.common.decoder.network import Decoder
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
    text = config.text_config
    if config.makers_layout:
        others = ("thinker.audio_tower.",)
        return Decoder.load(text, weights, "thinker.model.", "thinker.lm_head.", others)
    encoder = ("model.audio_tower.", "model.multi_modal_projector.")
    return Decoder.load(text, weights, "model.language_model.", ignore=encoder)
