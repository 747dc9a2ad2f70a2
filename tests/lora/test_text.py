"""Adapters that PEFT saved for text models, against PEFT's own models."""

import asyncio
import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mstar.deployment import Deployment
from mstar.engine import PagesStored, parse_config
from mstar.engine.adapters import resolve_adapters
from mstar.errors import NotFound, RequestError, StartupError
from mstar.graph import Checkpoint
from mstar.layers.quantization.packed_method import PackedLinearMethod
from mstar.protocol import Chunk
from mstar.worker.estimate import estimate_ranks
from tests.model.transformers.test_architectures import MIXED
from tests.support.adapters import PROJECTIONS, write_adapter
from tests.support.architectures import tiny_engine, write_tiny
from tests.support.bfloat16 import assert_as_close, in_bfloat16
from tests.support.checkpoints import SMOLLM, write_tiny_decoder
from tests.support.engines import DEVICES, engine_for, reply_to, request_for, wait_until_idle
from tests.support.graphs import stand_in_for_cuda_graphs
from tests.support.quantized import quantize_folder

STEPS = 10
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "max_output_tokens": STEPS}
KINDS = {
    "plain": {},
    # Its ranks take one, two and three chunks.
    "patterned": {
        "r": 20,
        "use_rslora": True,
        "rank_pattern": {"k_proj": 3, r"layers\.1\..*down_proj": 40},
        "alpha_pattern": {"^model.layers.0.mlp.up_proj": 100},
    },
    "one layer": {
        "target_modules": ["q_proj", "v_proj"],
        "layers_to_transform": [1],
        "saving": {"safe_serialization": False},
    },
    "ends": {"target_modules": ["embed_tokens", "lm_head", "up_proj"]},
}


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(250), k=length)


def assert_follows(model, prompt, reply):
    logits = model(torch.tensor([prompt + reply.token_ids])).logits[0, len(prompt) - 1 : -1]
    best = logits.log_softmax(1).max(1)
    assert reply.token_ids == best.indices.tolist()
    assert [e.chosen for e in reply.logprobs] == pytest.approx(best.values.tolist(), abs=1e-3)


async def ask_all(engine, models, lengths, **options):
    """Every adapter gets every prompt, all at once."""
    asked = [(name, prompt_of(length)) for length in lengths for name in models]
    replies = await asyncio.gather(
        *(reply_to(engine, raw=ids, adapter=name, **GREEDY | options) for name, ids in asked)
    )
    for (name, ids), reply in zip(asked, replies, strict=True):
        assert_follows(models[name], ids, reply)
    assert len({tuple(reply.token_ids) for reply in replies[: len(models)]}) == len(models)
    return (await wait_until_idle(engine)).workers[0]


@pytest.fixture(scope="module")
def adapted(tiny_llama, tmp_path_factory):
    """The adapters' folders, and their merged models with the base under None."""
    folders = {name: str(tmp_path_factory.mktemp("adapter")) for name in KINDS}
    models = {
        name: write_adapter(tiny_llama[1], folders[name], seed, **config)
        for seed, (name, config) in enumerate(KINDS.items())
    }
    return folders, {None: tiny_llama[1]} | models


@pytest.mark.parametrize("device", DEVICES)
async def test_adapters_and_the_base_share_steps_and_graphs(
    tiny_llama, adapted, device, monkeypatch
):
    if device == "cpu":
        stand_in_for_cuda_graphs(monkeypatch.setattr)
    folders, models = adapted
    sizes = {"max_concurrent_requests": 10, "max_batch_tokens": 48, "compile_level": 0}
    async with engine_for(
        "llama", tiny_llama[0], lora_modules=folders, device=device, dtype="float32", **sizes
    ) as engine:
        assert engine.adapters == folders
        stats = await ask_all(engine, models, [37, 2])
        assert stats.largest_batch["LLM"] > len(models)
        assert device == "cuda" or stats.captured_steps == stats.steps
        # A grammar's pass has only some of the step's rows.
        anything = {"response_format": {"type": "json_object"}, "temperature": 0}
        anything |= {"raw": [5, 6], "adapter": "ends", "max_output_tokens": 6}
        alone = await reply_to(engine, **anything)
        _, beside = await asyncio.gather(
            reply_to(engine, raw=[1], **GREEDY), reply_to(engine, **anything)
        )
        assert beside.token_ids == alone.token_ids
        for change in (engine.load_adapter("new", folders["plain"]), engine.unload_adapter("ends")):
            with pytest.raises(RequestError, match="allow_runtime_lora"):
                await change


