"""Has AutoTokenizer turn whatever tokenizer files a checkpoint has into one tokenizer.json.

AutoTokenizer imports torch wherever that is installed, so it runs in a child process that hides
torch. The result is kept on disk, for the frontend, the workers, llguidance and Dynamo to share.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from msgspec import Struct

from mstar.errors import StartupError
from mstar.processing.checkpoint import Checkpoint
from mstar.processing.transformers_loader import cache_folder

_INPUTS = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
_SETTINGS = "settings.json"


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
            folder = _resolve(checkpoint)
        except OSError as error:
            raise StartupError(
                f"cannot load the tokenizer in {checkpoint.folder}: {error}"
            ) from None
        self.path = folder / "tokenizer.json"
        self.settings = Checkpoint(folder).read(_SETTINGS, _Settings)


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    has = checkpoint.has
    return has("tokenizer.json") or has("tokenizer.model") or has("vocab.json") & has("merges.txt")


def _resolve(checkpoint: Checkpoint) -> Path:
    config = _ModelConfig()
    if checkpoint.has("config.json"):
        config = checkpoint.read("config.json", _ModelConfig)
    paths = [path for pattern in _INPUTS for path in sorted(checkpoint.folder.glob(pattern))]
    key = hashlib.sha256(f"{version('transformers')}{version('tokenizers')}{config}".encode())
    for path in (Path(__file__), *paths):
        key.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    target = _root() / key.hexdigest()
    if target.is_dir():
        return target
    for path in paths:
        # transformers' own errors do not name the file.
        if path.suffix == ".json":
            checkpoint.read(path.name, dict)
    with tempfile.TemporaryDirectory(dir=target.parent) as unfinished:
        made = Path(unfinished, "made")
        made.mkdir()
        _convert_in_child(checkpoint.folder, made, config)
        # Another process may have been quicker.
        with contextlib.suppress(OSError):
            made.rename(target)
    return target


@functools.cache
def _root() -> Path:
    root = cache_folder(os.environ) / "tokenizers"
    with contextlib.suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    if not os.access(root, os.W_OK):
        root = Path(tempfile.mkdtemp(prefix="mstar-tokenizers-"))
        atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


def _convert_in_child(source: Path, target: Path, config: _ModelConfig) -> None:
    arguments = [str(source), str(target), config.model_type or "", config.tokenizer_class or ""]
    # With transformers' torch side already loaded, a child would save nothing.
    if "transformers.configuration_utils" in sys.modules:
        fault = _convert(*arguments)
    else:
        child = subprocess.run(
            [os.environ.get("MSTAR_PYTHON", sys.executable), "-P", __file__, *arguments],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        lines = child.stderr.strip().splitlines() or [f"it ended with {child.returncode}"]
        fault = lines[-1] if child.returncode else None
    if fault:
        raise OSError(fault)


def _convert(source: str, target: str, model_type: str, tokenizer_class: str) -> str | None:
    """Gives the fault, if there is one."""
    import transformers

    try:
        known = model_type in transformers.CONFIG_MAPPING
        config = (
            transformers.CONFIG_MAPPING[model_type] if known else transformers.PreTrainedConfig
        )()
        config.update({"tokenizer_class": tokenizer_class or None})
        # Left unset, the last flag warns about any large vocabulary, Mistral's or not.
        loaded = transformers.AutoTokenizer.from_pretrained(
            source, config=config, trust_remote_code=False, fix_mistral_regex=False
        )
        loaded.backend_tokenizer.no_truncation()
        loaded.backend_tokenizer.no_padding()
        loaded.backend_tokenizer.save(f"{target}/tokenizer.json", pretty=False)
        settings = {
            "chat_template": loaded.chat_template,
            "special_tokens": loaded.special_tokens_map,
            "eos_token_id": loaded.eos_token_id,
            "vocab_size": len(loaded),
        }
        Path(target, _SETTINGS).write_text(json.dumps(settings))
    # The tokenizers package raises plain `Exception`s, and its panics are not even those.
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        return f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
    return None


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    sys.exit(_convert(*sys.argv[1:]))
