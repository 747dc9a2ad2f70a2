"""A checkpoint's tokenizer and chat template."""

import itertools
import string
from collections.abc import Sequence
from typing import Any

import jinja2
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from mstar.config.documents import Unreadable, read_json
from mstar.errors import BadRequest, StartupError
from mstar.graph.checkpoint import Checkpoint
from mstar.protocol import Message, ToolCall

_BRIEF_CHARACTERS = 500
# Prose has about half as many characters a token, so that it is tokenized only once.
_SUSPECT_CHARACTERS = 8
# A cut between slices splits a word, which adds fewer tokens than this.
_SLICE_CHARACTERS, _CUT_TOKENS = 1 << 15, 32


class Tokenizer:
    """Safe to share between the threads that prepare requests.

    `chat_template` replaces the checkpoint's, for a model that was not trained on that one.
    """

    def __init__(self, checkpoint: Checkpoint, chat_template: str | None = None) -> None:
        # Imported late: workers construct the model too, and need none of this.
        import transformers

        kind: Any = transformers.PreTrainedTokenizerFast
        if not checkpoint.has("tokenizer.json"):
            if not (checkpoint.has("vocab.json") and checkpoint.has("merges.txt")):
                raise StartupError(f"{checkpoint.folder} has no tokenizer.json")
            # These two files do not say how text is split into words; the class does.
            name = checkpoint.read("tokenizer_config.json", dict).get("tokenizer_class")
            if "Tokenizer" not in str(name) or not (kind := getattr(transformers, str(name), None)):
                raise StartupError(f"{checkpoint.folder} names no known tokenizer_class")
        # Left unset, that flag warns about any large vocabulary, Mistral's or not.
        self._wrapper: Any = kind.from_pretrained(checkpoint.folder, fix_mistral_regex=False)
        if chat_template is None and checkpoint.has("chat_template.json"):
            chat_template = checkpoint.read("chat_template.json", dict)["chat_template"]
        if chat_template is not None:
            self._wrapper.chat_template = chat_template
        self.chat_template: str | dict[str, str] | None = self._wrapper.chat_template
        self.backend: tokenizers.Tokenizer = self._wrapper.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        # Added tokens that show in the text, such as <think>, by their text.
        self.markers = {
            token.content: number
            for number, token in self.backend.get_added_tokens_decoder().items()
            if not token.special and token.content.startswith("<") and token.content.endswith(">")
        }
        self._longest_token = max(map(len, self.backend.get_vocab()))

    def encode(self, text: str, *, special: bool = False, limit: int | None = None) -> list[int]:
        """`special` adds what the tokenizer puts around a text, such as a start token.

        Text that cannot possibly fit in `limit` tokens is refused without tokenizing all of it.
        """
        try:
            if limit is not None and self._is_far_over(text, limit):
                raise BadRequest(f"a prompt of {len(text)} characters cannot fit in {limit} tokens")
            if len(text) <= _BRIEF_CHARACTERS:
                return list(self.backend.encode(text, add_special_tokens=special).ids)
            # The batch form releases the GIL, which for a brief text costs more than the work.
            [encoding] = self.backend.encode_batch_fast([text], add_special_tokens=special)
        except (TypeError, UnicodeError):
            raise BadRequest("the prompt is not valid Unicode") from None
        return list(encoding.ids)

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=not special))

    def render_chat(
        self,
        messages: list[Message],
        *,
        typed_parts: bool = False,
        tools: list[dict[str, Any]] | None = None,
        **variables: Any,
    ) -> str:
        """Apply the chat template, which takes content as one string or as typed parts."""
        if self.chat_template is None:
            raise BadRequest("this checkpoint has no chat template; send a raw prompt instead")
        conversation = [_turn(message, typed_parts) for message in messages]
        # A checkpoint with several templates keeps the one that knows of tools under this name.
        has_own = isinstance(self.chat_template, dict) and "tool_use" in self.chat_template
        name = "tool_use" if has_own and (tools or any(m.tool_calls for m in messages)) else None
        try:
            return str(
                self._wrapper.apply_chat_template(
                    conversation,
                    tools=tools or ([] if name else None),
                    chat_template=name,
                    tokenize=False,
                    add_generation_prompt=True,
                    **variables,
                )
            )
        # A template is a program, and one that walks a tool's schema can trip over it.
        except (jinja2.TemplateError, TypeError, RecursionError) as error:
            raise BadRequest(f"the chat template refused the messages: {error}") from None

    def _is_far_over(self, text: str, limit: int) -> bool:
        if len(text) > limit * self._longest_token:
            return True
        if len(text) > max(limit * _SUSPECT_CHARACTERS, _SLICE_CHARACTERS):
            for start in range(0, len(text), _SLICE_CHARACTERS):
                limit -= len(self.encode(text[start : start + _SLICE_CHARACTERS])) - _CUT_TOKENS
                if limit < 0:
                    return True
        return False


def _turn(message: Message, typed_parts: bool) -> dict[str, Any]:
    turn: dict[str, Any] = {"role": message.role, "content": _content(message, typed_parts)}
    if message.tool_call_id is not None:
        turn["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        turn["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": _arguments(call)},
            }
            for call in message.tool_calls
        ]
    return turn


def _arguments(call: ToolCall) -> dict[str, Any]:
    try:
        return read_json(call.arguments or "{}", dict[str, Any])
    except Unreadable:
        raise BadRequest(f"the arguments of tool call {call.id!r:.80} are no JSON object") from None


def _content(message: Message, typed_parts: bool) -> str | list[dict[str, str]]:
    if not typed_parts:
        return "\n".join(part for part in message.parts if isinstance(part, str))
    return [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": part.modality}
        for part in message.parts or [""]
    ]


_TOY_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] }}: "
    "{% if message['content'] is string %}{{ message['content'] }}"
    "{% else %}{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}{% else %}<{{ part['type'] }}>{% endif %}"
    "{% endfor %}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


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
    (checkpoint.folder / "tokenizer.json").write_bytes(tokenizer.to_str().encode())
    checkpoint.write(
        "tokenizer_config.json", {"eos_token": special[-1], "chat_template": _TOY_TEMPLATE}
    )
