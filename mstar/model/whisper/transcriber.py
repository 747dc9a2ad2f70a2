"""One request's way through its recording. Whisper loops, skips and invents, so each result is
checked before it goes out, and what is doubtful is heard again in smaller parts.
"""

import asyncio
import itertools
from collections import Counter
from difflib import SequenceMatcher

from mstar.graph import Request, Transcript, find_loop
from mstar.media.recording import FRAME_SECONDS, VOICE_FRAME_SECONDS, Clip
from mstar.model.whisper.attempt import Attempt, Decoder, Graph, Mode, SpeechPrompt
from mstar.model.whisper.segments import Span, add_times, find_spans, sounding

# The makers' test for a clip without speech: the model says so, and its text is unlikely.
_NO_SPEECH, _UNLIKELY = 0.6, -1.0
# It is less sure of itself on noise and music, where the waveform gives a second opinion.
_MAYBE_NO_SPEECH, _HINT_OF_NO_SPEECH = 0.2, 0.05
# A language that is less probable than the first may have been taken from music, or from too few
# words. Under the second it gives way to that of the earlier windows.
_SURE_LANGUAGE, _LIKELY_LANGUAGE = 0.7, 0.5
# Speech reaches this much further than the voice detector finds it.
_SPEECH_MARGIN = 0.3
# This much other sound before or after the speech is heard apart from it.
_LONG_INTERLUDE = 2.0
# No speech needs more tokens than these, in any script.
_SPARE_TOKENS, _TOKENS_PER_SECOND = 64, 30
# Speech has more tokens than this to each second in which its level varies.
_LEAST_TOKENS_PER_SECOND = 3.3
# Two readings of the same words differ by fewer tokens than this.
_LEAST_SKIPPED_TOKENS = 3
# Two texts that share more than this say the same.
_ALIKE = 0.6
# A shorter clip is not halved.
_MIN_HALVED_SECONDS = 4
# This much sound outside every segment may be speech that was skipped. Less will do if the voice
# detector hears speech in it.
_SKIPPED_SECONDS, _SKIPPED_SPEECH_SECONDS = 1.0, 0.5
# What is heard again must begin this far into the clip, which bounds the work.
_LEAST_PROGRESS = 1.0


