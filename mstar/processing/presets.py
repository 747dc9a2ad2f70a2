"""The files that stand in for a checkpoint's under `--weights random` and `tiny`.

A family's module has a presets.yaml beside it, which maps the class's name, then "random" or
"tiny", then file names to their contents. The entry `toy_tokenizer` has a `vocab_size`,
`special_tokens` and perhaps a `folder`, from which the tokenizer's files are generated.
"""

import itertools
import string
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
import yaml
from tokenizers import decoders, models, pre_tokenizers

from mstar.errors import ConfigError
from mstar.processing.checkpoint import Checkpoint

_TOY_TEMPLATE = Path(__file__).with_name("toy_template.jinja").read_text()


def read_preset(family: type, name: str) -> dict[str, Any]:
    """A class that has no presets of its own takes those of its nearest base."""
    for base in family.__mro__:
        source = getattr(sys.modules.get(base.__module__), "__file__", None)
        if source and (path := Path(source).with_name("presets.yaml")).is_file():
            presets = yaml.safe_load(path.read_bytes()).get(base.__name__, {})
            if name in presets:
                return presets[name]
    raise ConfigError(f"{family.__name__} has no built-in sizes; give it real weights")


def write_preset(checkpoint: Checkpoint, preset: dict[str, Any]) -> None:
    files = dict(preset)
    # First, so that a preset can replace its tokenizer_config.json.
    if toy := files.pop("toy_tokenizer", None):
        folder = checkpoint.part(toy.get("folder", ""))
        write_toy_tokenizer(folder, toy["vocab_size"], toy["special_tokens"])
    for name, content in files.items():
        checkpoint.write(name, content)


def write_toy_tokenizer(checkpoint: Checkpoint, vocab_size: int, special: Sequence[str]) -> None:
    """Write a tokenizer for random weights, with a chat template.

    Its ids are the 256 bytes, then made-up words, then `special`, whose last is the end token.
    """
    letters = (itertools.product(string.ascii_lowercase, repeat=n) for n in itertools.count(1))
    words = ("Ġ" + "".join(word) for word in itertools.chain.from_iterable(letters))
    pieces = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    vocabulary = dict(zip(pieces, range(vocab_size - len(special)), strict=False))
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    settings = {"eos_token": special[-1], "chat_template": _TOY_TEMPLATE}
    # The class of a model type such as Gemma would build a tokenizer of its own kind from it.
    checkpoint.write("tokenizer_config.json", settings | {"tokenizer_class": "TokenizersBackend"})
    (checkpoint.folder / "tokenizer.json").write_bytes(tokenizer.to_str().encode())
