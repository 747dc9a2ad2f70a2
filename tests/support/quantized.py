"""Writes quantized checkpoints with no outside tool, or with a `Quantizer` around one."""

import functools
import json
import re
import shutil
import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file


def compressed(layout, ignore=("lm_head",), **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"config_groups": groups, "format": layout, "ignore": list(ignore)}
    return {"quant_method": "compressed-tensors"} | config


def gptq(**settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": 128} | settings


def int4(**weights):
    return compressed("pack-quantized", num_bits=4, type="int", **weights)


def float8(**weights):
    return compressed("float-quantized", num_bits=8, type="float", **weights)


# By name: the config, and the outputs and inputs that share a scale.
SCHEMES = {
    "fp8 tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, (0, 0)),
    "fp8 block": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, (128, 128)),
    "compressed fp8 channel": (float8(strategy="channel"), (1, 0)),
    "compressed fp8 block": (float8(strategy="block", block_structure=[48, 32]), (48, 32)),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}, (1, 64)),
    "gptq": (gptq(), (1, 128)),
    "gptq act-order": (gptq(group_size=64, desc_act=True, sym=False), (1, 64)),
    "gptq v2": (gptq(group_size=32, sym=False, checkpoint_format="gptq_v2"), (1, 32)),
    "gptq channel": (gptq(group_size=-1), (1, 0)),
    "compressed int4": (int4(strategy="group", group_size=16), (1, 16)),
    "compressed int4 ordered": (int4(group_size=32, symmetric=False, actorder="group"), (1, 32)),
}


def _words(values, order=range(8)):
    """Eight values of the last axis to each int32, the first in the lowest bits."""
    eights = F.pad(values.long(), (0, -values.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return sum(eights[..., index] << 4 * place for place, index in enumerate(order)).int()


def quantize(name, matrix, scheme):
    """The stored tensors by their keys' endings, and the matrix that they stand for."""
    (config, (rows, inputs)), (outputs, width) = SCHEMES[scheme], matrix.shape
    down, groups = (
        torch.arange(outputs) // (rows or outputs),
        torch.arange(width) // (inputs or width),
    )
    is_ordered = "order" in scheme
    if is_ordered:
        # The projections of one input have one order.
        seed = zlib.crc32(re.sub(r"(q|k|v|gate|up)_proj$", "", name).encode())
        groups = groups[torch.randperm(width, generator=torch.Generator().manual_seed(seed))]
    grid, cells = (down[-1] + 1, groups.max() + 1), down[:, None] * (groups.max() + 1) + groups

    def per_block(values):
        return (
            torch.zeros(grid)
            .flatten()
            .scatter_reduce(0, cells.flatten(), values.flatten(), "amax")
            .view(grid)
        )

    if "fp8" in scheme:
        scales = per_block(matrix.abs()) / 448
        values = (matrix / scales.flatten()[cells]).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored = {"weight_scale_inv" if scheme == "fp8 block" else "weight_scale": scales}
        if scheme == "fp8 tensor":
            stored = {"weight_scale": scales[0, 0], "input_scale": torch.ones(())}
        return stored | {"weight": values}, values.float() * scales.flatten()[cells]
    is_symmetric = scheme in ("gptq", "gptq channel", "compressed int4")
    high, low = (
        (per_block(matrix.abs()),) * 2 if is_symmetric else map(per_block, (matrix, -matrix))
    )
    scales = ((high + low) / 15).half()
    zeros = torch.full(grid, 8) if is_symmetric else (low / scales).round().clamp(0, 15)
    codes = (matrix / scales[:, groups] + zeros[:, groups]).round().clamp(0, 15)
    if scheme == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        stored = {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order)}
        stored["scales"] = scales.T
    elif config["quant_method"] == "gptq":
        stored = {"qweight": _words(codes).T, "scales": scales.T, "g_idx": groups.int()}
        stored["qzeros"] = _words(zeros.T) - (0 if scheme == "gptq v2" else 0x11111111)
    else:
        stored = {"weight_packed": _words(codes), "weight_scale": scales}
        stored["weight_shape"] = torch.tensor(matrix.shape)
        if is_ordered:
            stored |= {"weight_zero_point": _words(zeros.T).T, "weight_g_idx": groups.int()}
    return stored, (codes - zeros[:, groups]) * scales[:, groups].float()


class Quantizer(NamedTuple):
    config: dict
    # As `quantize`, from a name and a matrix.
    quantize: Callable


def write_quantized(folder, tensors, scheme, pattern):
    """Quantizes the matrices in whose names `pattern` is found. Gives what the files stand for."""
    if isinstance(scheme, str):
        scheme = Quantizer(SCHEMES[scheme][0], functools.partial(quantize, scheme=scheme))
    stored, meant = {}, dict(tensors)
    for key, tensor in tensors.items():
        name = key.removesuffix(".weight")
        if tensor.ndim == 2 and name != key and re.search(pattern, name):
            parts, meant[key] = scheme.quantize(name, tensor.float())
            stored |= {f"{name}.{ending}": part for ending, part in parts.items()}
        else:
            stored[key] = tensor
    # So that a matrix and its scales lie in different files.
    for number in (1, 2):
        own = {key: stored[key].contiguous().clone() for key in sorted(stored)[number - 1 :: 2]}
        save_file(own, folder / f"model-0000{number}-of-00002.safetensors")
    path = folder / "config.json"
    config = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(config | {"quantization_config": scheme.config}))
    return meant


def quantize_folder(source, parent, scheme, pattern=r"_proj$"):
    """Under `parent`, a quantized checkpoint and the plain one that it stands for."""
    tensors = {}
    for path in source.glob("*.safetensors"):
        tensors |= load_file(path)
    quantized, plain = parent / "quantized", parent / "plain"
    for folder in (quantized, plain):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    meant = write_quantized(quantized, tensors, scheme, pattern)
    save_file(
        {key: tensor.contiguous() for key, tensor in meant.items()}, plain / "model.safetensors"
    )
    return quantized, plain
