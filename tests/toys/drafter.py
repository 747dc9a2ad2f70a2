"""A Llama that proposes draft tokens: each token's successor in a table beside its weights."""

import torch

from mstar.model.llama.model import Llama


class Drafter(Llama):
    def declare(self):
        super().declare()
        self.LLM.draft_tokens, build = 3, self.LLM.build
        self.LLM.build = lambda weights: _with_drafts(build(weights), self.checkpoint.folder)


def _with_drafts(module, folder):
    following = torch.load(folder / "following.pt").to(torch.get_default_device())

    def propose(hidden, tokens):
        return torch.stack([tokens := following[tokens] for _ in range(3)], dim=1)

    module.propose = propose
    return module