@pytest.mark.gpu
async def test_in_bfloat16_it_errs_no_more_than_transformers(tiny_llama, adapted):
    folders, models = adapted
    config = {"lora_modules": folders, "max_loras": 3, "max_batch_tokens": 400, "compile_level": 0}
    config |= {"resources": {"attn": {"backend": "triton"}, "kv_cache": {"max_num_pages": 512}}}
    asked = [(name, prompt_of(length)) for length in (150, 3, 20, 9, 1) for name in models]
    options = GREEDY | {"max_output_tokens": 30}
    async with engine_for("llama", tiny_llama[0], device="cuda", **config) as engine:
        replies = await asyncio.gather(
            *(reply_to(engine, raw=ids, adapter=name, **options) for name, ids in asked)
        )
        stats = (await engine.stats()).workers[0]
    assert stats.captured_steps == stats.steps
    ours, theirs = [], []
    for (name, ids), reply in zip(asked, replies, strict=True):
        exact, rounded = (
            model(torch.tensor([ids + reply.token_ids])).logits[0, len(ids) - 1 : -1].float()
            for model in (models[name], in_bfloat16(models[name]))
        )
        exact, rounded = (x.log_softmax(1)[range(30), reply.token_ids] for x in (exact, rounded))
        ours.append(torch.tensor([entry.chosen for entry in reply.logprobs]) - exact)
        theirs.append(rounded - exact)
    assert_as_close(torch.cat(ours).abs(), torch.cat(theirs).abs())


@pytest.mark.slow
@pytest.mark.parametrize("split", ["tp_size", "sp_size"])
async def test_two_ranks_share_the_work(tiny_llama, adapted, split):
    folders, models = adapted
    groups = [{"node_names": ["LLM"], "ranks": [0, 1], split: 2}]
    config = {"lora_modules": folders, "max_loras": 3, "allow_runtime_lora": True}
    async with engine_for("llama", tiny_llama[0], node_groups=groups, **config) as engine:
        stats = await ask_all(engine, models, [21], max_output_tokens=4)
        assert (stats.largest_batch["LLM"] > 1) == (split == "tp_size")
        await engine.load_adapter("plain", folders["ends"], replace=True)
        await ask_all(engine, {"plain": models["ends"]}, [21], max_output_tokens=4)


@pytest.mark.parametrize(("host_pages", "counter"), [(0, "recomputes"), (64, "offloads")])
async def test_more_adapters_than_slots_under_preemption(tiny_llama, adapted, host_pages, counter):
    folders, models = adapted
    cache = {"max_num_pages": 24, "page_size": 4, "cpu_offload_pages": host_pages}
    async with engine_for(
        "llama", tiny_llama[0], lora_modules=folders, max_loras=2, resources={"kv_cache": cache}
    ) as engine:
        stats = await ask_all(engine, models, [9, 13], max_output_tokens=24)
    assert stats.counters[counter] > 0


async def test_cached_pages_belong_to_one_adapters_weights(tiny_llama, adapted, tmp_path):
    folders, models = adapted
    ids, events = prompt_of(50), []

    async def hits(name, model):
        before = (await engine.stats()).workers[0].counters.get("prefix_hit_tokens", 0)
        assert_follows(model, ids, await reply_to(engine, raw=ids, adapter=name, **GREEDY))
        return (await engine.stats()).workers[0].counters["prefix_hit_tokens"] - before

    async with engine_for("llama", tiny_llama[0], allow_runtime_lora=True) as engine:
        engine.subscribe(events.append)
        await engine.load_adapter("a", shutil.copytree(folders["plain"], tmp_path / "a").as_posix())
        await engine.load_adapter("b", folders["ends"])
        served = {None: models[None], "a": models["plain"], "b": models["ends"]}
        assert [await hits(*pair) for pair in served.items()] == [0, 0, 0]
        assert [await hits(*pair) for pair in served.items()] == [48, 48, 48]
        assert [e.adapter for e in events if isinstance(e, PagesStored)] == [None, "a", "b"]

        # The same name and folder get other weights, while a request has the old ones.
        longer = GREEDY | {"max_output_tokens": 200}
        call = await engine.submit(request_for(raw=[7, 8], adapter="a", **longer))
        await engine.unload_adapter("a")
        with pytest.raises(NotFound, match="'a'"):
            await reply_to(engine, raw=ids, adapter="a")
        shutil.copytree(folders["patterned"], tmp_path / "a", dirs_exist_ok=True)
        await engine.load_adapter("a", str(tmp_path / "a"))
        assert await hits("a", models["patterned"]) == 0
        assert_follows(models["plain"], [7, 8], Chunk.join_text([c async for c in call.chunks()]))
        await wait_until_idle(engine)


