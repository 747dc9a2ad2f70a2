"""Qwen3-Omni's spoken replies on one GPU, beside the floor that reading its weights sets."""

import dataclasses
import tempfile
from pathlib import Path

from benchmarks.harness import Result, counts, parser_for, serving
from mstar.bench.measure import connected, describe
from mstar.bench.report import gpu_name
from mstar.bench.speech import Speech
from mstar.engine.download import resolve_weights
from mstar.launch import run_main
from mstar.model.common.decoder.config import DecoderConfig
from mstar.model.qwen3_omni.config import Config, read_config
from mstar.model.qwen3_omni.model import Qwen3Omni

# 10 s of speech, and the text that it takes to say.
FRAMES, TOKENS = 125, 32
# The tokenizer of random weights has a token for each character, so 8 words make a prompt of 50.
WORK = Speech(
    words=8,
    output_tokens=TOKENS,
    rounds=2,
    runs=3,
    options={"read_aloud": False, "talker_max_output_tokens": FRAMES},
)
_BFLOAT16_BYTES = 2


def _layers(config: DecoderConfig, channels: float) -> float:
    """The parameters in a decoder whose MLPs are `channels` wide."""
    heads = 2 * (config.num_attention_heads + config.kv_heads) * config.head_size
    return config.num_hidden_layers * config.hidden_size * (heads + 3 * channels)


def _used(experts: int, per_token: int, rows: int) -> float:
    """How many experts `rows` tokens reach, if routing is even."""
    return experts * (1 - (1 - per_token / experts) ** rows)


def decode_bytes(config: Config, rows: int) -> float:
    """The weights that the decode steps of `rows` replies read, if all share every step."""
    text, talker = config.thinker_config.text_config, config.talker_config
    predictor = talker.code_predictor_config
    used = _used(text.experts, text.num_experts_per_tok, rows)
    token = _layers(text, used * text.moe_intermediate_size) + text.vocab_size * text.hidden_size
    used = _used(talker.num_experts, talker.num_experts_per_tok, rows)
    channels = used * talker.moe_intermediate_size + talker.shared_expert_intermediate_size
    code = _layers(predictor, predictor.intermediate_size)
    frame = _layers(talker, channels) + (talker.num_code_groups - 1) * code
    return _BFLOAT16_BYTES * (TOKENS * token + FRAMES * frame)


def add_floor(result: Result, weights: str) -> None:
    from mstar.bench.floor import copy_bandwidth

    with tempfile.TemporaryDirectory() as scratch:
        config = read_config(resolve_weights(Qwen3Omni, weights, Path(scratch, "model"), None))
    bandwidth = result.content["copy_bytes_per_second"] = copy_bandwidth()
    for row in result.rows:
        row["floor_ms"] = round(1e3 * decode_bytes(config, row["concurrency"]) / bandwidth, 1)
        row["share"] = round(row["floor_ms"] / row["reply_ms"], 3)
    result.save()


async def main() -> int:
    parser = parser_for(__doc__)
    flag = parser.add_argument
    flag("--layout", choices=("split", "colocated"), default="split")
    flag("--config", help="a file to serve in place of the layout's, such as for a smaller card")
    flag("--concurrency", type=counts, default=[1, 32])
    flag("--runs", type=int, default=WORK.runs)
    flag("--no-baseline", action="store_true", help="leave the floor out")
    arguments = parser.parse_args()
    weights, work = arguments.weights or "random", dataclasses.replace(WORK, runs=arguments.runs)
    result = Result(
        "qwen3-omni", arguments, model="qwen3_omni", weights=weights, workload=describe(work)
    )
    with serving(arguments.config or f"configs/qwen3omni_{arguments.layout}.yaml", weights) as url:
        async with connected(url) as load:
            for concurrency in arguments.concurrency:
                row = await load.measure(work, concurrency)
                seconds = concurrency * row["utterance_seconds"] / row["audio_seconds_per_second"]
                shared = {"layout": arguments.layout, "concurrency": concurrency}
                result.add(shared | row | {"reply_ms": round(1e3 * seconds, 1)})
    if gpu_name() and not arguments.no_baseline:
        add_floor(result, weights)
    return 0


if __name__ == "__main__":
    raise SystemExit(run_main(main))
