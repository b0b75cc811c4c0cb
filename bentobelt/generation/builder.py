"""From a checkpoint and the settings to a warm engine, and the prompter that makes its requests."""

import logging
from dataclasses import dataclass, replace

import torch

from adaptive_batching.tokens.limits import Limits
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.engine.loop import Engine
from bentobelt.generation.defaults import Defaults, read_defaults
from bentobelt.generation.drafting import Drafting, draft_size
from bentobelt.generation.images.prompts import ImagePrompter
from bentobelt.generation.prompter import Prompter
from bentobelt.generation.template_files import check_renders, read_templates
from bentobelt.generation.text_to_text import TextToTextPrompter
from bentobelt.loading.encoder_decoder import EncoderFacts
from bentobelt.loading.loader import Loader, LoadOptions, ModelFacts
from bentobelt.loading.tokenizer import PreparedTokenizer, load_tokenizer
from bentobelt.memory import Need
from bentobelt.settings import Settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuiltEngine:
    engine: Engine
    prompter: Prompter
    facts: ModelFacts


@dataclass(frozen=True)
class EngineBuilder:
    """It can be sent to another process, and built there."""

    name: str
    checkpoint: Checkpoint
    settings: Settings
    limits: Limits
    device: torch.device
    threads: int
    adapter_bytes: int = 0
    memory_budget: int | None = None  # the bytes that it may take in all

    def need(self) -> Need:
        options = self._load_options()
        need = Loader(self.checkpoint, options).footprint.need.plus(self.adapter_bytes)
        # A CPU's cache takes memory only as it is used, so only a stated limit refuses one of a stated size.
        is_fixed = options.cache_tokens and self.settings.max_memory and need.enough == need.most
        return Need.exactly(need.most) if is_fixed else need

    def build(self) -> BuiltEngine:
        """On the thread that will run the engine."""
        options = self._load_options()
        # All that can refuse the model without its weights comes before they are fetched.
        loader = Loader(self.checkpoint, options)
        kind = _kind_of_prompter(loader.encoder)
        defaults = read_defaults(self.checkpoint, kind.DEFAULTS)
        tokenizer = self._with_template(loader.tokenizer)
        drafting = Drafting(self.settings, options, tokenizer)
        loaded = loader.load(None if self.memory_budget is None else self.memory_budget - self.adapter_bytes)
        prompter = self._prompter(kind, tokenizer, defaults, loaded.facts)
        if prompter.chat:
            logger.info("%s writes %s", self.name, prompter.chat.template.describe())
        engine = Engine(loaded, prompter.tokenizer, self.limits, speculator=drafting.speculator(loaded))
        if loader.progress.has_spoken:
            loader.progress.begin("Warming up")
        engine.warm_up()
        facts = replace(loaded.facts, held_bytes=loaded.held_bytes + drafting.held_bytes)
        return BuiltEngine(engine, prompter, facts)

    def prompter(self, facts: ModelFacts) -> Prompter:
        """Like the one that `build` has made elsewhere."""
        tokenizer = self._with_template(load_tokenizer(self.checkpoint, self.settings.trust_remote_code))
        kind = _kind_of_prompter(facts.encoder)
        return self._prompter(kind, tokenizer, read_defaults(self.checkpoint, kind.DEFAULTS), facts)

    def _prompter(
        self, kind: type[Prompter], tokenizer: PreparedTokenizer, defaults: Defaults, facts: ModelFacts
    ) -> Prompter:
        shields = not self.settings.special_tokens_in_messages
        if facts.tower is None:
            return kind(tokenizer, defaults, facts, shields)
        room = self.limits.step_tokens - self.limits.max_running
        images = ImagePrompter(facts.tower, self.settings.max_image_tokens, room, self.settings.image_hosts)
        return kind(tokenizer, defaults, facts, shields, images)

    def _with_template(self, tokenizer: PreparedTokenizer) -> PreparedTokenizer:
        if not self.settings.chat_template:
            return tokenizer
        tokenizer = tokenizer.with_templates(read_templates(self.settings.chat_template))
        check_renders(tokenizer)
        return tokenizer

    def _load_options(self) -> LoadOptions:
        return load_options(self.settings, self.limits, self.device, self.threads)


def _kind_of_prompter(encoder: EncoderFacts | None) -> type[Prompter]:
    if encoder and encoder.mel_bins:
        from bentobelt.generation.speech.prompter import SpeechPrompter  # which imports transformers

        return SpeechPrompter
    return TextToTextPrompter if encoder else Prompter


def load_options(settings: Settings, limits: Limits, device: torch.device, threads: int) -> LoadOptions:
    options = LoadOptions(
        device=device,
        dtype=settings.dtype,
        cache_dtype=settings.kv_cache_dtype,
        threads=threads,
        trust_remote_code=settings.trust_remote_code,
        cache_tokens=settings.kv_cache_tokens,
        state_slots=settings.state_slots,
        context=settings.max_context,
        step_tokens=limits.step_tokens,
        sequences=limits.max_running,
        image_tokens=settings.max_image_tokens if settings.images == "auto" else 0,
        draft_head=settings.speculation == "auto" and not settings.draft_model,
        frees_windows=not settings.draft_model,
        cpu_layers=settings.cpu_layers,
    )
    return replace(options, draft=draft_size(settings, options))
