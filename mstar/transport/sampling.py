"""The sampling parameters, which the conductor sends with each token call."""

from msgspec import Struct

# The id of the value that takes each chunk's `prompt_logprobs` to the conductor. It is the bytes of
# a table with a row per position: the next token's rank and the likeliest tokens as int32, and then
# the log-probabilities of the next token and of those as float32.
PROMPT_SCORES = -1


class Sampling(Struct, array_like=True, kw_only=True, frozen=True):
    """How a token walk picks its next token. A temperature of 0 is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop_tokens: frozenset[int] = frozenset()
    # How many alternatives to report beside each token; None reports no log-probabilities.
    logprobs: int | None = None
    # The name of one of the node's masks.
    mask: str | None = None
    # What the reply must match, in llguidance's syntax. A loop's first token counts as its start.
    grammar: str | None = None
    # For frames: how the codes after the first are sampled, if not as the first is.
    residual: "Sampling | None" = None
    # For frames: this mask takes the place of `mask` in a loop's first `opening_steps`.
    opening_mask: str | None = None
    opening_steps: int = 0
    # Tokens, each with what is added to its logit before the penalties.
    logit_bias: tuple[tuple[int, float], ...] = ()
    # `stop_tokens` are banned until a call and the loop that follows it have made this many.
    min_tokens: int = 0
    # As `logprobs`, for the tokens of a call that is not a loop. It reads no cached prefix.
    prompt_logprobs: int | None = None

    @property
    def is_biased(self) -> bool:
        return bool(self.logit_bias or (self.min_tokens and self.stop_tokens))

    @property
    def is_penalised(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)
