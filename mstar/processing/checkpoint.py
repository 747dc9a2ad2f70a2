"""A folder of model files."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from mstar.config.quantization import Scheme, read_scheme
from mstar.errors import StartupError
from mstar.processing.transformers_cache import run_cached
from mstar.processing.transformers_jobs import RESULT

T = TypeVar("T")

_GENERATION, _PROCESSOR = "generation_config.json", "processor_config.json"
# Per part of a processor: its keys in that file, and the files that are read if it has none.
_PROCESSOR_PARTS = {
    "image_processor": (["image_processor"], ["preprocessor_config.json"]),
    "video_processor": (
        ["video_processor"],
        ["video_preprocessor_config.json", "preprocessor_config.json"],
    ),
    "feature_extractor": (["feature_extractor", "audio_processor"], ["preprocessor_config.json"]),
}
# In transformers' order of preference.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)

# Where older tools described their quantization, and the method that each file stands for.
_QUANTIZATION_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _NamedWeights(msgspec.Struct):
    transformers_weights: str | None = None
    # AutoGPTQ's, in its own config.
    model_file_base_name: str | None = None


@dataclass(frozen=True)
class Checkpoint:
    """With `random` set, only the configs and tokenizer are read and the weights are made up."""

    folder: Path
    random: bool = False
    # Whether the Python files in it may run.
    trusts_code: bool = False

    def part(self, name: str) -> "Checkpoint":
        """A subfolder, or one of the model's `companions`."""
        return Checkpoint(self.folder / name, self.random)

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def read(self, name: str, shape: type[T]) -> T:
        """A JSON file as a `shape`, which may leave out the keys it does not need."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes())
        except FileNotFoundError:
            raise StartupError(f"{self.folder} has no {name}") from None
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot use {path}: {error}") from None
        return self.convert(name, content, shape)

    def read_optional(self, name: str, shape: type[T]) -> T:
        """As `read`, but a missing file counts as an empty object."""
        return self.read(name, shape) if self.has(name) else self.convert(name, {}, shape)

    def config(self, shape: type[T], name: str = "config.json", content: Any = None) -> T:
        """A model's config as transformers reads it, with its defaults and its current key names.

        One of a `model_type` that transformers lacks is taken as it is. `content` replaces the
        file's, for a config that had to be rearranged first.
        """
        content = self.read(name, dict) if content is None else content
        self.quantization()
        for part in _nested(content):
            if reason := self._find_unsupported(part):
                raise StartupError(f"cannot use {self.folder / name}: {reason}")
        return self.convert(name, self._resolve(name, "AutoConfig", content), shape)

    def quantization(self) -> Scheme | None:
        """How the weights are stored, if they are quantized. Refuses what mstar cannot load."""
        found = [
            ("config.json", described)
            for part in _nested(self.read_optional("config.json", dict))
            if (described := part.get("quantization_config") or part.get("compression_config"))
        ] or [
            (name, {"quant_method": method} | self.read(name, dict))
            for name, method in _QUANTIZATION_FILES.items()
            if self.has(name)
        ]
        try:
            return read_scheme(found[0][1]) if found else None
        except ValueError as error:
            raise StartupError(f"cannot use {self.folder / found[0][0]}: {error}") from None

    def generation(self, shape: type[T]) -> T:
        """What `generate` would start from: generation_config.json, or else config.json's keys."""
        if self.has(_GENERATION):
            return self.read(_GENERATION, shape)
        content = self._resolve("config.json", "GenerationConfig", self.read("config.json", dict))
        return self.convert("config.json", content, shape)

    def processor(self, part: str, shape: type[T], class_name: str | None = None) -> T:
        """The settings of the "image_processor", "video_processor" or "feature_extractor".

        `class_name` is its class under `transformers.models`, which supplies what the file lacks.
        """
        if not (name := self.processor_file(part)):
            file = _PROCESSOR_PARTS[part][1][0]
            raise StartupError(f"{self.folder} has no {file}, and no {part} in {_PROCESSOR}")
        content = self.read(name, dict)
        if name == _PROCESSOR:
            content = next(content[key] for key in _PROCESSOR_PARTS[part][0] if content.get(key))
        content = self._resolve(name, class_name, content) if class_name else content
        return self.convert(name, content, shape)

    def processor_file(self, part: str) -> str | None:
        """The file in which transformers would find that part's settings."""
        keys, files = _PROCESSOR_PARTS[part]
        if any(map(self.read_optional(_PROCESSOR, dict).get, keys)):
            return _PROCESSOR
        return next(filter(self.has, files), None)

    def weight_choices(self) -> tuple[str, ...]:
        """The weight files and indexes that transformers looks for. The first one present wins."""
        named = self.read_optional("config.json", _NamedWeights).transformers_weights
        stem = self.read_optional("quantize_config.json", _NamedWeights).model_file_base_name
        others = [f"{stem}.safetensors", f"{stem}.bin"] if stem else []
        return (named,) if named else (*_WEIGHT_FILES, *others)

    def weight_files(self) -> list[Path]:
        """The files of the first of `weight_choices`, or else shards that lack their index."""
        if name := next(filter(self.has, self.weight_choices()), None):
            return [self.folder / shard for shard in self.shards(name)]
        return sorted(self.folder.glob("model*-[0-9]*-of-[0-9]*.safetensors"))

    def shards(self, name: str) -> list[str]:
        """The files that one of `weight_choices` stands for."""
        if not name.endswith(".index.json"):
            return [name]
        return sorted(set(self.read(name, _Index).weight_map.values()))

    def convert(self, name: str, content: Any, shape: type[T]) -> T:
        """For a file's content that was read as a dict and then rearranged."""
        try:
            return msgspec.convert(content, shape)
        except msgspec.ValidationError as error:
            raise StartupError(f"cannot use {self.folder / name}: {error}") from None

    def write(self, name: str, content: Any) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(msgspec.json.encode(content))

    def _find_unsupported(self, config: dict[str, Any]) -> str | None:
        match config:
            case {"rope_scaling": dict(scaling), "rope_parameters": {"rope_theta": theta}}:
                if scaling and scaling.get("rope_theta", config.get("rope_theta", 1e4)) != theta:
                    return (
                        "transformers reads rope_scaling in place of rope_parameters, which loses "
                        f"the rope_theta of {theta}; merge the first into the second"
                    )
        return None

    def _resolve(self, name: str, class_name: str, content: Any) -> dict[str, Any]:
        query, needs_torch = [class_name, content], class_name != "GenerationConfig"
        try:
            folder = run_cached("configs", query, query, needs_torch)
        except OSError as error:
            raise StartupError(f"cannot use {self.folder / name}: {error}") from None
        return Checkpoint(folder).read(RESULT, dict)


def _nested(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield config
    for value in config.values():
        if isinstance(value, dict):
            yield from _nested(value)
