"""Which quantized checkpoints load, in every family, and what their configs alone tell."""

import pytest
import torch

from mstar.config.quantization import Format
from mstar.config.schema import load_config, parse_config
from mstar.deployment import Deployment
from mstar.distributed.parallel import ALONE
from mstar.errors import StartupError
from mstar.graph import Checkpoint
from mstar.layers import Weights
from mstar.worker.building import build_module
from mstar.worker.estimate import estimate_rank
from tests.checkpoints.folders import edit, fresh_model, ours, write_configs
from tests.cli.test_check import check  # noqa: F401
from tests.conftest import ROOT
from tests.model.test_fp8 import deploy
from tests.support import makers
from tests.support.checkpoints import write_tiny_decoder
from tests.support.quantized import compressed, float8, gptq, int4, quantize_folder

INT8_INPUTS = {"targets": ["Linear"], "input_activations": {"num_bits": 8, "type": "int"}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quant_method is 'bitsandbytes'"),
        ({"group_size": 64, "bits": 4}, "names no quant_method"),
        ("awq", "Expected `object`"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt is 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, r"block size is \[128\]"),
        ({"quant_method": "awq", "version": "gemv"}, "version is 'gemv'"),
        (gptq(bits=8), "number of bits is 8"),
        (gptq(group_size=0), "group_size is 0"),
        (gptq(checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        (gptq(dynamic={"+:.*mlp.*": {"bits": 3}}), "number of bits is 3"),
        (gptq(rotation="hadamard"), "rotation is 'hadamard'"),
        (compressed("int-quantized", num_bits=8, type="int"), "type of weights is 'int8'"),
        (compressed("nvfp4-pack-quantized", num_bits=4, type="float"), "is 'float4'"),
        (compressed("mxfp8-quantized", num_bits=8, type="float"), "format is 'mxfp8-quantized'"),
        (float8(strategy="channel", symmetric=False), "zero points for float8"),
        (int4(group_size=128) | {"config_groups": {"g": INT8_INPUTS}}, "activations is 'int8'"),
        (int4(group_size=128) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
        (int4(group_size=128) | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (int4(group_size=128, ignore=["re:("]), "missing \\)"),
    ],
)
def test_other_schemes_are_refused_from_the_config_alone(tmp_path, config, cause):
    write_configs(tmp_path, "llama", quantization_config=config)
    with pytest.raises(StartupError, match=f"config.json: its quantization .*{cause}"):
        ours(tmp_path, "llama")


def scheme_of(folder, name="config.json", **content):
    edit(folder, name, **content)
    return Checkpoint(folder).quantization()


def test_older_tools_keep_their_config_and_name_their_weights_elsewhere(tmp_path):
    awq = scheme_of(tmp_path, "quant_config.json", w_bit=4, q_group_size=64, version="GEMM")
    assert awq.formats == [Format("awq", (1, 64), symmetric=False)]
    settings = {"bits": 4, "group_size": -1, "desc_act": True, "model_file_base_name": "gptq-4bit"}
    scheme = scheme_of(tmp_path, "quantize_config.json", **settings)
    assert scheme.formats == [Format("gptq", (1, 0), act_order=True)]
    (tmp_path / "gptq-4bit.safetensors").touch()
    assert Checkpoint(tmp_path).weight_files() == [tmp_path / "gptq-4bit.safetensors"]
    nested = scheme_of(tmp_path, text_config={"quantization_config": {"quant_method": "fp8"}})
    assert nested.formats == [Format("fp8", (0, 0))]


NAMES = ["model.layers.0.mlp.up_proj", "model.layers.1.self_attn.q_proj", "visual.qkv", "lm_head"]


@pytest.mark.parametrize(
    ("config", "groups"),
    [
        (gptq(), [128, 128, 128, None]),
        (gptq(lm_head=True, modules_to_not_convert=["visual"]), [128, 128, None, 128]),
        (gptq(dynamic={"-:.*attn": {}, r".*\.0\.": {"group_size": 32}}), [32, None, 128, None]),
        (gptq(modules_in_block_to_quantize=[["self_attn.q_proj"]]), [None, 128, None, None]),
        (int4(group_size=64, ignore=["re:.*mlp", "model.visual.qkv"]), [None, 64, None, 64]),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.1", "up"]}, [0, None, 0, None]),
    ],
)
def test_the_config_says_which_matrices_are_quantized(tmp_path, config, groups):
    forms = map(scheme_of(tmp_path, quantization_config=config).format_of, NAMES)
    assert [form and form.block[1] for form in forms] == groups


def weights_of(family, folder):
    """Of all nodes. A CPU holds quantized matrices as the plain ones that they stand for."""
    deployment = Deployment(parse_config({"model": family}), Checkpoint(folder))
    weights = Weights(Checkpoint(folder), torch.device("cpu"), torch.float32)
    return {
        (node.name, name): weight.to_dense()
        for node in deployment.model.nodes.values()
        for name, weight in build_module(
            node, deployment.placement, weights, ALONE
        ).named_parameters()
    }


def assert_loads_as_its_twin(family, tmp_path, scheme, pattern="_proj$"):
    quantized, plain = quantize_folder(tmp_path / "original", tmp_path, scheme, pattern)
    found, original = weights_of(family, quantized), weights_of(family, tmp_path / "original")
    torch.testing.assert_close(found, weights_of(family, plain), rtol=1e-6, atol=0)
    assert sum(not torch.equal(found[name], original[name]) for name in original) >= 8


@pytest.mark.parametrize(
    ("family", "scheme", "pattern"),
    [
        ("whisper", "compressed fp8 channel", r"_proj$|fc\d"),
        ("smolvlm", "awq", "text_model.*_proj$|lm_head"),
        ("qwen3_5", "fp8 block", "language_model.*_proj(_qkv|_z)?$"),
        ("qwen3_omni", "gptq act-order", r"thinker.model.*(_proj|mlp.gate)$|talker.*_proj$"),
    ],
)
def test_families_load_whichever_matrices_are_quantized(tmp_path, family, scheme, pattern):
    write_configs(tmp_path / "original", family, pad_token_id=0)
    model = fresh_model(tmp_path / "original", family)
    for parameter in model.parameters():
        parameter.normal_(0, 0.1)
    model.save_pretrained(tmp_path / "original")
    # Whisper's generation config has been overwritten.
    if family == "whisper":
        write_configs(tmp_path / "original", family)
    assert_loads_as_its_twin(family, tmp_path, scheme, pattern)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"type": "float", "strategy": "tensor"},
        {"type": "float", "strategy": "block", "block_structure": [128, 128]},
        {"num_bits": 4, "strategy": "channel"},
        {"num_bits": 4, "group_size": 32, "symmetric": False},
        None,
    ],
)
def test_what_compressed_tensors_and_transformers_write(tmp_path, settings):
    write_tiny_decoder(tmp_path / "original", "llama")
    layout = "pack-quantized" if "num_bits" in (settings or ()) else "float-quantized"
    scheme = (
        makers.compressed_tensors(layout, **settings) if settings else makers.fine_grained_fp8(32)
    )
    assert_loads_as_its_twin("llama", tmp_path, scheme)


