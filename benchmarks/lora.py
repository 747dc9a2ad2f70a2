"""Decoding with requests spread over many LoRA adapters, beside the same model with none."""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.harness import ROOT, Result, counts, parser_for, serving
from mstar.bench.completions import Completions
from mstar.bench.measure import describe, measure
from mstar.config.schema import load_config
from mstar.engine.download import resolve_weights
from mstar.launch import run_main
from mstar.model.common.decoder.config import DecoderConfig
from mstar.registry import find_family


def write_adapters(sizes: DecoderConfig, folder: Path, count: int, rank: int) -> list[str]:
    """Random ones for all seven projections, as the entries of `--lora-modules`."""
    width, inner = sizes.hidden_size, sizes.intermediate_size
    queries, keys = sizes.num_attention_heads * sizes.head_size, sizes.kv_heads * sizes.head_size
    shapes = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    targets = [name.partition(".")[2] for name in shapes]
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    for number in range(count):
        tensors = {
            f"base_model.model.model.layers.{layer}.{name}.lora_{factor}.weight": (
                torch.randn(shape).div_(64).bfloat16()
            )
            for layer in range(sizes.num_hidden_layers)
            for name, (outputs, inputs) in shapes.items()
            for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
        }
        (own := folder / f"adapter{number}").mkdir()
        (own / "adapter_config.json").write_text(json.dumps(config))
        save_file(tensors, own / "adapter_model.safetensors")
    return [f"adapter{number}={folder}/adapter{number}" for number in range(count)]


async def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--config", default="benchmarks/llama-3b.yaml")
    parser.add_argument("--concurrency", type=counts, default="1,64")
    parser.add_argument("--prompt-tokens", type=int, default=384)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--adapters", type=int, default=16)
    parser.add_argument("--rank", type=int, default=16)
    arguments = parser.parse_args()
    lengths = {name: getattr(arguments, name) for name in ("prompt_tokens", "output_tokens")}
    work, config = Completions(**lengths, rounds=2, runs=3), load_config(ROOT / arguments.config)
    result = Result("lora", arguments, rank=arguments.rank, workload=describe(work))
    of_base: dict[int, float] = {}
    with tempfile.TemporaryDirectory() as scratch:
        family, weights = find_family(config.model), arguments.weights or config.weights
        base = resolve_weights(family, weights, Path(scratch, "base"), None, with_weights=False)
        sizes = base.config(DecoderConfig)
        entries = write_adapters(sizes, Path(scratch), arguments.adapters, arguments.rank)
        for named in ([], entries):
            flags = ["--lora-modules", *named] if named else []
            with serving(arguments.config, arguments.weights, *flags) as url:
                figures = await measure(url, work, arguments.concurrency, adapters=bool(named))
            for row in figures["rows"]:
                speed = row["tokens_per_second"]
                share = speed / of_base.setdefault(row["concurrency"], speed)
                result.add({"adapters": len(named)} | row | {"of_base": round(share, 3)})
    return 0


if __name__ == "__main__":
    raise SystemExit(run_main(main))
