"""Finds a checkpoint's tokenizer files, and has AutoTokenizer turn them into one tokenizer.json."""

import hashlib
from pathlib import Path

from msgspec import Struct

from mstar.errors import StartupError
from mstar.processing.checkpoint import Checkpoint
from mstar.processing.transformers_cache import run_cached
from mstar.processing.transformers_jobs import RESULT

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_INPUTS = (*TOKENIZER_FILES, "chat_template.jinja", "additional_chat_templates/*.jinja")


class _ModelConfig(Struct):
    """What AutoTokenizer reads of config.json."""

    model_type: str | None = None
    tokenizer_class: str | None = None


class _Settings(Struct):
    chat_template: str | dict[str, str] | None
    # Such as "eos_token", by name. Chat templates get these as variables.
    special_tokens: dict[str, str]
    eos_token_id: int | None
    vocab_size: int


class LoadedTokenizer:
    """Raises `StartupError`. Cheap once any process has loaded the same files."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        if not has_tokenizer(checkpoint):
            raise StartupError(
                f"{checkpoint.folder} has no tokenizer.json, nor vocab.json and merges.txt"
            )
        try:
            folder = _convert(checkpoint)
        except OSError as error:
            raise StartupError(
                f"cannot load the tokenizer in {checkpoint.folder}: {error}"
            ) from None
        self.path = folder / "tokenizer.json"
        self.settings = Checkpoint(folder).read(RESULT, _Settings)


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    has = checkpoint.has
    return has("tokenizer.json") or has("tokenizer.model") or has("vocab.json") & has("merges.txt")


def _convert(checkpoint: Checkpoint) -> Path:
    config = checkpoint.read_optional("config.json", _ModelConfig)
    classes = [config.model_type or "", config.tokenizer_class or None]
    paths = [path for pattern in _INPUTS for path in sorted(checkpoint.folder.glob(pattern))]
    digests = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
    try:
        return run_cached("tokenizers", [str(checkpoint.folder), *classes], [classes, digests])
    except OSError:
        # transformers' own errors do not name a damaged file.
        for name in digests:
            if name.endswith(".json"):
                checkpoint.read(name, dict)
        raise