async def test_a_tied_head_and_its_embedding_change_apart(tmp_path):
    base = write_tiny_decoder(tmp_path / "base", "qwen2", tie_word_embeddings=True)
    kinds = {
        "head": {"target_modules": ["lm_head"]},
        "embedding": {"target_modules": ["embed_tokens"]},
        "tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        "copies": {"saving": {"save_embedding_layers": True}},
    }
    models = {n: write_adapter(base, tmp_path / n, merge=False, **k) for n, k in kinds.items()}
    folders = {name: str(tmp_path / name) for name in kinds}
    async with engine_for("llama", tmp_path / "base", lora_modules=folders) as engine:
        await ask_all(engine, models, [12])


@pytest.mark.parametrize("scheme", ["gptq act-order", "fp8 block"])
async def test_an_adapter_goes_around_packed_weights(tmp_path, monkeypatch, scheme):
    from transformers import AutoModelForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    write_tiny_decoder(tmp_path / "base", "llama", num_hidden_layers=1, **sizes)
    quantized, plain = quantize_folder(tmp_path / "base", tmp_path, scheme)
    base = AutoModelForCausalLM.from_pretrained(plain).requires_grad_(False)
    models = {None: base, "a": write_adapter(base, tmp_path / "a")}
    monkeypatch.setattr(PackedLinearMethod, "packs_on_cpu", True)
    async with engine_for("llama", quantized, lora_modules={"a": str(tmp_path / "a")}) as engine:
        await ask_all(engine, models, [5], max_output_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "ends", "config"),
    [("gemma3_text", ["embed_tokens"], {}), ("gpt2", ["wte", "lm_head"], {"fan_in_fan_out": True})],
)
async def test_a_decoder_that_runs_in_transformers_modules(tmp_path, model_type, ends, config):
    base = write_tiny(tmp_path / "base", model_type, **MIXED if "gemma" in model_type else {})
    models = {
        None: base,
        "ends": write_adapter(base, tmp_path / "ends", merge=False, target_modules=ends),
    }
    models["all"] = write_adapter(base, tmp_path / "all", target_modules="all-linear", **config)
    folders = {name: str(tmp_path / name) for name in ("all", "ends")}
    async with tiny_engine(tmp_path / "base", lora_modules=folders) as engine:
        assert (await ask_all(engine, models, [15, 2])).largest_batch["LLM"] > 3


def edited(source, folder, tensors=lambda saved: saved, **config):
    shutil.copytree(source, folder)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    weights = folder / "adapter_model.safetensors"
    save_file(tensors({k: v.clone() for k, v in load_file(weights).items()}), weights)
    return str(folder)


