"""The dense decoders, which differ only in their configs."""

from mstar.model.common.decoder.model import DecoderModel


class Llama(DecoderModel):
    default_weights = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Qwen2(Llama):
    default_weights = "Qwen/Qwen2.5-0.5B-Instruct"


class Qwen3(Llama):
    default_weights = "Qwen/Qwen3-0.6B"
