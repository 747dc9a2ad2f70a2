"""vLLM's command lines, as far as the deployment that they describe."""

import json
from unittest import mock

import pytest

from mstar.cli.main import build_parser
from mstar.config.placement import Instance
from mstar.config.vllm_flags import OTHER_FLAGS
from mstar.deployment import Deployment
from mstar.engine.download import resolve_weights
from mstar.errors import ConfigError
from mstar.launch import resolve_config
from mstar.registry import find_family

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}


def config_of(line, command="serve"):
    return resolve_config(build_parser().parse_args([command, *line.split()]))[0]


@pytest.fixture
def deploy(tmp_path_factory):
    def deploy(line, **changes):
        config = config_of(line)
        family, folder = find_family(config.model), tmp_path_factory.mktemp("flags") / "model"
        checkpoint = resolve_weights(family, "tiny", folder, None, False)
        if changes:
            path = checkpoint.folder / "config.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return Deployment(config, checkpoint)

    return deploy


@pytest.mark.parametrize("command", ["serve", "check"])
def test_a_usual_command_line_sets_the_config(command):
    config = config_of(
        """--model llama --dtype half --gpu-memory-utilization 0.85 --max_num_seqs=32
        --max-num-batched-tokens 2K --max-model-len 25.6k --enforce-eager -q awq_marlin
        --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 -pp 1
        --kv-cache-dtype auto --enable-chunked-prefill --download-dir /models""",
        command,
    )
    assert (config.model, config.dtype, config.gpu_memory_fraction) == ("llama", "float16", 0.85)
    assert (config.max_concurrent_requests, config.max_batch_tokens) == (32, 2048)
    assert (config.vllm_args.max_model_len, config.vllm_args.quantization) == (25_600, "awq")
    assert not config.cuda_graphs
    assert config_of("llama --max-model-len -1 --dtype auto", command) == config_of("llama")


def test_the_language_model_is_sharded_and_quantized_and_each_replica_has_an_encoder(deploy):
    placement = deploy("smolvlm -tp 2 -dp 2 --quantization fp8").placement
    instances = {node: found for (node, _), found in placement.replicas.items()}
    assert instances["LLM"] == (Instance((0, 1), 2), Instance((2, 3), 2))
    assert instances["vit_encoder"] == (Instance((0,)), Instance((2,)))
    assert placement.quantization == {"LLM": "fp8", "vit_encoder": None}


def test_the_sizes_replace_a_layout_and_the_other_flags_keep_it(deploy):
    assert deploy("llama_tp2 -tp 1").placement.ranks == [0]
    assert deploy("qwen3_omni -tp 1").placement.ranks == [0]
    kept, plain = deploy("orpheus_tp2 -q fp8"), deploy("orpheus_tp2")
    assert kept.placement.replicas == plain.placement.replicas
    assert kept.placement.quantization["LLM"] == "fp8"
    assert deploy("qwen3_5_moe -tp 2 -ep").placement.experts["LLM"].parallel == "ep"


def test_cache_flags_reach_the_cache_and_survive_the_trip_to_a_worker(deploy):
    first = deploy("llama --max-model-len 100 --block-size 32 --no-enable-prefix-caching -tp 2")
    for deployment in (first, Deployment(first.config, first.model.checkpoint)):
        _, cache = deployment.prompt_cache()
        settings = deployment.caches[cache.name]
        assert (deployment.max_length(cache), settings.page_size) == (100, 32)
        assert (settings.prefix_cache, deployment.placement.ranks) == (False, [0, 1])


def test_what_the_checkpoint_cannot_give_is_refused(deploy):
    for line, changes, cause in [
        ("llama --max-model-len 1M", {}, "--max-model-len may be at most"),
        ("llama -q awq", {}, "not quantized"),
        ("kokoro -tp 2", {}, "not TP-enabled"),
        ("llama --model whisper", {}, "named twice"),
        ("llama -q fp8", {"quantization_config": AWQ}, "stored as 4-bit awq"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            deploy(line, **changes)
    assert deploy("llama -q awq", quantization_config=AWQ).placement.quantization["LLM"] is None


def test_other_flags_change_nothing_or_say_what_to_use(capsys):
    parser, plain = build_parser(), config_of("llama")
    for name, flag in OTHER_FLAGS.items():
        if flag.takes or not flag.advice:
            words = ["serve", f"--{name}", *(flag.takes or "")[:1], "llama"]
            assert resolve_config(parser.parse_args(words))[0] == plain
        if flag.advice:
            with pytest.raises(SystemExit, match="2"):
                parser.parse_args(["serve", "llama", f"--{name}", "other"])
            assert flag.advice in capsys.readouterr().err
    for words in (["-tp", "0"], ["--max-model-len", "1.5"], ["--gpu-memory-utilization", "90"]):
        with pytest.raises(SystemExit, match="2"):
            parser.parse_args(["serve", "llama", *words])


async def test_vllms_variable_for_the_key_still_guards_the_server(monkeypatch):
    monkeypatch.delenv("MSTAR_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    monkeypatch.setattr("mstar.server.run.serve", serve := mock.AsyncMock())
    for words, key in (([], "secret"), (["--api-key", ""], "")):
        arguments = build_parser().parse_args(["serve", "llama", *words])
        await arguments.run(arguments)
        assert serve.call_args.args[3] == key
