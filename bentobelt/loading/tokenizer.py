"""A model's tokenizer as transformers prepares it, kept so that a second start does without transformers' classes."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.checkpoints.pretrained import PROCESSOR_TEMPLATE
from bentobelt.errors import StartupError, brief
from bentobelt.loading.caching import cache_entry

Json = dict[str, Any]


@dataclass(frozen=True)
class TokenizerConfig:
    """What transformers knows of a tokenizer, beyond what the tokenizers library saves."""

    start_token: int | None
    end_token: int | None
    splits_special_tokens: bool
    special_tokens: dict[str, str]  # by the names that templates know them by
    templates: dict[str, str]  # by name
    template_arguments: list[str]  # of `apply_chat_template`
    response_template: Json | None  # how the model says that its replies are parsed


@dataclass(frozen=True)
class PreparedTokenizer:
    backend: Tokenizer
    config: TokenizerConfig
    own_chat: Callable[..., Any] | None = None  # `apply_chat_template`, if its class has its own
    own_encode: Callable[..., list[int]] | None = None  # `encode`, if the backend can only decode

    def render_chat(self, messages: list[Json], tools: list[Json] | None = None, **variables: Any) -> str:
        """As `apply_chat_template` does, for messages of plain data in which no field is None."""
        if self.own_chat:
            return str(self.own_chat(messages, tools=tools, tokenize=False, **variables))
        from transformers.utils.chat_template_utils import render_jinja_template

        arguments: Json = self.config.special_tokens | variables
        arguments |= {"conversations": [messages], "tools": tools, "chat_template": self._template(tools)}
        rendered: Any = render_jinja_template(**arguments)
        texts, _ = rendered
        return str(texts[0])

    def with_templates(self, templates: dict[str, str]) -> "PreparedTokenizer":
        """In place of its own."""
        return replace(self, config=replace(self.config, templates=templates, response_template=None), own_chat=None)

    def _template(self, tools: list[Json] | None) -> str:
        templates = self.config.templates
        if tools is not None and "tool_use" in templates:
            return templates["tool_use"]
        if "default" not in templates:
            raise ValueError("the model has no default chat template")
        return templates["default"]


def load_tokenizer(checkpoint: Checkpoint, trust_remote_code: bool) -> PreparedTokenizer:
    if trust_remote_code:  # such code may come from another repository, and change while these files do not
        return _prepare(checkpoint, trust_remote_code)
    entry = cache_entry("tokenizers", _facts(checkpoint))
    if kept := entry.read():
        serialized, config = kept
        backend = Tokenizer.from_str(serialized)
        backend.encode_special_tokens = config.splits_special_tokens
        return PreparedTokenizer(backend, config)
    prepared = _prepare(checkpoint, trust_remote_code)
    if prepared.own_chat is None and prepared.own_encode is None:
        entry.keep((prepared.backend.to_str(), prepared.config))
    return prepared


def _facts(checkpoint: Checkpoint) -> Iterator[str | bytes]:
    yield checkpoint.location  # transformers mends the tokenizers of some models by their names
    for file in sorted(checkpoint.small_files()):
        yield file.name
        yield file.read_bytes()


def _prepare(checkpoint: Checkpoint, trust_remote_code: bool) -> PreparedTokenizer:
    from transformers import AutoTokenizer

    location = checkpoint.location
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(**checkpoint.pretrained(), trust_remote_code=trust_remote_code)
    except (OSError, ValueError, ImportError, TypeError) as error:
        raise StartupError(f"cannot load the tokenizer of {location!r}: {brief(error)}") from error
    is_marians = type(tokenizer).__name__ == "MarianTokenizer"
    if not (is_marians or hasattr(tokenizer, "backend_tokenizer")) or tokenizer.vocab_size <= len(
        tokenizer.all_special_ids
    ):
        raise StartupError(f"cannot serve {location!r}: it has no tokenizer that the tokenizers library can run")
    backend = _marians_decoder(tokenizer) if is_marians else tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    templates = _processors_template(checkpoint) or tokenizer.chat_template or {}
    config = TokenizerConfig(
        start_token=tokenizer.bos_token_id,
        end_token=tokenizer.eos_token_id,
        splits_special_tokens=backend.encode_special_tokens,
        special_tokens=tokenizer.special_tokens_map,
        templates={"default": templates} if isinstance(templates, str) else templates,
        template_arguments=list(inspect.signature(tokenizer.apply_chat_template).parameters),
        response_template=getattr(tokenizer, "response_template", None),
    )
    return PreparedTokenizer(backend, config, _own_chat(tokenizer), tokenizer.encode if is_marians else None)


def _processors_template(checkpoint: Checkpoint) -> str | None:
    names = {file.name for file in checkpoint.small_files()}
    if PROCESSOR_TEMPLATE not in names or "chat_template.jinja" in names:
        return None
    template: str | None = checkpoint.read_json(PROCESSOR_TEMPLATE).get("chat_template")
    return template


def _marians_decoder(tokenizer: Any) -> Tokenizer:
    """Marian cuts its source by a SentencePiece model, and numbers the pieces of both languages in another file."""
    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], tokenizer.unk_token_id, False))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens(tokenizer.all_special_tokens)
    return backend


def _own_chat(tokenizer: Any) -> Callable[..., Any] | None:
    from transformers import PreTrainedTokenizerBase

    for name in ("apply_chat_template", "get_chat_template"):
        if getattr(type(tokenizer), name) is not getattr(PreTrainedTokenizerBase, name):
            method: Callable[..., Any] = tokenizer.apply_chat_template
            return method
    return None
