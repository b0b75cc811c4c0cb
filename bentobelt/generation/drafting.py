"""Setting speculation up for a model, with its own draft head or the draft model that the settings name."""

import logging
import time
from dataclasses import replace

from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.checkpoints.model import checkpoint_of, find
from bentobelt.engine.speculation.draft_head import DraftHead
from bentobelt.engine.speculation.draft_model import STATE_SLOTS, DraftModel
from bentobelt.engine.speculation.speculator import Speculator
from bentobelt.errors import StartupError
from bentobelt.loading.head_decoder import HeadDecoder
from bentobelt.loading.loader import LoadedModel, Loader, LoadOptions
from bentobelt.loading.options import NO_DRAFT, DraftSize
from bentobelt.loading.tokenizer import PreparedTokenizer
from bentobelt.settings import Settings

logger = logging.getLogger(__name__)


class Drafting:
    """Making one refuses a draft model that cannot serve, before any weights are fetched."""

    def __init__(self, settings: Settings, options: LoadOptions, tokenizer: PreparedTokenizer) -> None:
        self._is_on = settings.speculation == "auto"
        self._options = options = _for_draft(options)
        self._checkpoint = _draft_checkpoint(settings)
        self.held_bytes = 0  # by the draft model, once it is loaded
        if self._checkpoint:
            _check_tokenizers(Loader(self._checkpoint, options).tokenizer, tokenizer)

    def speculator(self, main: LoadedModel) -> Speculator | None:
        """The plain path gets none, since it cannot take a token back."""
        if not self._is_on or not main.decoder.shares_blocks:
            if self._checkpoint:
                logger.warning("draft_model is not used, since the model takes the plain path")
            return None
        if self._checkpoint is None:
            return Speculator(DraftHead(main, time.monotonic) if isinstance(main.decoder, HeadDecoder) else None)
        tokens, context = main.capacity.cache_tokens, main.capacity.context
        options = replace(self._options, cache_tokens=tokens, context=context)
        small = Loader(self._checkpoint, options).load()
        if not small.decoder.shares_blocks:
            raise StartupError("setting draft_model: it takes the plain path, which cannot take a token back")
        self.held_bytes = small.held_bytes
        return Speculator(DraftModel(small, main, time.monotonic))


def _draft_checkpoint(settings: Settings) -> Checkpoint | None:
    if settings.speculation == "auto" and settings.draft_model:
        return checkpoint_of(find(settings.draft_model, "generation"))
    return None


def draft_size(settings: Settings, options: LoadOptions) -> DraftSize:
    checkpoint = _draft_checkpoint(settings)
    if checkpoint is None:
        return NO_DRAFT
    footprint = Loader(checkpoint, _for_draft(options)).footprint
    return DraftSize(footprint.need.least, footprint.cache.token_bytes if footprint.cache else None)


def _for_draft(options: LoadOptions) -> LoadOptions:
    return replace(options, image_tokens=0, state_slots=STATE_SLOTS, cpu_layers=0, draft=NO_DRAFT)


def _check_tokenizers(small: PreparedTokenizer, main: PreparedTokenizer) -> None:
    """Their added tokens may differ, as a base model's and a chat model's do."""
    if small.backend.get_vocab(with_added_tokens=False) != main.backend.get_vocab(with_added_tokens=False):
        raise StartupError("setting draft_model: its tokenizer is not the model's")
