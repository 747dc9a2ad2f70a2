"""The settings of transformers' GenerationConfig that shape a text reply."""

from typing import Any

from msgspec import Struct

from mstar.errors import StartupError
from mstar.processing.checkpoint import Checkpoint

_TokenIds = int | list[int] | None

# Those that mstar cannot follow, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "num_beams": (1,),
    "min_length": (0, 1),
    "min_new_tokens": (0,),
    "no_repeat_ngram_size": (0,),
    "guidance_scale": (1,),
    "penalty_alpha": (0,),
    "forced_bos_token_id": (),
    "exponential_decay_length_penalty": (),
    "watermarking_config": (),
    "begin_suppress_tokens": ([],),
    "sequence_bias": ([], {}),
    "stop_strings": ([],),
}
_UNSUPPORTED_IN_SAMPLING = {
    "typical_p": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "top_h": (),
}
_OTHER_HEADS = ("Classification", "ForQuestionAnswering", "RewardModel")


class GenerationConfig(Struct):
    eos_token_id: _TokenIds = None
    max_new_tokens: int | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    suppress_tokens: list[int] | None = None
    bad_words_ids: list[list[int]] | None = None

    @property
    def banned_tokens(self) -> list[int]:
        """transformers does not let `bad_words_ids` ban an end token."""
        words = {word[0] for word in self.bad_words_ids or () if len(word) == 1}
        return sorted({*(self.suppress_tokens or ()), *words - _as_set(self.eos_token_id)})

    def refuse_unsupported(self, checkpoint: Checkpoint, masked: bool) -> None:
        """`masked` says that `banned_tokens` are seen to."""
        given = checkpoint.generation(dict)
        idle = _UNSUPPORTED | (_UNSUPPORTED_IN_SAMPLING if self.do_sample else {})
        asked = [name for name, values in idle.items() if given.get(name) not in (None, *values)]
        if any(len(word) > 1 for word in self.bad_words_ids or ()):
            asked.append("bad_words_ids of several tokens")
        if self.banned_tokens and not masked:
            asked.append("banned tokens in config.json")
        if asked:
            raise StartupError(
                f"the generation config in {checkpoint.folder} sets {', '.join(asked)}, which "
                "mstar cannot follow; serve a copy whose generation_config.json leaves that out"
            )


class _ModelConfig(Struct):
    eos_token_id: _TokenIds = None
    text_config: "_ModelConfig | None" = None
    architectures: list[str] | None = None


def refuse_other_heads(checkpoint: Checkpoint) -> None:
    """A classifier has the model type of its base, so otherwise only its weights would tell."""
    names = checkpoint.read_optional("config.json", _ModelConfig).architectures
    if names and not checkpoint.random and all(name.endswith(_OTHER_HEADS) for name in names):
        raise StartupError(f"{checkpoint.folder} is a {names[0]}, which does not generate text")


def configured_end_tokens(checkpoint: Checkpoint, generation: GenerationConfig) -> set[int]:
    """Of both configs. A config class's default is left out: in most vocabularies it is text."""
    config = checkpoint.read_optional("config.json", _ModelConfig)
    if config.eos_token_id is None and config.text_config:
        config = config.text_config
    return _as_set(generation.eos_token_id) | _as_set(config.eos_token_id)


def _as_set(ids: _TokenIds) -> set[int]:
    return {ids} if isinstance(ids, int) else set(ids or ())