@pytest.mark.parametrize(("name", "share"), [("int4", 0.266), ("block-fp8", 0.516)])
def test_the_estimate_counts_packed_bytes(tmp_path, name, share):
    def beside_embeddings(name):
        config = load_config(ROOT / f"benchmarks/{name}.yaml")
        (tmp_path / name).mkdir()
        deployment = deploy(config, tmp_path / name, config.weights.replace(":", f":{ROOT}/"))
        return estimate_rank(deployment, 0, True, torch.bfloat16).weights["LLM"] - 156992 * 3072 * 2

    found = beside_embeddings(f"llama-3b-{name}") / beside_embeddings("llama-3b")
    assert found == pytest.approx(share, abs=0.005)


def test_check_tells_the_format_and_what_is_not_applied(tmp_path, check):  # noqa: F811
    config = float8(strategy="channel") | {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    write_configs(tmp_path / "model", "llama", quantization_config=config)
    status, out, _ = check("model: llama\n", "--weights", tmp_path / "model")
    assert status == 0
    assert "Stored as: FP8 per channel" in out
    assert "KV scales are not applied" in out
    edit(tmp_path / "model", quantization_config={"quant_method": "hqq"})
    status, _, error = check("model: llama\n", "--weights", tmp_path / "model")
    assert (status, "quant_method is 'hqq'" in error) == (2, True)
