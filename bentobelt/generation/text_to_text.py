"""Requests for an encoder-decoder of text. A prompt is its source."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tokenizers import decoders

from bentobelt.decoding import lark
from bentobelt.decoding.beams import BeamParams
from bentobelt.decoding.grammar import GuideRecipe
from bentobelt.decoding.rules import CheckpointRules
from bentobelt.decoding.sampling import GREEDY_BELOW
from bentobelt.engine.messages import Request
from bentobelt.errors import InvalidRequest, PromptTooLong, StartupError
from bentobelt.generation.defaults import TextToTextDefaults
from bentobelt.generation.formats import format_recipe
from bentobelt.generation.options import TextOptions
from bentobelt.generation.prompter import Prompter
from bentobelt.loading.loader import ModelFacts
from bentobelt.loading.sizing import BLOCK_MULTIPLE, source_positions
from bentobelt.loading.tokenizer import PreparedTokenizer

DEFAULT_TOKENS = 256  # if neither the request nor the checkpoint has a limit


class TextToTextPrompter(Prompter):
    DEFAULTS = TextToTextDefaults
    _defaults: TextToTextDefaults

    def __init__(
        self, tokenizer: PreparedTokenizer, defaults: TextToTextDefaults, model: ModelFacts, shields: bool
    ) -> None:
        super().__init__(tokenizer.with_templates({}), defaults, model, shields)
        assert model.encoder
        self._encoder = model.encoder
        self._writes_json = None not in map(self.tokenizer.token_to_id, "{}")
        named = [defaults.decoder_start_token_id, *self._forced_start, *self._forced_end]
        named += [token for word in defaults.bad_words_ids for token in word]
        if self._in_vocabulary(named) != set(named):
            raise StartupError(f"generation_config.json names a token outside the vocabulary of {model.vocabulary}")

    @property
    def _forced_start(self) -> list[int]:
        return [] if self._defaults.forced_bos_token_id is None else [self._defaults.forced_bos_token_id]

    @property
    def _forced_end(self) -> list[int]:
        named = self._defaults.forced_eos_token_id
        return named if isinstance(named, list) else [named]

    def text_requests(
        self, prompt: str | Sequence[int], options: TextOptions, key: str = "", default_limit: int | None = None
    ) -> list[Request]:
        """The checkpoint's own limit takes the place of `default_limit`. A grammar replaces its beams and its rules."""
        if options.echo and options.logprobs is not None:
            raise InvalidRequest("echo cannot go with logprobs here, since an encoder gives a prompt none", "echo")
        tokens = self.encode(prompt) if isinstance(prompt, str) else list(prompt)
        recipe = self._recipe(options)
        start = [self._defaults.decoder_start_token_id, *(self._forced_start if recipe else ())]
        limit = self._limit(tokens, len(start), options)
        request = replace(
            self._request(start, limit, options, key, self._end_tokens),
            source=self._encoder.input_of(np.array(tokens, np.int32)),
            open_ended=options.max_tokens is None,
            top_logprobs=options.logprobs,
            continues_prompt=False,
        )
        request = replace(request, beams=self._beams(request, options, has_grammar=recipe is not None))
        return self._choices(request if recipe else self._with_rules(request), options, recipe)

    def _recipe(self, options: TextOptions) -> GuideRecipe | None:
        recipe = format_recipe(options)
        if options.json_schema is not None and not self._writes_json:
            raise InvalidRequest("this model cannot write JSON, since its vocabulary has no braces")
        # SentencePiece starts a text's first word with a space, which is dropped again when that is decoded.
        if recipe and isinstance(self.tokenizer.decoder, decoders.Metaspace):
            return replace(recipe, source=lark.after_any_space(recipe.source))
        return recipe

    def _limit(self, source: list[int], start: int, options: TextOptions) -> int:
        """Of the output's tokens. Raises if the source, or what was asked for, does not fit."""
        if not source:
            raise InvalidRequest("prompt is empty", "prompt")
        longest = min(self._encoder.longest_source, (self.context - start - 1) // BLOCK_MULTIPLE * BLOCK_MULTIPLE)
        if len(source) > longest:
            message = f"prompt has {len(source)} tokens, over the model's limit of {longest}"
            raise PromptTooLong(message, "prompt", len(source), longest)
        self._check_tokens(source, "prompt")
        room = min(self._encoder.longest_output, self.context - source_positions(len(source))) - start
        if options.max_tokens is None:
            stated = self._defaults.max_new_tokens or max(0, self._defaults.max_length - start)
            return min(room, max(stated or DEFAULT_TOKENS, options.min_tokens))
        if options.max_tokens > room:
            raise InvalidRequest(f"max_tokens is over the {room} tokens that this model has room for", "max_tokens")
        return options.max_tokens

    def _beams(self, request: Request, options: TextOptions, has_grammar: bool) -> BeamParams | None:
        defaults = self._defaults
        is_ruled_out = has_grammar or request.sampling.temperature >= GREEDY_BELOW
        if is_ruled_out and options.num_beams not in (None, 1):
            raise InvalidRequest("num_beams cannot go with a grammar, or with a temperature above 0", "num_beams")
        width = options.num_beams or defaults.num_beams
        if is_ruled_out or width == 1:
            return None
        if options.n > 1:
            raise InvalidRequest("n: beam search gives one answer, so give a temperature, or num_beams 1", "n")
        return BeamParams(width, defaults.length_penalty, defaults.early_stopping, defaults.renormalize_logits)

    def _with_rules(self, request: Request) -> Request:
        defaults = self._defaults
        forced: dict[int, Sequence[int]] = {0: self._forced_start} if self._forced_start else {}
        may_end = bool(self._forced_end and request.end_tokens) and request.min_tokens < request.max_tokens
        if may_end:
            forced[request.max_tokens - 1] = self._forced_end
        min_tokens = defaults.min_new_tokens or defaults.min_length - len(request.prompt)
        bad_words = [
            word for word in defaults.bad_words_ids if word and not (word[1:] == [] and word[0] in self._end_tokens)
        ]
        if not (forced or min_tokens > 0 or bad_words or defaults.no_repeat_ngram_size):
            return request
        rules = CheckpointRules(sorted(self._end_tokens), min_tokens, defaults.no_repeat_ngram_size, bad_words, forced)
        return replace(request, rules=rules, forces_end=may_end)
