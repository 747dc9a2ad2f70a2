"""`Quantizer`s that pack and dequantize with the libraries that define each layout."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F

from tests.support.quantized import Quantizer


def decompress(stored, layout, scheme):
    """In float32, where the product of a value and its scale is not rounded again."""
    from compressed_tensors.compressors import BaseCompressor

    stored = stored | {"weight_scale": stored["weight_scale"].float()}
    return BaseCompressor.get_value_from_registry(layout).decompress(stored, scheme)["weight"]


def compressed_tensors(layout, **weights):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = quantization.QuantizationArgs(**weights)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, format=layout, ignore=["lm_head"]
    )

    def quantize(_, matrix):
        row = 1, arguments.group_size or matrix.shape[1]
        block = matrix.shape if arguments.strategy == "tensor" else arguments.block_structure or row
        low, high = (
            sign * F.max_pool2d(sign * matrix[None], block, ceil_mode=True)[0] for sign in (-1, 1)
        )
        scales, zeros = calculate_qparams(low, high, arguments)
        given = {"weight": matrix, "weight_scale": scales, "weight_zero_point": zeros}
        stored = BaseCompressor.get_value_from_registry(layout).compress(given, scheme)
        return stored, decompress(stored, layout, scheme)

    return Quantizer(config.model_dump(mode="json"), quantize)


def fine_grained_fp8(side):
    """transformers takes only blocks that divide the matrix, and leaves others plain."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(side, side))
    settings = SimpleNamespace(quantization_config=config)

    def quantize(_, matrix):
        made = Fp8Quantize(settings).convert({"matrix.weight": matrix})
        stored = {key.removeprefix("matrix."): tensor for key, tensor in made.items()}
        assert stored["weight"].dtype == torch.float8_e4m3fn
        return stored, Fp8Dequantize(settings).convert(stored)["weight"]

    return Quantizer(config.to_dict(), quantize)
