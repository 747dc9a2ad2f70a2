"""The talker. One step draws every code of a frame, and never waits for the device."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import Batch, Capture, Embedding, Linear, Step, Weights
from mstar.model.qwen3_tts.config import Config, TalkerConfig
from mstar.model.qwen3_tts.predictor import CodePredictor, Transformer
from mstar.model.qwen3_tts.prompt import NO_CODE
from mstar.sampling import metadata
from mstar.sampling.frames import GREEDY, apply_repetition_penalty, mark_non_finite, plan_draws
from mstar.sampling.sampler import Sampler

MIN_FRAMES = 2
# The sampler numbers its masks from 1, in the order given.
_MAY_END, _MUST_GO_ON = 1, 2


class TextProjection(nn.Module):
    def __init__(self, inputs: int, inner: int, outputs: int) -> None:
        super().__init__()
        self.linear_fc1 = Linear(inputs, inner, bias=True)
        self.linear_fc2 = Linear(inner, outputs, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_fc2(F.silu(self.linear_fc1(x)))


class FrameWriter(nn.Module):
    """A loop carries the sum of the last frame's embeddings, then a flag per first code so far.

    It starts from the codec's start token, so the prefill draws nothing.
    """

    def __init__(
        self, talker: TalkerConfig, model: Transformer, text_padding: int, device: torch.device
    ) -> None:
        super().__init__()
        self._config, self._text_padding, self.model = talker, text_padding, model
        self.codec_embedding = Embedding(talker.vocab_size, talker.hidden_size)
        self.codec_head = Linear(talker.hidden_size, talker.vocab_size)
        self.code_predictor = CodePredictor(talker)
        codebook_size = talker.code_predictor_config.vocab_size
        tags = set(range(codebook_size, talker.vocab_size))
        masks = {"may end": tags - {talker.codec_eos_token_id}, "must go on": tags}
        # With no slots: the one state that draws need is in the carry.
        self._first_sampler = Sampler(talker.vocab_size, 0, masks, device)
        self._other_sampler = Sampler(codebook_size, 0, {}, device)

    def embed_text(self, text: Tensor) -> Tensor:
        raise NotImplementedError

    def next_text(self, batch: Batch) -> list[int]:
        """Per row, the token that this step adds to the text lane."""
        raise NotImplementedError

    def may_end(self, batch: Batch) -> np.ndarray:
        return ~np.array(batch["ignore_eos"])

    def after_load(self) -> None:
        start = self.codec_embedding.weight[self._config.codec_bos_id]
        self._first_carry = F.pad(start.float(), (0, self._config.vocab_size))

    def captures(self) -> list[Capture]:
        token = torch.tensor(self._text_padding, dtype=torch.int32)
        lanes = torch.tensor([self._text_padding, NO_CODE], dtype=torch.int32)
        plan = plan_draws([0], [0], [GREEDY], self._config.num_code_groups)[0]
        frame = (self._first_carry, token, torch.ones(1, dtype=torch.float32), plan)
        return [
            Capture(self.read_prompts, (lanes,), state=("talker_kv",), packed=True),
            Capture(self.write_frame, frame, state=("talker_kv",)),
        ]

    def talker_prefill(self, batch: Batch) -> None:
        lanes = np.concatenate(batch["lanes"], dtype=np.int32)
        batch.replay(self.read_prompts, torch.from_numpy(lanes))

    def talker_decode(self, batch: Batch) -> Step:
        carry = torch.stack([self._first_carry if c is None else c for c in batch["carry"]])
        carry, codes, done = batch.replay(
            self.write_frame,
            carry,
            torch.tensor(self.next_text(batch), dtype=torch.int32),
            torch.tensor(batch["penalty"], dtype=torch.float32)[:, None],
            self._plan_draws(batch),
        )
        return Step(carry, codes=codes, done=done)

    def read_prompts(self, batch: Batch, lanes: Tensor) -> None:
        text, codes = lanes.unbind(1)
        x = self.codec_embedding(codes.clamp(min=0)) * (codes != NO_CODE)[:, None]
        self._transform(batch, x, text)

    def write_frame(
        self, batch: Batch, carry: Tensor, text: Tensor, penalty: Tensor, plan: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        config, plan = self._config, plan.transpose(0, 1).contiguous()
        x, seen = carry.split([config.hidden_size, config.vocab_size], dim=1)
        state = self._transform(batch, x, text)
        logits = self.codec_head(state).float()
        first = self._first_sampler.sample(apply_repetition_penalty(logits, seen, penalty), plan[0])
        embedding = self.codec_embedding(first)
        others, embeddings, last_logits = self.code_predictor(
            state, embedding, lambda group, logits: self._other_sampler.sample(logits, plan[group])
        )
        total = torch.stack([embedding, *embeddings]).sum(0, dtype=torch.float32)
        carry = torch.cat([total, seen.scatter(1, first.long()[:, None], 1.0)], dim=1)
        # The last codebook's logits follow from every earlier state of the frame.
        codes = mark_non_finite(torch.stack([first, *others], dim=1), last_logits)
        return carry, codes, first == config.codec_eos_token_id

    def _transform(self, batch: Batch, codes: Tensor, text: Tensor) -> Tensor:
        x = self.embed_text(text)
        attention = batch.attention("talker_attn")
        return self.model(x.add_(codes), attention, self.model.rotary(attention.positions))

    def _plan_draws(self, batch: Batch) -> Tensor:
        """[rows, codebooks, words]. A draw's noise is fixed by its seed, frame and codebook."""
        groups = self._config.num_code_groups
        plan = plan_draws(batch.seeds, batch.steps, batch["other_draws"], groups)
        # Indexing costs far less in numpy, and this runs at every step.
        first, numbers = plan.numpy()[:, 0], [step * groups for step in batch.steps]
        first[:] = plan_draws(batch.seeds, numbers, batch["first_draw"], 1).numpy()[:, 0]
        first[:, metadata.MASK] = np.where(self.may_end(batch), _MAY_END, _MUST_GO_ON)
        return plan


class Talker(FrameWriter):
    def __init__(self, config: Config, device: torch.device) -> None:
        talker, width = config.talker_config, config.talker_config.text_hidden_size
        super().__init__(talker, Transformer(talker), config.tts_pad_token_id, device)
        self.text_embedding = Embedding(talker.text_vocab_size, width)
        self.text_projection = TextProjection(width, width, talker.hidden_size)

    def embed_text(self, text: Tensor) -> Tensor:
        return self.text_projection(self.text_embedding(text))

    def next_text(self, batch: Batch) -> list[int]:
        return [
            trailing[step] if step < len(trailing) else self._text_padding
            for trailing, step in zip(batch["trailing"], batch.steps, strict=True)
        ]

    def may_end(self, batch: Batch) -> np.ndarray:
        return super().may_end(batch) & (np.array(batch.steps) >= MIN_FRAMES)


def load_talker(config: Config, weights: Weights) -> Talker:
    names = {f"^{name}": f"model.{name}" for name in ("text_embedding", "codec_embedding")}
    return weights.load(Talker(config, weights.device), names | {"^": "talker."})
