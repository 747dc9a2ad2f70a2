"""A Llama that runs out of memory in the middle of a step, when certain tokens are in it."""

import datetime

import torch

from mstar.distributed import tp_group
from mstar.distributed.parallel import current_parallel
from mstar.layers.storage import KVStorage
from mstar.model.llama.model import Llama

ON_LEADER, ON_FOLLOWER, ON_ALL, IN_COMPANY, AFTER_THE_DRAW, BUG_ON_FOLLOWER, BUG = range(500, 507)
# The pages of a sequence that cannot be moved out, and of one that cannot be moved in.
NO_GATHER, NO_SCATTER = 5, 7
# The pages of one that only a follower cannot take in.
NO_SCATTER_ON_FOLLOWER = 9


def exhaust(like):
    if like.is_cuda:
        torch.empty(torch.cuda.mem_get_info()[1] * 2, dtype=torch.uint8, device=like.device)
    raise torch.OutOfMemoryError("CUDA out of memory") if like.is_cpu else AssertionError


def _expect_no_other_rank():
    tp_group.FAILURE_TIMEOUT = datetime.timedelta(seconds=1)


def _starve_moves(rank):
    def starved(move, fatal):
        def run(storage, pages, *data):
            if data and rank and len(pages) == NO_SCATTER_ON_FOLLOWER:
                _expect_no_other_rank()
                exhaust(storage.tensor)
            if len(pages) == fatal:
                exhaust(storage.tensor)
            return move(storage, pages, *data)

        return run

    KVStorage.gather = starved(KVStorage.gather, NO_GATHER)
    KVStorage.scatter = starved(KVStorage.scatter, NO_SCATTER)


class Glutton(Llama):
    def declare(self):
        super().declare()
        self.load, self.LLM.build = self.LLM.build, self.build

    def build(self, weights):
        decoder, group = self.load(weights), current_parallel().whole
        logits, step = decoder.logits, {}
        _starve_moves(group.rank)

        def note(_, arguments):
            [batch] = arguments
            # Replies may hold any token, so only prompts that repeat one ask for a fault.
            tokens = batch.tokens.tolist()
            asked = {token for token in tokens if tokens.count(token) >= 12}
            step.update(asked=asked, rows=len(batch), projections=0)

        def between_collectives(_, arguments):
            if step["asked"] in ({ON_LEADER}, {ON_FOLLOWER}):
                _expect_no_other_rank()
            fatal = {ON_ALL, (ON_LEADER, ON_FOLLOWER)[group.rank]}
            if step["asked"] & (fatal | ({IN_COMPANY} if step["rows"] > 1 else set())):
                # It must not outlive the step.
                _held = arguments[0].new_empty(1 << 26)
                exhaust(_held)
            if step["asked"] & {BUG, BUG_ON_FOLLOWER if group.rank else BUG}:
                raise ValueError("a bug")

        def project(hidden):
            """Log-probabilities take a second projection, once the tokens are drawn."""
            step["projections"] += 1
            if AFTER_THE_DRAW in step["asked"] and step["projections"] > 1:
                exhaust(hidden)
            return logits(hidden)

        decoder.register_forward_pre_hook(note)
        decoder.layers[1].mlp.register_forward_pre_hook(between_collectives)
        decoder.logits = project
        return decoder
