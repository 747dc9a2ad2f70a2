"""A checkpoint's tokenizer and chat template."""

import itertools
import string
from collections.abc import Sequence
from typing import Any

import jinja2
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from mstar.errors import BadRequest, StartupError
from mstar.graph.checkpoint import Checkpoint
from mstar.protocol import Message


class Tokenizer:
    """Safe to share between the threads that prepare requests."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        # Imported late: workers construct the model too, and need none of this.
        from transformers import PreTrainedTokenizerFast

        if not checkpoint.has("tokenizer.json"):
            raise StartupError(f"{checkpoint.folder} has no tokenizer.json")
        # Left unset, that flag warns about any large vocabulary, Mistral's or not.
        self._wrapper: Any = PreTrainedTokenizerFast.from_pretrained(
            checkpoint.folder, fix_mistral_regex=False
        )
        self.chat_template: str | dict[str, str] | None = self._wrapper.chat_template
        if checkpoint.has("chat_template.json"):
            self.chat_template = checkpoint.read("chat_template.json", dict)["chat_template"]
            self._wrapper.chat_template = self.chat_template
        self.backend: tokenizers.Tokenizer = self._wrapper.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self._longest_token = max(map(len, self.backend.get_vocab()))

    def encode(self, text: str, *, special: bool = False, limit: int | None = None) -> list[int]:
        """`special` adds what the tokenizer puts around a text, such as a start token.

        Text that cannot possibly fit in `limit` tokens is refused without tokenizing it.
        """
        if limit is not None and len(text) > limit * self._longest_token:
            raise BadRequest(f"a prompt of {len(text)} characters cannot fit in {limit} tokens")
        try:
            # The batch form releases the GIL.
            [encoding] = self.backend.encode_batch_fast([text], add_special_tokens=special)
        except (TypeError, UnicodeError):
            raise BadRequest("the prompt is not valid Unicode") from None
        return list(encoding.ids)

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=not special))

    def render_chat(self, messages: list[Message], *, typed_parts: bool = False) -> str:
        """Apply the chat template, which takes content as one string or as typed parts."""
        if self.chat_template is None:
            raise BadRequest("this checkpoint has no chat template; send a raw prompt instead")
        conversation = [
            {"role": message.role, "content": _content(message, typed_parts)}
            for message in messages
        ]
        try:
            return str(
                self._wrapper.apply_chat_template(
                    conversation, tokenize=False, add_generation_prompt=True
                )
            )
        except jinja2.TemplateError as error:
            raise BadRequest(f"the chat template refused the messages: {error}") from None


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
    tokenizer.save(str(checkpoint.folder / "tokenizer.json"))
    checkpoint.write(
        "tokenizer_config.json", {"eos_token": special[-1], "chat_template": _TOY_TEMPLATE}
    )