class Transcriber:
    def __init__(self, model: Graph, request: Request, prompt: SpeechPrompt) -> None:
        self._decoder, self._prompt = Decoder(model, request, prompt), prompt
        self._first_timestamp = model.tokens.first_timestamp
        self._options = prompt.options
        self._guarded = not prompt.options.ignore_eos
        self._tokens_left = prompt.options.max_output_tokens
        # Per language, the tokens so far. Each window counts its own after those before it.
        self._spoken: Counter[str] = Counter()
        self._counted = asyncio.Event()
        self._counted.set()
        # The language of text in which the voice detector hears no speech, such as a song's.
        self._sung: str | None = None

    async def transcribe(self, window: Clip) -> list[Transcript]:
        """Call it in the windows' order. Each piece names the language most spoken up to there."""
        earlier, counted = self._counted, asyncio.Event()
        self._counted = counted
        if self._guarded:
            window = await window.levelled()
        # Without timestamps nothing shows that a sentence was skipped. They would count against
        # a client's limit, so then only a result that looks short gets them.
        may_time = self._guarded and not (self._tokens_left or self._options.stop_token_ids)
        timed = self._prompt.timed or (may_time and window.loudness.longest_pause() is not None)
        pieces = await self._decode(window, Mode(earlier, timed)) or [Transcript()]
        await earlier.wait()
        for piece in pieces:
            if piece.language:
                self._spoken[piece.language] += len(piece.token_ids)
        counted.set()
        for piece in pieces:
            piece.language = self._prompt.language or self._usual_language() or self._sung
            piece.duration = self._prompt.recording.duration
            piece.task = "translate" if self._prompt.task == "translate" else None
            if timed and not self._prompt.timed:
                self._drop_timestamps(piece)
            if self._options.logprobs is None:
                piece.logprobs = []
            if "segment" in self._options.timestamps:
                piece.segments = piece.segments or []
            if "word" in self._options.timestamps:
                piece.words = piece.words or []
        return pieces

    def _usual_language(self) -> str | None:
        return max(self._spoken, key=self._spoken.__getitem__, default=None)

    async def _decode(self, clip: Clip, how: Mode) -> list[Transcript]:
        if self._guarded and clip.is_silent:
            return []
        if self._tokens_left == 0:
            return [Transcript(finish_reason="length")]
        attempt = await self._attempt(clip, how, self._prompt.language)
        if not self._guarded:
            return await self._finish(attempt, how)
        if self._prompt.hint and how.hinted and (unhinted := await self._if_misled(attempt, how)):
            attempt, how = unhinted, how._replace(hinted=False)
        if attempt.no_speech <= _MAYBE_NO_SPEECH and attempt.certainty >= _SURE_LANGUAGE:
            return await self._check(attempt, how)
        return await self._check_doubtful(attempt, how)

    async def _attempt(self, clip: Clip, how: Mode, language: str | None) -> Attempt:
        plausible = _SPARE_TOKENS + round(_TOKENS_PER_SECOND * clip.seconds)
        room = self._prompt.room
        limit = min(room, self._tokens_left or (plausible if self._guarded else room))
        return await self._decoder.attempt(clip, how, language, limit)

    async def _if_misled(self, attempt: Attempt, how: Mode) -> Attempt | None:
        """An attempt without the prompt, if the model went on with that in place of listening."""
        if len(attempt.piece.token_ids) == self._tokens_left:
            return None
        text = self._text([attempt.piece])
        pairs, hinted = set(itertools.pairwise(text)), set(itertools.pairwise(self._prompt.hint))
        echoes = len(pairs & hinted) > _ALIKE * len(pairs)
        if not (echoes or _looks_short(attempt.clip, len(text))):
            return None
        other = await self._attempt(attempt.clip, how._replace(hinted=False), self._prompt.language)
        # By letters, since the prompt is there to change the spelling.
        decode = self._decoder.model.tokenizer.decode
        one, two = (decode(tokens).lower() for tokens in (text, self._text([other.piece])))
        differs = SequenceMatcher(None, one, two, autojunk=False).ratio() < _ALIKE
        return other if differs and (echoes or len(two) > len(one)) else None

    async def _check_doubtful(self, attempt: Attempt, how: Mode) -> list[Transcript]:
        """The model is unsure that this is speech, or of its language. Few clips get here."""
        clip, speech = attempt.clip, await attempt.clip.speech()
        if not len(speech):
            return await self._check_unspoken(attempt, how)
        begin, end = float(speech[0]) - _SPEECH_MARGIN, float(speech[-1]) + _SPEECH_MARGIN
        begin = begin if begin >= _LONG_INTERLUDE else 0
        end = end if end <= clip.seconds - _LONG_INTERLUDE else clip.seconds
        if not how.trimmed and (begin or end < clip.seconds):
            # The detector misses song, so the rest is not simply dropped.
            spoken, rest = how._replace(trimmed=True), how._replace(trimmed=True, doubted=True)
            parts = [(0, begin, rest), (begin, end, spoken), (end, clip.seconds, rest)]
            return [p for a, b, way in parts for p in await self._decode(clip.part(a, b), way)]
        return await self._check(await self._in_likely_language(attempt, how), how)

    async def _check_unspoken(self, attempt: Attempt, how: Mode) -> list[Transcript]:
        """The detector hears no speech, so the text stands only if the model has no doubt."""
        no_speech, clip = attempt.no_speech, attempt.clip
        if (
            how.doubted
            or (no_speech > _MAYBE_NO_SPEECH and clip.is_steady)
            or (no_speech > _HINT_OF_NO_SPEECH and attempt.certainty < _LIKELY_LANGUAGE)
        ):
            return []
        if no_speech > _NO_SPEECH:
            if not attempt.piece.logprobs:
                doubted = how._replace(doubted=True)
                attempt = await self._attempt(clip, doubted, attempt.piece.language)
            if self._decoder.mean_logprob(attempt.piece) < _UNLIKELY:
                return []
        pieces = await self._check(await self._in_likely_language(attempt, how), how)
        for piece in pieces:
            self._sung, piece.language = self._sung or piece.language, None
        return pieces

    async def _in_likely_language(self, attempt: Attempt, how: Mode) -> Attempt:
        if attempt.certainty < _LIKELY_LANGUAGE:
            await how.earlier.wait()
            if (usual := self._usual_language()) not in (None, attempt.piece.language):
                return await self._attempt(attempt.clip, how, usual)
        return attempt

    async def _check(self, attempt: Attempt, how: Mode) -> list[Transcript]:
        """For a loop, and then for speech that was skipped."""
        clip, piece = attempt.clip, attempt.piece
        if how.doubted and self._decoder.mean_logprob(piece) < _UNLIKELY:
            return []
        if len(piece.token_ids) == self._tokens_left:
            return await self._finish(attempt, how)
        places = [i for i, t in enumerate(piece.token_ids) if t < self._first_timestamp]
        repeat = find_loop([piece.token_ids[place] for place in places])
        stuck = repeat is not None or piece.finish_reason == "length"
        if stuck and clip.seconds >= _MIN_HALVED_SECONDS:
            return [p for half in clip.halves() for p in await self._decode(half, how)]
        if repeat is not None:
            attempt.piece = _part(piece, 0, places[repeat])
        elif not (how.timed or self._options.stop_token_ids) and _looks_short(clip, len(places)):
            return await self._decode_with_times(attempt, how)
        return await self._finish(attempt, how)

    async def _decode_with_times(self, untimed: Attempt, how: Mode) -> list[Transcript]:
        """If they bring no more to light, the first text stands."""
        tokens_left = self._tokens_left
        pieces = await self._decode(untimed.clip, how._replace(timed=True))
        self._tokens_left = tokens_left
        for piece in pieces:
            self._drop_timestamps(piece)
        has_more = self._says_more(pieces, len(untimed.piece.token_ids))
        return list(map(self._spend, pieces if has_more else [untimed.piece]))

    async def _finish(self, attempt: Attempt, how: Mode) -> list[Transcript]:
        if how.timed:
            return await self._follow_segments(attempt, how)
        return [self._spend(attempt.piece)]

    async def _follow_segments(self, attempt: Attempt, how: Mode) -> list[Transcript]:
        """The attempt's segments, and in and around them whatever speech it left out."""
        clip, whole = attempt.clip, attempt.piece
        spans = find_spans(attempt, self._first_timestamp)
        checked = self._guarded and whole.finish_reason == "stop"
        # The model leaves a segment open to say that it should be heard with what follows.
        resumes = checked and len(spans) > 1 and spans[-2].end >= _LEAST_PROGRESS
        left_open = spans.pop() if resumes and not spans[-1].closed else None
        segments = [self._spend(_part(whole, span.first, span.stop)) for span in spans]
        segments[-1].finish_reason, segments[-1].stop_token = whole.finish_reason, whole.stop_token
        await add_times(self._decoder, attempt, spans, segments)
        pieces = []
        for span, segment, following in zip(spans, segments, [*spans[1:], None], strict=True):
            pieces += await self._check_segment(clip, span, segment, how) if checked else [segment]
            gap = clip.part(span.end, following.start if following else None)
            sound = sounding(clip, span.end, span.end + gap.seconds).sum() * FRAME_SECONDS
            if left_open and not following and (left_open.text or sound):
                pieces += await self._decode(gap, how._replace(doubted=False))
            elif checked and span.end >= _LEAST_PROGRESS:
                pieces += await self._decode_skipped(gap, sound, how)
        return pieces

    async def _check_segment(
        self, clip: Clip, span: Span, segment: Transcript, how: Mode
    ) -> list[Transcript]:
        """One with few words may be made up for music, or hold only one of its two sentences."""
        part, count = clip.part(span.start, span.end), len(span.text)
        if self._tokens_left is not None or not _looks_short(part, count):
            return [segment]
        if part.seconds <= clip.seconds - _LEAST_PROGRESS and not len(await part.speech()):
            return await self._decode(part, how)
        if (pause := part.loudness.longest_pause()) is None:
            return [segment]
        sides = part.part(0, pause), part.part(pause)
        pieces = [piece for side in sides for piece in await self._decode(side, how)]
        return pieces if self._says_more(pieces, count) else [segment]

    async def _decode_skipped(self, gap: Clip, sound: float, how: Mode) -> list[Transcript]:
        if gap.seconds < _SKIPPED_SPEECH_SECONDS or not gap.varying_seconds():
            return []
        spoken = len(await gap.speech()) * VOICE_FRAME_SECONDS
        if spoken < _SKIPPED_SPEECH_SECONDS and sound < _SKIPPED_SECONDS:
            return []
        return await self._decode(gap, how._replace(doubted=spoken < _SKIPPED_SECONDS))

    def _says_more(self, pieces: list[Transcript], count: int) -> bool:
        return len(self._text(pieces)) >= count + _LEAST_SKIPPED_TOKENS

    def _text(self, pieces: list[Transcript]) -> list[int]:
        return [t for piece in pieces for t in piece.token_ids if t < self._first_timestamp]

    def _drop_timestamps(self, piece: Transcript) -> None:
        kept = [token < self._first_timestamp for token in piece.token_ids]
        piece.token_ids = list(itertools.compress(piece.token_ids, kept))
        piece.logprobs = list(itertools.compress(piece.logprobs, kept))

    def _spend(self, piece: Transcript) -> Transcript:
        if self._tokens_left is not None:
            self._tokens_left -= len(piece.token_ids)
        return piece


def _looks_short(clip: Clip, tokens: int) -> bool:
    return tokens + _LEAST_SKIPPED_TOKENS <= _LEAST_TOKENS_PER_SECOND * clip.varying_seconds()


def _part(piece: Transcript, first: int, stop: int) -> Transcript:
    return Transcript(
        token_ids=piece.token_ids[first:stop],
        logprobs=piece.logprobs[first:stop],
        language=piece.language,
    )