async def test_what_cannot_be_served_is_refused_and_harms_nothing(tiny_llama, adapted, tmp_path):
    folders, models = adapted
    base, key = models[None], "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    table = "base_model.model.model.embed_tokens.base_layer.weight"
    wide = write_tiny_decoder(tmp_path / "wide", "llama", hidden_size=48)
    deep = write_tiny_decoder(tmp_path / "deep", "llama", num_hidden_layers=3)
    saved_by_peft = {
        "DoRA": (base, {"use_dora": True}),
        "modules_to_save": (base, {"modules_to_save": ["lm_head"]}),
        "trained biases": (base, {"lora_bias": True}),
        "trainable_token_indices": (base, {"trainable_token_indices": [1]}),
        "rank is 65, and max_lora_rank is 64": (base, {"r": 65}),
        r"has the shape \[48, 160\], but this model's has \[96, 160\]": (wide, {}),
        "model.layers.2.* is no layer of this model": (deep, {}),
    }
    sources = {}
    for number, (cause, (model, config)) in enumerate(saved_by_peft.items()):
        write_adapter(model, folder := tmp_path / f"saved{number}", merge=False, **config)
        sources[cause] = str(folder)
    changes = {
        "'pissa'": {"init_lora_weights": "pissa"},
        "activated LoRA": {"alora_invocation_tokens": [1]},
        "peft_type is 'IA3'": {"peft_type": "IA3"},
        "sets use_future": {"use_future": True},
        "the rank 5": {"r": 5},
        "pattern .* fails": {"rank_pattern": {"(": 4}},
        "config does not target": {"layers_to_transform": 0},
        "NaN": {"tensors": lambda saved: saved | {key: saved[key] * torch.nan}},
        "only one of": {"tensors": lambda saved: {k: v for k, v in saved.items() if k != key}},
        "norm.weight is no part": {"tensors": lambda t: t | {"model.norm.weight": torch.ones(96)}},
        "no lora_A": {"tensors": lambda saved: {}},
    }
    for number, (cause, change) in enumerate(changes.items()):
        sources[cause] = edited(folders["plain"], tmp_path / f"edited{number}", **change)
    sources["whole model.embed_tokens that is not the base's"] = edited(
        folders["ends"], tmp_path / "trained", lambda saved: saved | {table: saved[table] * 1.02}
    )
    sources["cut short"] = edited(folders["plain"], tmp_path / "cut")
    with (tmp_path / "cut" / "adapter_model.safetensors").open("r+b") as file:
        file.truncate(2000)
    sources |= {"no adapter_config.json": str(tmp_path), "neither a folder": str(tmp_path / "no")}

    def respelt(saved):
        untrained = {
            "tower.q.lora_A.weight": torch.ones(4, 8),
            "tower.q.lora_B.weight": torch.zeros(8, 4),
        }
        return untrained | {
            k.replace("base_model.model.model.", "").replace(".weight", ".default.weight"): v
            for k, v in saved.items()
        }

    async with engine_for("llama", tiny_llama[0], allow_runtime_lora=True) as engine:
        await engine.load_adapter("a", edited(folders["plain"], tmp_path / "bare", respelt))
        for cause, source in sources.items():
            with pytest.raises(RequestError, match=f"adapter 'a': .*{cause}") as refusal:
                await engine.load_adapter("a", source, replace=True)
            assert refusal.value.status == 400
        with pytest.raises(RequestError, match="already loaded"):
            await engine.load_adapter("a", folders["ends"])
        await ask_all(engine, {None: base, "a": models["plain"]}, [5])


@pytest.mark.slow
async def test_the_real_smollm(tmp_path):
    from transformers import AutoModelForCausalLM

    stock = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).requires_grad_(False)
    models = {None: stock}
    kinds = {"a": PROJECTIONS, "b": "all-linear", "c": ["q_proj", "v_proj"]}
    for seed, (name, targets) in enumerate(kinds.items()):
        settings = {"target_modules": targets, "r": 8, "strength": 0.1, "merge": name == "a"}
        models[name] = write_adapter(stock, tmp_path / name, seed, **settings)
    folders = {name: str(tmp_path / name) for name in kinds}
    ids = [6403, 1980, 253, 655, 28]
    async with engine_for("llama", SMOLLM, lora_modules=folders) as engine:
        replies = await asyncio.gather(
            *(reply_to(engine, raw=ids, adapter=name, **GREEDY) for name in models)
        )
        assert (await engine.stats()).workers[0].largest_batch["LLM"] == 4
    for model, reply in zip(models.values(), replies, strict=True):
        assert_follows(model, ids, reply)
    assert len({reply.logprobs[0].chosen for reply in replies}) == 4


def test_estimates_count_the_slots_and_refuse_a_misfit(tiny_llama, adapted, tmp_path):
    def estimate(folder, source):
        config = parse_config({"model": "llama", "lora_modules": {"a": source}, "max_loras": 3})
        deployment = Deployment(resolve_adapters(config, None), Checkpoint(folder))
        return estimate_ranks(deployment, False, torch.float32)[0]

    # Only one layer's fused q, k and v get slots, which hold 16 ranks.
    slots = estimate(tiny_llama[0], adapted[0]["one layer"]).adapters
    assert slots == {"LLM": 3 * 16 * (3 * 96 + 384 + 128 + 128) * 4}
    write_tiny_decoder(tmp_path, "llama", num_hidden_layers=1)
    with pytest.raises(StartupError, match="no layer of this model"):
        estimate(tmp_path, adapted[0]["one layer"])
