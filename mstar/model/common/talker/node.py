"""The talker's node and its sampling."""

from collections.abc import Callable
from typing import Any

from msgspec import structs

from mstar import graph
from mstar.model.common.talker.config import TalkerConfig


def talker_node(
    config: TalkerConfig, build: Callable[[Any], Any], attention: graph.Attention, **options: Any
) -> graph.FrameNode:
    # The first codebook's table also has the tags of the prompt, and the end.
    tags = set(range(config.code_predictor_config.vocab_size, config.vocab_size))
    return graph.FrameNode(
        "Talker",
        build,
        [attention],
        codes=config.num_code_groups,
        vocab_size=config.vocab_size,
        masks={"may end": tags - {config.codec_eos_token_id}, "must go on": tags},
        prefill="talker_prefill",
        decode="talker_decode",
        max_batch=128,
        max_cpu_batch=32,
        **options,
    )


def talker_sampling(
    config: TalkerConfig,
    first: graph.Sampling,
    residual: graph.Sampling,
    ignore_eos: bool,
    min_frames: int = 0,
) -> graph.Sampling:
    return structs.replace(
        first,
        residual=residual,
        stop_tokens=frozenset([config.codec_eos_token_id]),
        mask="must go on" if ignore_eos else "may end",
        opening_mask="must go on",
        opening_steps=min_frames,
    )
