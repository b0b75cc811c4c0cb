"""Putting a whole encoder that is on a GPU on its family's program, if that gives the same states."""

import threading
from typing import Any

import torch

from bentobelt.graph.program import Program
from bentobelt.kernels.self_check import passes
from bentobelt.loading import backends, probe
from bentobelt.loading.encoder_models import PackedModel
from bentobelt.loading.tuned import load_program

CHECK_LENGTHS = (70, 5)  # of two texts. The first is past a tile


def packed(model: Any, program: Program) -> PackedModel | None:
    """In the model's own dtype."""
    made = []

    @torch.inference_mode()
    def check() -> None:
        backend = backends.triton_backend(model.dtype, model.device, graphs=True)
        loaded = load_program(program, model.state_dict(prefix="model."), backend)
        made.append(PackedModel(model, backend.compile_encoder(loaded), threading.Lock(), on_gpu=True))
        longest = min(CHECK_LENGTHS[0], getattr(model.config, "max_position_embeddings", 0) // 2 or CHECK_LENGTHS[0])
        tokens = torch.arange(2 * longest, device=model.device).view(2, -1) % (model.config.vocab_size - 8) + 8
        mask = torch.ones_like(tokens)
        mask[1, CHECK_LENGTHS[1] :] = 0
        expected, found = (
            each(input_ids=tokens, attention_mask=mask).last_hidden_state.float() * mask[..., None]
            for each in (model, made[0])
        )
        if not (found - expected).norm() <= probe.TOLERANCES[model.dtype] * expected.norm():
            raise ValueError("its states differ from transformers'")

    return made[0] if passes(f"Triton's kernels for {type(model).__name__}", check) else None
