"""Scores a text through an engine whose worker is in this process."""

import pytest
import torch

from tests.support.engines import reply_to


async def prompt_logprobs(engine, ids):
    """[tokens, vocabulary], which no option gives. The prompt must fit in one step."""
    found = []

    def score(module, _, hidden):
        if hasattr(module, "logits") and len(hidden) == len(ids):
            found.append(module.logits(hidden).log_softmax(1))

    with torch.nn.modules.module.register_module_forward_hook(score):
        reply = await reply_to(engine, raw=ids.tolist(), max_output_tokens=1, logprobs=1)
    [logprobs], [(token, best)] = found, reply.logprobs[0].top
    assert logprobs[-1, token].item() == pytest.approx(best, abs=1e-3)
    return logprobs


def perplexity_of(windows, logprobs):
    chosen = [own[:-1].gather(1, ids[1:, None]) for ids, own in zip(windows, logprobs, strict=True)]
    return torch.cat(chosen).mean().neg().exp().item()
