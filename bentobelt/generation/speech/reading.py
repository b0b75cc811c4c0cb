"""Reading one recording: each of its windows is decoded, judged, perhaps decoded again, and timed."""

import asyncio
import math
import zlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from anyio.to_thread import run_sync

from bentobelt.engine.messages import Output, Request
from bentobelt.generation.speech import alignment
from bentobelt.generation.speech.prompter import TICK, SpeechPrompter
from bentobelt.generation.speech.transcripts import Segment, SpeechOptions, Transcript, Word
from bentobelt.generation.speech.windows import RATE, Window
from bentobelt.kernels.batch import EncoderInput

# Whisper's own thresholds
TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
MAX_COMPRESSION = 2.4
MIN_LOGPROB = -1.0
MAX_NO_SPEECH = 0.6
MIN_PROGRESS = 1.0  # seconds of a window, past which its rest may be read again

Run = Callable[[Request], Awaitable[Output]]  # to its whole output


@dataclass(frozen=True)
class _Attempt:
    tokens: list[int]  # without the end token
    temperature: float
    logprob: float  # for each token
    compression: float

    @property
    def loops(self) -> bool:
        return self.compression > MAX_COMPRESSION


class Reading:
    """Its windows are begun in order, and may then run together."""

    def __init__(self, prompter: SpeechPrompter, options: SpeechOptions, key: str, run: Run) -> None:
        self._prompter = prompter
        self._options = prompter.checked(options)
        self._key = key
        self._run = run
        self._detected: asyncio.Future[str] | None = None  # the language, by the first window

    async def read(self, first: Window) -> Transcript:
        is_first = self._detected is None
        detected = self._detected = self._detected or asyncio.get_running_loop().create_future()
        found = Transcript(text="", seconds=first.end, language=None, segments=[], words=[])
        window: Window | None = first
        while window:
            source = await run_sync(self._prompter.source, window.samples)
            language, no_speech = self._prompter.heard(await self._run(self._prompter.opening(source, self._key)))
            if is_first and not detected.done():
                detected.set_result(language)
            options = replace(self._options, language=self._options.language or await asyncio.shield(detected))
            attempt = await self._decode(source, options, no_speech)
            if _is_silence(attempt, no_speech):
                break
            pieces, resume = self._pieces(attempt.tokens, window)
            text = [token for _, _, tokens in pieces for token in self._text_tokens(tokens)]
            found["text"] += self._text(text)
            found["language"] = self._prompter.language_name(options.language)
            found["segments"] += [self._segment(window, attempt, no_speech, *piece) for piece in pieces]
            if options.words and text:
                found["words"] += await self._words(source, options, window, text)
            window = resume
        return found

    async def _decode(self, source: EncoderInput, options: SpeechOptions, no_speech: float) -> _Attempt:
        """If no temperature gives a good text, the likeliest one that does not loop is taken."""
        attempts = []
        for temperature in [options.temperature] if options.temperature else TEMPERATURES:
            output = await self._run(self._prompter.transcript(source, options, temperature, self._key))
            tokens = [token for token in output.tokens if token != self._prompter.end_token]
            text = self._text(tokens).strip().encode()
            logprob = sum(each.logprob for each in output.logprobs) / (len(tokens) + 1)
            attempt = _Attempt(tokens, temperature, logprob, len(text) / len(zlib.compress(text)))
            if _is_silence(attempt, no_speech) or (logprob >= MIN_LOGPROB and not attempt.loops):
                return attempt
            attempts.append(attempt)
        return max(attempts, key=lambda each: (-max(each.compression, MAX_COMPRESSION), each.logprob))

    def _pieces(self, tokens: list[int], window: Window) -> tuple[list[tuple[float, float, list[int]]], Window | None]:
        """Each segment's times and tokens. If the model has stopped before the speech does, also the window's rest."""
        zero = self._prompter.first_timestamp
        pieces = []
        start, first = window.start, 0
        for index, token in enumerate(tokens):
            if token >= zero:
                time = window.start + (token - zero) * TICK
                if self._text_tokens(tokens[first:index]):
                    pieces.append((start, time, tokens[first : index + 1]))
                    first = index + 1
                start = time
        closed = pieces[-1][1] if pieces else window.start
        rest = window.after(closed) if closed >= window.start + MIN_PROGRESS else None
        # A timestamp that closes a segment and is followed by nothing says that nothing more is said.
        if rest and (tokens[first:] or window.speech[-1][1] - closed > MIN_PROGRESS):
            return pieces, rest
        if self._text_tokens(tokens[first:]):
            pieces.append((start, window.end, tokens[first:]))
        return pieces, None

    def _segment(
        self, window: Window, attempt: _Attempt, no_speech: float, start: float, end: float, tokens: list[int]
    ) -> Segment:
        start, end = window.within_speech(start, end)
        return Segment(
            seek=round(100 * window.start),
            start=start,
            end=end,
            text=self._text(tokens).strip(),
            tokens=tokens,
            temperature=attempt.temperature,
            avg_logprob=attempt.logprob,
            compression_ratio=attempt.compression,
            no_speech_prob=no_speech,
        )

    async def _words(self, source: EncoderInput, options: SpeechOptions, window: Window, text: list[int]) -> list[Word]:
        scores = (await self._run(self._prompter.alignment(source, options, text, self._key))).cross_scores
        assert scores is not None
        heard = scores[:, -len(text) - 1 :, : math.ceil(len(window.samples) / RATE / TICK)]
        times = (window.start + TICK * await run_sync(alignment.token_starts, heard)).tolist()
        words = []
        for word, first, stop in alignment.split_words(
            text, self._text, "en" if options.translate else options.language
        ):
            start, end = window.within_speech(times[first], times[stop], is_word=True)
            words.append(Word(word=word, start=start, end=end))
        return words

    def _text_tokens(self, tokens: Sequence[int]) -> list[int]:
        return [token for token in tokens if token < self._prompter.end_token]

    def _text(self, tokens: Sequence[int]) -> str:
        return str(self._prompter.tokenizer.decode(self._text_tokens(tokens)))


def _is_silence(attempt: _Attempt, no_speech: float) -> bool:
    return no_speech > MAX_NO_SPEECH and attempt.logprob < MIN_LOGPROB
