"""Tiny random models, and an engine around one."""

import functools
import math

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

from adaptive_batching.tokens.limits import Limits
from bentobelt import families
from bentobelt.engine.loop import Engine
from bentobelt.hf import pretrained
from bentobelt.kernels.batch import Span, StateSlots, block_tables
from bentobelt.loading.loader import LoadOptions, load
from bentobelt.loading.tuned import TunedDecoder, load_program

VOCABULARY = 333  # not a multiple of any vector's width
SHAPE = {
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 512,
    "vocab_size": VOCABULARY,
    "bos_token_id": 1,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TEXT = 'the name of the user is "tool_call", and the assistant says: {"true": false, "null": [1, 22]} then there'


@functools.cache
def backend():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 13,
        show_progress=False,
        special_tokens=["<|end|>", "<|start|>", "[TOOL_CALLS]"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


def tokenizer(template=CHATML):
    copy = Tokenizer.from_str(backend().to_str())
    return PreTrainedTokenizerFast(
        tokenizer_object=copy, eos_token="<|end|>", bos_token="<|start|>", chat_template=template
    )


def build(kind, **changes):
    """A change to None leaves that field of SHAPE out."""
    fields = {name: value for name, value in (SHAPE | changes).items() if value is not None or name not in SHAPE}
    config = AutoConfig.for_model(kind, **fields)
    torch.manual_seed(0)
    model = pretrained.empty_model(config, attn_implementation="eager").eval().requires_grad_(False)
    for weight in model.parameters():
        weight += torch.randn_like(weight) * 0.1
    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):  # or states would forget at once
            weight.uniform_(-3, 0)
        elif name.endswith(("correction_bias", "expert_bias", "layer_scalar")):
            weight += torch.randn_like(weight) * 0.1
    return model


def save(model, folder, template=CHATML, **options):
    model.save_pretrained(folder, **options)
    tokenizer(template).save_pretrained(folder)
    return folder


def engine(folder, cache_tokens=2048, clock=None, device="cpu", frees_windows=True, state_slots=None, **limits):
    limits = Limits(**limits)
    options = LoadOptions(
        device=torch.device(device),
        dtype="float32",
        threads=2,
        cache_tokens=cache_tokens,
        step_tokens=limits.step_tokens,
        sequences=limits.max_running,
        frees_windows=frees_windows,
        state_slots=state_slots,
    )
    model = load(str(folder), options)
    if clock is None:
        return Engine(model, backend(), limits)
    return Engine(model, backend(), limits, clock)


def tuned(model, backend, capacity, make=None):
    loaded = load_program(families.record(model.config.get_text_config()), model.state_dict(), backend, make)
    return TunedDecoder(loaded, backend, capacity)


def chunked_logits(decoder, texts, chunk, prompt_lengths=None, adapters=None):
    """Each text's logits, from steps that they all share: prompts in chunks, and the rest a token at a time."""
    prompt_lengths = prompt_lengths or [len(text) for text in texts]
    pieces = [[] for _ in texts]
    while True:
        spans = []
        for index, (text, prompt_length) in enumerate(zip(texts, prompt_lengths, strict=True)):
            start = sum(len(piece) for piece in pieces[index])
            end = min(start + chunk, prompt_length) if start < prompt_length else start + 1
            tokens = text[start:end]
            if tokens:
                block_count = math.ceil(len(text) / decoder.block_size)
                interleaved_blocks = range(index, len(texts) * block_count, len(texts))
                adapter = adapters[index] if adapters else None
                tables = block_tables(decoder, interleaved_blocks, start)
                states = StateSlots.in_turn(index, len(pieces[index]), start + len(tokens))
                spans.append(Span(index, tokens, start, tables, len(tokens), adapter, states))
        if not spans:
            return [torch.cat(own) for own in pieces]
        logits = decoder.forward(spans).split([span.logit_count for span in spans])
        for span, piece in zip(spans, logits, strict=True):
            pieces[span.sequence].append(piece.to("cpu", copy=True))


def texts(*lengths, vocabulary=VOCABULARY):
    chance = torch.Generator().manual_seed(1)
    return [torch.randint(3, vocabulary, (length,), generator=chance).tolist() for length in lengths]


def reference(model, text):
    with torch.no_grad():
        return model(torch.tensor([text], device=model.device), use_cache=False).logits[0].float().cpu()
