"""A checkpoint's tokenizer and chat template."""

import re
from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from typing import Any

import jinja2
import tokenizers
from tokenizers import AddedToken, normalizers

from mstar.errors import BadRequest, ContextLengthExceeded, StartupError
from mstar.processing.chat_template import names_in, processor_template, render, to_turn
from mstar.processing.checkpoint import Checkpoint
from mstar.processing.tokenizer_loader import LoadedTokenizer
from mstar.protocol import Message

# Goes after the first character of a control token that a user typed, which then does not match.
# The normalizer takes it out again, so the text is tokenized like any other. No filter of a chat
# template changes these characters.
ESCAPE = "_0_8361094727_"

_SHORT_CHARACTERS = 500
# Prose has about half as many characters a token, so that it is tokenized only once.
_SUSPECT_CHARACTERS = 8
# A cut between slices splits a word, which adds fewer tokens than this.
_SLICE_CHARACTERS, _CUT_TOKENS = 1 << 15, 32
# Published checkpoints leave a token or two, such as <pad>, out of their embedding.
_MAX_UNEMBEDDED = 16
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_PROBE = "A probe."


class Tokenizer:
    """Safe to share between the threads that prepare requests.

    `chat_template` replaces the checkpoint's, for a model that was not trained on that one.
    `vocab_size` is that of the embedding, and `placeholders` are the texts that stand for files.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        chat_template: str | None = None,
        vocab_size: int | None = None,
        placeholders: Iterable[str] = (),
    ) -> None:
        loaded, self._folder = LoadedTokenizer(checkpoint), checkpoint.folder
        self.special_tokens = loaded.settings.special_tokens
        self._placeholders = "".join(placeholders)
        self._replaces_template = bool(chat_template)
        self._template_name = (
            "the given chat template" if chat_template else f"the chat template in {self._folder}"
        )
        self.chat_template = (
            chat_template or processor_template(checkpoint) or loaded.settings.chat_template
        )
        try:
            self.backend = tokenizers.Tokenizer.from_file(str(loaded.path))
        except Exception as error:
            raise StartupError(f"cannot use {loaded.path}: {error}; delete its folder") from None
        vocabulary = self.backend.get_vocab()
        self._longest_token = max(map(len, vocabulary), default=1)
        if vocab_size is not None:
            self._fit_embedding(vocabulary, vocab_size)
        # Added tokens that show in the text, such as <think>, by their text.
        self.markers = {
            token.content: number
            for number, token in self.backend.get_added_tokens_decoder().items()
            if not token.special and token.content.startswith("<") and token.content.endswith(">")
        }

    def encode(self, text: str, *, special: bool = False, limit: int | None = None) -> list[int]:
        """For a prompt in the model's own format, where a control token's text is that token.

        `special` adds what the tokenizer puts around a text, such as a start token.
        Text that cannot possibly fit in `limit` tokens is refused without tokenizing all of it.
        """
        backend = self.unescaping_backend if ESCAPE in text else self.backend
        try:
            if limit is not None and self._is_far_over(text, limit):
                cause = f"a prompt of {len(text)} characters cannot fit in {limit} tokens"
                raise ContextLengthExceeded(limit, cause)
            if len(text) <= _SHORT_CHARACTERS:
                return list(backend.encode(text, add_special_tokens=special).ids)
            # The batch form releases the GIL, which for a short text costs more than the work.
            [encoding] = backend.encode_batch_fast([text], add_special_tokens=special)
        except (TypeError, UnicodeError):
            raise BadRequest("the prompt is not valid Unicode") from None
        return list(encoding.ids)

    def encode_text(
        self,
        text: str,
        *,
        special: bool = False,
        limit: int | None = None,
        allowed: Container[int] = (),
    ) -> list[int]:
        """For words to speak or expect: of control tokens and `markers`, only those `allowed`."""
        ids = self.encode(text, limit=limit)
        if all(token in allowed for token in set(ids).intersection(self.reserved.values())):
            return self.encode(text, special=True) if special else ids
        [encoding] = self._with_added([]).encode_batch_fast([text], add_special_tokens=special)
        return list(encoding.ids)

    def escape(self, value: Any) -> Any:
        """A user's text, or JSON, in which `encode` will find no control token."""
        if isinstance(value, str):
            if not self._control_start.search(value):
                return value
            return self._control_start.sub(lambda start: start[0] + ESCAPE, value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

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
        """Apply the chat template, which takes content as one string or as typed parts.

        The result is for `encode`: control tokens in the messages and tools are escaped.
        """
        try:
            turns = self.escape([to_turn(message, typed_parts) for message in messages])
            variables = self.special_tokens | variables
            return render(self.chat_template, turns, self.escape(tools or None), variables)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"{self._template_name} is broken at line {error.lineno}: {error}"
            ) from None
        # A template is a program, and one that walks a tool's schema can trip over it.
        except (jinja2.TemplateError, ArithmeticError, TypeError, RecursionError) as error:
            raise BadRequest(f"the chat template refused the messages: {error}") from None
        # The later lines of transformers' errors repeat the whole chat.
        except (ValueError, LookupError, AttributeError) as error:
            reason = str(error).partition("\n")[0]
            raise BadRequest(f"the chat template refused the request: {reason:.160}") from None

    def check_template(self, typed_parts: bool) -> None:
        """Raises `StartupError` for one that does not compile, or does not write a user's text."""
        asking, faults = Message("user", [_PROBE]), []
        for chat in ([asking], [Message("system", ["Help."]), asking]):
            try:
                text = self.render_chat(chat, typed_parts=typed_parts)
            except BadRequest as error:
                faults.append(f"fails on a plain message ({error})")
                continue
            if _PROBE not in text:
                raise StartupError(f"{self._template_name} leaves out the user's message")
            if f"'text': '{_PROBE}'" not in text:
                return
            faults.append("prints a message's list of parts as it is")
        # A checkpoint whose own template is of no use may still serve raw prompts.
        if self._replaces_template:
            form = "a list of parts, each with a type" if typed_parts else "a string"
            raise StartupError(f"{self._template_name} {faults[0]}; each content is {form}")

    @cached_property
    def template_names(self) -> set[str]:
        """The variables that the chat template reads."""
        given = self.chat_template or ""
        return set().union(*map(names_in, given.values() if isinstance(given, dict) else [given]))

    @cached_property
    def control_tokens(self) -> list[str]:
        """Those that only the chat template may write."""
        added = self.backend.get_added_tokens_decoder().values()
        special = [token.content for token in added if token.special]
        marks = [text for text in self.markers if text in self._placeholders]
        # A word, such as a role's name, is the same to the model whoever writes it.
        return [text for text in special + marks if len(text) > 1 and not text.isalnum()]

    @cached_property
    def unescaping_backend(self) -> tokenizers.Tokenizer:
        """`backend` for escaped text."""
        added, controls = self.backend.get_added_tokens_decoder(), set(self.control_tokens)
        tokens = [
            _unnormalized(t) if t.content in controls else t for _, t in sorted(added.items())
        ]
        own = self.backend.normalizer
        unescape = normalizers.Replace(ESCAPE, "")
        return self._with_added(tokens, normalizers.Sequence([unescape, own]) if own else unescape)

    @cached_property
    def _control_start(self) -> re.Pattern[str]:
        # Grouped by their start, so that few are tried at each "<" of a text.
        groups: dict[str, dict[str, list[str]]] = {}
        for text in self.control_tokens:
            groups.setdefault(text[0], {}).setdefault(text[1], []).append(re.escape(text[2:]))
        starts = []
        for first, seconds in groups.items():
            tails = (
                f"{re.escape(second)}(?:{'|'.join(rests)})" for second, rests in seconds.items()
            )
            starts.append(f"{re.escape(first)}(?={'|'.join(tails)})")
        return re.compile("|".join(starts) or "(?!)")

    @cached_property
    def reserved(self) -> dict[str, int]:
        """The ids of the control tokens and the markers, by their text."""
        texts = {*self.control_tokens, *self.markers}
        added = self.backend.get_added_tokens_decoder()
        return {token.content: number for number, token in added.items() if token.content in texts}

    def _with_added(self, tokens: list[AddedToken], normalizer: Any = None) -> tokenizers.Tokenizer:
        """It shares the vocabulary of `backend`, and so costs little."""
        other = tokenizers.Tokenizer(self.backend.model)
        other.normalizer = normalizer or self.backend.normalizer
        for part in ("pre_tokenizer", "post_processor", "decoder"):
            setattr(other, part, getattr(self.backend, part))
        other.add_tokens(tokens)
        return other

    def _fit_embedding(self, vocabulary: dict[str, int], size: int) -> None:
        """A few unused control tokens may lie past it. They are dropped, and so spelt out."""
        past = sorted((number, text) for text, number in vocabulary.items() if number >= size)
        if not past:
            return
        added, template = self.backend.get_added_tokens_decoder(), str(self.chat_template)
        named = [text for name, text in self.special_tokens.items() if name in template]
        around = self.backend.encode("").tokens
        needed = "".join([template, self._placeholders, *named, *around])
        for count, (number, text) in enumerate(past, 1):
            is_control = number in added and (added[number].special or _BRACKETED.fullmatch(text))
            if not is_control or text in needed or count > _MAX_UNEMBEDDED:
                raise StartupError(
                    f"the tokenizer in {self._folder} has {past[-1][0] + 1} tokens, and the "
                    f"embedding only {size} (vocab_size), with no row for {text!r}; use the "
                    "tokenizer that the model was trained with, or resize the embedding"
                )
        self.backend = self._with_added([added[n] for n in sorted(added) if n < size])

    def _is_far_over(self, text: str, limit: int) -> bool:
        if len(text) > limit * self._longest_token:
            return True
        if len(text) > max(limit * _SUSPECT_CHARACTERS, _SLICE_CHARACTERS):
            for start in range(0, len(text), _SLICE_CHARACTERS):
                limit -= len(self.encode(text[start : start + _SLICE_CHARACTERS])) - _CUT_TOKENS
                if limit < 0:
                    return True
        return False


def _unnormalized(token: AddedToken) -> AddedToken:
    """One that is looked for before the normalizer has run."""
    settings: dict[str, Any] = {**token.__getstate__(), "normalized": False}
    return AddedToken(**settings)
