"""Whisper's requests to the engine, and its special tokens."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from bentobelt.decoding.sampling import SamplingParams
from bentobelt.engine.messages import Output, Request
from bentobelt.errors import InvalidRequest, StartupError
from bentobelt.families.whisper import STRIDE
from bentobelt.generation.defaults import EncoderDecoderDefaults
from bentobelt.generation.prompter import Prompter
from bentobelt.generation.speech.rules import OnlyThese, TranscriptRules
from bentobelt.generation.speech.spectrogram import HOP, spectrogram
from bentobelt.generation.speech.transcripts import SpeechOptions
from bentobelt.generation.speech.windows import RATE, Samples
from bentobelt.kernels.batch import EncoderInput
from bentobelt.loading.loader import ModelFacts
from bentobelt.loading.sizing import whole_context
from bentobelt.loading.tokenizer import PreparedTokenizer

TICK = STRIDE * HOP / RATE  # seconds from one timestamp to the next, and from one of the encoder's positions
MAX_PROMPT_TOKENS = 160  # the last ones. With a window's own, they must fit the decoder's 448
GREEDY = SamplingParams(temperature=0)


class SpeechDefaults(EncoderDecoderDefaults):
    begin_suppress_tokens: list[int] = []
    max_initial_timestamp_index: int = 50
    alignment_heads: list[tuple[int, int]] = []
    is_multilingual: bool | None = None
    language: str = ""
    # These say what its tokenizer does too, or what each request does.
    lang_to_id: Any = None
    task_to_id: Any = None
    no_timestamps_token_id: Any = None
    prev_sot_token_id: Any = None
    forced_decoder_ids: Any = None
    return_timestamps: Any = None
    task: Any = None


class SpeechPrompter(Prompter):
    DEFAULTS = SpeechDefaults
    _defaults: SpeechDefaults

    def __init__(
        self, tokenizer: PreparedTokenizer, defaults: SpeechDefaults, model: ModelFacts, shields: bool
    ) -> None:
        super().__init__(tokenizer.with_templates({}), defaults, model, shields)
        assert model.encoder
        if model.context < whole_context(model.encoder):
            raise StartupError("the memory that is free leaves Whisper no room for the KV cache of one window")
        self.encoder = model.encoder
        self.window_seconds = model.encoder.longest_source * TICK
        self.end_token = self._token("endoftext")
        self.first_timestamp = self._token("notimestamps") + 1
        self._no_speech = self._token("notimestamps") - 1
        codes = {code: self.tokenizer.token_to_id(f"<|{code}|>") for code in LANGUAGES}
        is_multilingual = self._vocabulary > 51_864 if defaults.is_multilingual is None else defaults.is_multilingual
        self._languages = {code: token for code, token in codes.items() if token is not None and is_multilingual}
        self._at_start = OnlyThese(np.array([self._no_speech, *self._languages.values()]))
        suppressed = [self._banned_tokens, self._banned_tokens | self._in_vocabulary(defaults.begin_suppress_tokens)]
        always, first = (np.array(sorted(each), np.int64) for each in suppressed)
        self._rules = TranscriptRules(always, first, self.end_token, self.first_timestamp, None)

    def checked(self, options: SpeechOptions) -> SpeechOptions:
        """With its language as a code, if that is known."""
        named = (options.language or self._defaults.language).lower().strip("<|>")
        code = TO_LANGUAGE_CODE.get(named, named) if named or self._languages else "en"
        if code and code not in (self._languages or ["en"]):
            raise InvalidRequest(f"language: this model knows no {options.language!r}; use a code like en", "language")
        if options.translate and not self._languages:
            raise InvalidRequest("this model knows only English, so it cannot translate")
        if options.words and not self._defaults.alignment_heads:
            raise InvalidRequest("times of words need alignment_heads, which this model's generation_config.json lacks")
        return replace(options, language=code)

    def language_name(self, code: str) -> str:
        return LANGUAGES[code]

    def source(self, samples: Samples) -> EncoderInput:
        return self.encoder.input_of(spectrogram(samples, STRIDE * self.encoder.longest_source, self.encoder.mel_bins))

    def opening(self, source: EncoderInput, key: str) -> Request:
        """For `heard`. Its one token is a language, or says that there is no speech."""
        request = self._request_for(source, [self._defaults.decoder_start_token_id], 1, key)
        if not self._languages:
            return replace(request, top_logprobs=20)
        return replace(request, rules=self._at_start, top_logprobs=len(self._at_start.tokens))

    def heard(self, opening: Output) -> tuple[str, float]:
        """The likeliest language, and the probability of no speech."""
        logprobs = dict(opening.logprobs[0].top)
        language = max(self._languages, key=lambda code: logprobs.get(self._languages[code], -np.inf), default="en")
        return language, float(np.exp(logprobs.get(self._no_speech, -np.inf)))

    def transcript(self, source: EncoderInput, options: SpeechOptions, temperature: float, key: str) -> Request:
        prompt = self._start(options, options.timestamps)
        if options.prompt:
            text = " " + re.sub(r"<(?=\|)", "< ", options.prompt.strip())  # so that it spells no special token
            prompt = [self._token("startofprev"), *self.encode(text, False)[-MAX_PROMPT_TOKENS:], *prompt]
        return replace(
            self._request_for(source, prompt, self.encoder.longest_output - len(prompt), key),
            sampling=SamplingParams(temperature, seed=f"{source.digest.hex()}/{temperature}"),
            rules=replace(
                self._rules, latest_start=self._defaults.max_initial_timestamp_index if options.timestamps else None
            ),
            top_logprobs=0,
        )

    def alignment(self, source: EncoderInput, options: SpeechOptions, text: Sequence[int], key: str) -> Request:
        """The last of its scores are from the positions that predict each token of the text, and then its end."""
        request = self._request_for(source, [*self._start(options, timestamps=False), *text], 1, key)
        return replace(request, alignment_heads=tuple(self._defaults.alignment_heads))

    def _start(self, options: SpeechOptions, timestamps: bool) -> list[int]:
        tokens = [self._defaults.decoder_start_token_id]
        if self._languages:
            tokens += [
                self._languages[options.language],
                self._token("translate" if options.translate else "transcribe"),
            ]
        return tokens if timestamps else [*tokens, self._token("notimestamps")]

    def _request_for(self, source: EncoderInput, prompt: list[int], max_tokens: int, key: str) -> Request:
        end_tokens = frozenset([self.end_token])
        salt = json.dumps([key]).encode()
        return Request(
            prompt, max_tokens, GREEDY, True, end_tokens=end_tokens, caller=(key, ""), salt=salt, source=source
        )

    def _token(self, name: str) -> int:
        token: int | None = self.tokenizer.token_to_id(f"<|{name}|>")
        if token is None or token >= self._vocabulary:
            raise StartupError(f"its tokenizer lacks Whisper's <|{name}|>")
        return token
