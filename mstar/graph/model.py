"""The base class of every model family."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, Protocol

from msgspec import Struct

from mstar.errors import BadRequest, ConfigError, ContextLengthExceeded
from mstar.graph.nodes import Node
from mstar.graph.options import Options
from mstar.graph.request import Request
from mstar.graph.resources import Attention, Resource
from mstar.graph.speech import Voices
from mstar.processing.checkpoint import Checkpoint
from mstar.processing.presets import read_preset, write_preset
from mstar.processing.tokenizer import Tokenizer
from mstar.processing.tokenizer_loader import has_tokenizer
from mstar.protocol import GenerateRequest, Media


@dataclass(kw_only=True)
class Prompt:
    """What `prepare` hands to `run`. A model adds its own fields by subclassing."""

    prompt_tokens: int = 0
    # The type in which arrays reach the client, pictures and sound aside.
    tensor_dtype: Literal["float32", "float16"] = "float32"


class NoSettings(Struct):
    pass


class InputReader(Protocol):
    """Turns the pieces of one call's client stream into items, and may keep state between them."""

    def read(self, part: str | Media) -> list[Any]: ...
    def finish(self) -> list[Any]: ...


class Model:
    """A family declares its nodes in `declare`, reads a request in `prepare` and runs it in `run`.

    The conductor and each worker construct it, so `declare` must be quick and hold no tensors.
    """

    default_weights: ClassVar[str | None] = None
    # Patterns of the files to download besides configs and model.safetensors or its shards.
    extra_files: ClassVar[tuple[str, ...]] = ()
    # Further Hugging Face ids. Each appears as the named subfolder, unless the weights have one.
    # One named "tokenizer" brings no weights, and becomes `self.tokenizer`.
    companions: ClassVar[Mapping[str, str]] = {}
    # `declare` may narrow these to what its checkpoint takes.
    input_modalities: tuple[str, ...] = ("text",)
    output_modalities: ClassVar[tuple[str, ...]] = ("text",)
    # The API surfaces beyond /generate: "chat", "completions", "speech", "transcription",
    # "translation".
    tasks: ClassVar[tuple[str, ...]] = ()
    client_streams: ClassVar[tuple[str, ...]] = ()
    options_type: ClassVar[type[Options]] = Options
    # The keys that a config's `model_kwargs` may set.
    settings_type: ClassVar[type[Struct]] = NoSettings
    # Per resource, settings that hold unless the config gives its own.
    resource_defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    # Resources that stored configs may name, though their state is now kept elsewhere.
    former_resources: ClassVar[tuple[str, ...]] = ()
    # Replaces the checkpoint's, for a model that was not trained on that one.
    chat_template: str | None = None
    # For "speech", `declare` sets these, and the options have `voice`.
    voices: Voices
    sample_rate: int

    def __init__(self, checkpoint: Checkpoint, settings: Any) -> None:
        self.checkpoint = checkpoint
        self.settings = settings
        # Per modality, the text that stands for one file in a raw prompt.
        self.placeholders: dict[str, str] = {}
        # Per cache, the most tokens that one sequence can hold. Known once the workers are up.
        self.capacity: dict[str, int] = {}
        # Known then too.
        self.on_cpu = False
        # Per attention, the config's most segments and tokens for one request.
        self.segment_limits: dict[str, tuple[int | None, int | None]] = {}
        # Per client stream, the most that the model can take in one call, as `count_input` counts.
        self.stream_limits: dict[str, int] = {}
        self.declare()

    @classmethod
    def write_configs(cls, checkpoint: Checkpoint, tiny: bool) -> None:
        """Write the files that `--weights random` (published sizes) or `tiny` needs.

        By default they come from the presets.yaml beside the family's module.
        """
        write_preset(checkpoint, read_preset(cls, "tiny" if tiny else "random"))

    def declare(self) -> None:
        """Assign each `Node` to an attribute."""
        raise NotImplementedError

    def use_chat_template(self, template: str) -> None:
        """The config's `chat_template`. It follows `declare`."""
        raise ConfigError(f"{type(self).__name__} applies no chat template", "chat_template")

    def warm_up(self) -> None:
        """Load what `prepare` needs. Runs in the conductor while the workers start."""
        writes_text = "text" in self.output_modalities and has_tokenizer(self.tokenizer_files)
        if writes_text or ("speech" in self.tasks and self.text_vocab_size):
            self.tokenizer.encode("warm")

    def prepare(self, request: GenerateRequest, options: Any) -> Prompt:
        """Decode, tokenize and check a request. Runs in a thread pool; raises `BadRequest`."""
        raise NotImplementedError

    def make_prompt(self, request: GenerateRequest, options: Any) -> Prompt:
        """What the engine calls, so that a base class can complete what a family prepared."""
        return self.prepare(request, options)

    def follows_hint(self, option: str, value: str) -> bool:
        """Whether `prepare` takes this value. If not, a route that has it as a hint drops it."""
        return option in self.options_type.__struct_fields__

    def prepares_quickly(self, request: GenerateRequest) -> bool:
        """True runs `prepare` on the event loop, for work that costs less than a thread's turn."""
        return False

    def prepare_input(self, stream: str, part: str | Media) -> list[Any]:
        """Turn a piece of live input into items of a client stream. Runs in the same pool."""
        raise NotImplementedError

    def open_input(self, stream: str) -> InputReader | None:
        """A new reader, such as `SoundFrames`, to use for one call in place of `prepare_input`."""
        return None

    def stream_for(self, part: str | Media) -> str:
        """The client stream of appended input that names none."""
        return self.client_streams[0]

    def count_input(self, stream: str, items: list[Any]) -> int:
        """How much the items count toward the stream's limit."""
        return len(items)

    async def run(self, request: Request, prompt: Any) -> None:
        """Enqueue the request's calls and name its outputs."""
        raise NotImplementedError

    def output_budget(self, cache: str, prompt_tokens: int, asked: int | None) -> int:
        """How many tokens may follow the prompt. A length that the client chose is never cut."""
        capacity = self.capacity[cache]
        room = capacity - prompt_tokens
        if room < 1:
            cause = f"the prompt has {prompt_tokens} tokens, which leaves no room for output"
            raise ContextLengthExceeded(capacity, cause)
        if asked is not None and asked > room:
            raise ContextLengthExceeded(
                capacity,
                f"{prompt_tokens} prompt tokens and {asked} output tokens exceed the limit of "
                f"{capacity}; ask for at most {room}",
            )
        return asked or room

    def check_segments(self, attention: str, lengths: Sequence[int]) -> None:
        """For `prepare` to call with what the request will put through a cacheless attention."""
        limits = self.segment_limits.get(attention, (None, None))
        needs = {"segments": len(lengths), "tokens": sum(lengths)}
        for (unit, needed), limit in zip(needs.items(), limits, strict=True):
            if limit is not None and needed > limit:
                raise BadRequest(
                    f"the input needs at least {needed} {unit} of {attention!r}, and this server's "
                    f"max_{unit}_per_request is {limit}; send fewer or smaller files"
                )

    @property
    def text_vocab_size(self) -> int | None:
        """The rows of the embedding that reads the tokenizer's ids, which is checked against it."""
        return None

    @property
    def tokenizer_files(self) -> Checkpoint:
        lent = self.checkpoint.part("tokenizer")
        return lent if has_tokenizer(lent) else self.checkpoint

    @cached_property
    def tokenizer(self) -> Tokenizer:
        marks = self.placeholders.values()
        return Tokenizer(self.tokenizer_files, self.chat_template, self.text_vocab_size, marks)

    @cached_property
    def nodes(self) -> dict[str, Node]:
        return {node.name: node for node in vars(self).values() if isinstance(node, Node)}

    @cached_property
    def resources(self) -> dict[str, Resource]:
        return {r.name: r for node in self.nodes.values() for r in resources_of(node)}


def resources_of(node: Node) -> list[Resource]:
    """A node's declared resources, and the caches that its attention reads."""
    caches = [r.cache for r in node.resources if isinstance(r, Attention) and r.cache]
    return list(dict.fromkeys([*caches, *node.resources]))
