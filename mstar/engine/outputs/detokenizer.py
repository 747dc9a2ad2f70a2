"""Tokens to text, piece by piece."""

from tokenizers.decoders import DecodeStream

from mstar.graph import Tokenizer


class Detokenizer:
    """The pieces join to the whole decode, cut before the first stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop_strings: list[str],
        continues: bool = False,
        min_tokens: int = 0,
        special: bool = False,
    ) -> None:
        """`continues` is for tokens that follow other text. `special` shows special tokens.

        A stop string does not count if it ends within the first `min_tokens`.
        """
        self._tokenizer = tokenizer
        self._stop_strings = stop_strings
        self._stream = DecodeStream(skip_special_tokens=not special)
        self._special = special
        self._ids: list[int] = []
        self._decoded_length = 0
        self._undecoded = False
        # Text that may yet turn out to begin a stop string.
        self._held = ""
        self.stopped = False
        # SentencePiece drops the space before a text's first word.
        for token in tokenizer.encode("a") if continues else ():
            self._ids.append(token)
            self._decoded_length += len(self._stream.step(tokenizer.backend, token) or "")
        self._unstoppable = len(self._ids) + min_tokens

    def push(self, token: int) -> str:
        self._ids.append(token)
        piece = self._stream.step(self._tokenizer.backend, token)
        self._undecoded = piece is None
        if not piece:
            return ""
        self._decoded_length += len(piece)
        return self._release(piece) if self._stop_strings else piece

    def write(self, text: str) -> str:
        """Like `push`, for the text of a special token that is to show."""
        self._unstoppable -= 1
        return self._release(text)

    def finish(self) -> str:
        """What was held back, including a character that the last token left incomplete."""
        if self.stopped:
            return ""
        whole = self._tokenizer.decode(self._ids, special=self._special) if self._undecoded else ""
        return self._release(whole[self._decoded_length :]) + self._held

    def _release(self, piece: str) -> str:
        text, old, self._held = self._held + piece, len(self._held), ""
        stops = self._stop_strings if len(self._ids) > self._unstoppable else ()
        if found := [at for s in stops if (at := text.find(s, max(0, old + 1 - len(s)))) >= 0]:
            self.stopped = True
            return text[: min(found)]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop_strings):
                self._held = text[start:]
                return text[:start]
        return text
