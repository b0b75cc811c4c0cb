"""From a checkpoint and the settings to a warm engine, and the prompter that makes its requests."""

import logging
from dataclasses import dataclass

import torch

from adaptive_batching.tokens.limits import Limits
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.engine.loop import Engine
from bentobelt.generation.defaults import read_defaults
from bentobelt.generation.drafting import MAIN_SHARE, Drafting
from bentobelt.generation.prompter import Prompter
from bentobelt.generation.template_files import check_renders, read_templates
from bentobelt.models.loading import Loader, LoadOptions, ModelFacts
from bentobelt.models.tokenizer import PreparedTokenizer, load_tokenizer
from bentobelt.settings import Settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuiltEngine:
    engine: Engine
    prompter: Prompter
    facts: ModelFacts


@dataclass(frozen=True)
class Blueprint:
    """It can be sent to another process, and built there."""

    name: str
    checkpoint: Checkpoint
    settings: Settings
    limits: Limits
    device: torch.device
    threads: int

    def build(self) -> BuiltEngine:
        """On the thread that will run the engine."""
        options = self._load_options()
        # All that can refuse the model without its weights comes before they are fetched.
        loader = Loader(self.checkpoint, options)
        defaults = read_defaults(self.checkpoint)
        tokenizer = self._with_template(loader.tokenizer)
        drafting = Drafting(self.settings, options, tokenizer)
        loaded = loader.load()
        prompter = Prompter(tokenizer, defaults, loaded.facts, self._shields)
        if prompter.chat:
            logger.info("%s writes %s", self.name, prompter.chat.template.describe())
        engine = Engine(loaded, prompter.tokenizer, self.limits, speculator=drafting.speculator(loaded))
        if loader.progress.has_spoken:
            loader.progress.begin("Warming up")
        engine.warm_up()
        return BuiltEngine(engine, prompter, loaded.facts)

    def prompter(self, facts: ModelFacts) -> Prompter:
        """Like the one that `build` has made elsewhere."""
        tokenizer = self._with_template(load_tokenizer(self.checkpoint, self.settings.trust_remote_code))
        return Prompter(tokenizer, read_defaults(self.checkpoint), facts, self._shields)

    @property
    def _shields(self) -> bool:
        return not self.settings.special_tokens_in_messages

    def _with_template(self, tokenizer: PreparedTokenizer) -> PreparedTokenizer:
        if not self.settings.chat_template:
            return tokenizer
        tokenizer = tokenizer.with_templates(read_templates(self.settings.chat_template))
        check_renders(tokenizer)
        return tokenizer

    def _load_options(self) -> LoadOptions:
        settings = self.settings
        return LoadOptions(
            device=self.device,
            dtype=settings.dtype,
            cache_dtype=settings.kv_cache_dtype,
            threads=self.threads,
            trust_remote_code=settings.trust_remote_code,
            cache_tokens=settings.kv_cache_tokens,
            context=settings.max_context,
            step_tokens=self.limits.step_tokens,
            sequences=self.limits.max_running,
            memory_share=MAIN_SHARE if settings.draft_model else 1,
        )
