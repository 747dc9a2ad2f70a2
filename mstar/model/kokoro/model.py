"""Text in, speech out, a sentence at a time."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from mstar import graph
from mstar.model.common.speech import checked_text
from mstar.model.kokoro.config import SAMPLE_RATE, WEIGHTS_FILE, KokoroConfig
from mstar.model.kokoro.phonemes import PUNCTUATION, Language, Phonemizer, check_script, language_of
from mstar.model.kokoro.voices import find_voices, parse_blend

# About an hour of speech.
MAX_CHARACTERS = 50_000
# A longer sentence is cut before it is read, which bounds the work between checks for an abort.
_MAX_SENTENCE = 2_000


class KokoroOptions(graph.Options, kw_only=True):
    # A name, or a blend such as "af_heart(2)+af_bella".
    voice: Annotated[str, Meta(max_length=2_000)] | None = None
    speed: Annotated[float, Meta(ge=0.25, le=4)] = 1.0
    # None is the language of the first voice.
    language: Language | None = None
    # Whether the text is in the checkpoint's symbols already.
    phonemes: bool = False


@dataclass(kw_only=True)
class KokoroPrompt(graph.Prompt):
    sentences: list[list[int]]
    # The share of each of the model's voices.
    blend: list[float]
    speed: float


class Kokoro(graph.Model):
    default_weights = "hexgrad/Kokoro-82M"
    extra_files = (WEIGHTS_FILE, "voices/*.pt")
    output_modalities = ("audio",)
    tasks = ("speech",)
    options_type = KokoroOptions

    def declare(self) -> None:
        self.config = self.checkpoint.read("config.json", KokoroConfig)
        self.voices = find_voices(self.checkpoint)
        self.sample_rate = SAMPLE_RATE
        self._phonemize = Phonemizer()
        # With equal batches the encoder does not run far ahead, piling up features.
        encoder = graph.lazy(
            "mstar.model.kokoro.encoder:load_text_encoder", self.config, self.checkpoint
        )
        self.text_encoder = graph.Node("text_encoder", encoder, max_cpu_batch=2)
        self.encode = self.text_encoder.walk("encode")
        decoder = graph.lazy("mstar.model.kokoro.decoder:load_decoder", self.config)
        self.decoder = graph.Node("decoder", decoder, max_cpu_batch=2)
        self.synthesize = self.decoder.walk("synthesize")

    def warm_up(self) -> None:
        self._phonemize.warm_up()

    def prepare(self, request: graph.GenerateRequest, options: KokoroOptions) -> KokoroPrompt:
        text = checked_text(request.raw_prompt or request.text, MAX_CHARACTERS)
        blend = parse_blend(self.voices, options.voice)
        spoken: Iterable[str]
        if options.phonemes:
            spoken = [self._checked_phonemes(text, options)]
        else:
            language = options.language or language_of(next(iter(blend)))
            text = graph.strip_markdown(text, keep_phonemes=True)
            check_script(text, language)
            spoken = (
                self._phonemize(s, language) for s in graph.split_sentences(text, _MAX_SENTENCE)
            )
        sentences = [ids for phonemes in spoken for ids in self._pieces(phonemes)]
        return KokoroPrompt(
            sentences=sentences,
            prompt_tokens=sum(map(len, sentences)),
            blend=[blend.get(name, 0.0) for name in self.voices.names],
            speed=options.speed,
        )

    async def run(self, request: graph.Request, prompt: KokoroPrompt) -> None:
        if not prompt.sentences:
            graph.output_silence(request, SAMPLE_RATE)
            return
        encoded = request.stream("encoded")
        self.encode.loop(
            None,
            limit=len(prompt.sentences),
            emit=encoded,
            sentences=prompt.sentences,
            blend=prompt.blend,
            speed=prompt.speed,
        )
        audio = self.synthesize.map(encoded, seed=request.seed)
        request.output("audio", audio, sample_rate=SAMPLE_RATE)

    def _checked_phonemes(self, text: str, options: KokoroOptions) -> str:
        if options.language:
            raise graph.BadRequest("'language' is for reading text, and cannot go with 'phonemes'")
        for symbol in text:
            if symbol not in self.config.vocab and not symbol.isspace():
                raise graph.BadRequest(f"{symbol!r} is not one of this model's phonemes")
        return text

    def _pieces(self, phonemes: str) -> list[list[int]]:
        vocab = self.config.vocab
        # A letter that the model lacks may be one that it has with a mark, as ũ is.
        known = "".join(s if s in vocab else unicodedata.normalize("NFD", s) for s in phonemes)
        return [
            [vocab[symbol] for symbol in piece if symbol in vocab]
            for piece in graph.split_sentences(known, self.config.max_phonemes)
            if any(symbol in vocab for symbol in piece.strip(f"{PUNCTUATION} "))
        ]
