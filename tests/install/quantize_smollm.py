"""Quantizes the real SmolLM2 with each scheme's own tools, which `quantizers.py` installs.

`python -m tests.install.quantize_smollm FOLDER SCHEME...` writes FOLDER/SCHEME/quantized, and in
FOLDER/SCHEME/plain the weights as that tool dequantizes them. All round to the nearest value.
"""

import functools
import importlib.util
import json
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.fp8_error import spread_windows
from mstar.engine.download import fetch
from tests.support import makers
from tests.support.checkpoints import SMOLLM
from tests.support.quantized import Quantizer, quantize_folder

SOURCE = fetch(SMOLLM, None).folder


def llm_compressor(folder, preset, **changes):
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from llmcompressor import model_free_ptq

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    quantized, plain = folder / "quantized", folder / "plain"
    ignore = ["lm_head", "model.embed_tokens"]
    model_free_ptq(SOURCE, quantized, scheme, ignore=ignore, max_workers=1, device="cpu")
    saved = json.loads((quantized / "config.json").read_text())["quantization_config"]
    config, tensors = QuantizationConfig(**saved), load_file(quantized / "model.safetensors")
    [scheme] = config.config_groups.values()
    for stem in [key.removesuffix("weight_scale") for key in tensors if key.endswith("t_scale")]:
        stored = {k.removeprefix(stem): tensors.pop(k) for k in [*tensors] if k.startswith(stem)}
        tensors[f"{stem}weight"] = makers.decompress(stored, config.format, scheme).contiguous()
    shutil.copytree(SOURCE, plain, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(tensors, plain / "model.safetensors")


def as_linear(matrix):
    layer = torch.nn.Linear(*matrix.shape[::-1], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(matrix, requires_grad=False)
    return layer


def autoawq(group):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    settings = SimpleNamespace(group_size=group, w_bit=4, zero_point=True)

    def quantize(_, matrix):
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, matrix)
        layer = WQLinear_GEMM.from_linear(as_linear(rounded), 4, group, False, scales.T, zeros.T)
        meant = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group)
        return layer.state_dict(), meant.T

    return Quantizer(transformers.AwqConfig(group_size=group).to_dict(), quantize)


def from_autogptq(path):
    """Its package cannot be imported beside transformers 5, but these modules stand alone."""
    [folder] = importlib.util.find_spec("auto_gptq").submodule_search_locations
    spec = importlib.util.spec_from_file_location(Path(path).stem, Path(folder, path))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@functools.cache
def input_energies():
    """Per matrix, the diagonal of GPTQ's Hessian over one window, by which act-order sorts."""
    model, found = transformers.AutoModelForCausalLM.from_pretrained(SOURCE, dtype="float32"), {}
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            layer.register_forward_pre_hook(
                lambda _, x, name=name: found.update({name: x[0].square().sum((0, 1))})
            )
    model(spread_windows(SMOLLM, "\n".join(topics.values()), 1))
    return found


def gptq(packer, group, sym, desc_act, layout="gptq"):
    finder = from_autogptq("quantization/quantizer.py")
    config = transformers.GPTQConfig(4, group_size=group, sym=sym, desc_act=desc_act, format=layout)

    def quantize(name, matrix):
        order = (
            input_energies()[name].argsort(descending=True)
            if desc_act
            else torch.arange(matrix.shape[1])
        )
        groups, search, found = (order.argsort() // group).int(), finder.Quantizer(), []
        search.configure(4, perchannel=True, sym=sym)
        for columns in matrix[:, order].split(group, dim=1):
            search.find_params(columns, weight=True)
            found.append((search.scale.half().float(), search.zero))
        scales, zeros = (torch.cat(parts, dim=1) for parts in zip(*found, strict=True))
        rounded = finder.quantize(matrix, scales[:, groups], zeros[:, groups], 15)
        return packer(as_linear(rounded), scales, zeros, groups, config)

    return Quantizer(config.to_dict(), quantize)


def autogptq(linear, scales, zeros, groups, config):
    kind = from_autogptq("nn_modules/qlinear/qlinear_cuda.py").QuantLinear
    layer = kind(4, config.group_size, linear.in_features, linear.out_features, bias=True)
    layer.pack(linear, scales, zeros, groups)
    return layer.state_dict(), layer(torch.eye(linear.in_features)).T


def gptqmodel(linear, scales, zeros, groups, config):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    sizes = linear.in_features, linear.out_features
    layer = TorchLinear(4, config.group_size, config.sym, config.desc_act, *sizes)
    layer.pack_original(linear, scales, zeros, groups)
    layer.scales = layer.scales.float()
    meant = layer.dequantize_weight().T
    if config.format == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=4, pack_dtype=torch.int32))
    return layer.state_dict() | {"scales": layer.scales.half()}, meant


def by_matrix(make, *arguments):
    return lambda folder: quantize_folder(SOURCE, folder, make(*arguments))


def by_preset(preset, **changes):
    return functools.partial(llm_compressor, preset=preset, **changes)


WRITERS = {
    "fp8-tensor": by_preset("FP8_DYNAMIC", strategy="tensor"),
    "fp8-channel": by_preset("FP8_DYNAMIC"),
    "fp8-block-128": by_preset("FP8_BLOCK"),
    "fp8-block-64": by_matrix(makers.fine_grained_fp8, 64),
    "int4-64": by_preset("W4A16", group_size=64),
    "int4-32-asymmetric": by_preset("W4A16_ASYM", group_size=32),
    "awq-64": by_matrix(autoawq, 64),
    "gptq-128": by_matrix(gptq, autogptq, 128, True, False),
    "gptq-64-act-order-asymmetric": by_matrix(gptq, gptqmodel, 64, False, True),
    "gptq-v2-32-asymmetric": by_matrix(gptq, gptqmodel, 32, False, False, "gptq_v2"),
}

if __name__ == "__main__":
    with torch.no_grad():
        for scheme in sys.argv[2:]:
            WRITERS[scheme](Path(sys.argv[1], scheme))
