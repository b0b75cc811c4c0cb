"""Loading a saved model, and holding its logits against those of transformers."""

import torch

from bentobelt.loading.loader import LoadOptions, load
from tests import tiny as models

CHUNK = 16
PROMPTS = CHUNK - 5, 2 * CHUNK, 2 * CHUNK + 7  # shorter than a chunk, a multiple of it, and with a remainder


def loaded(folder, **options):
    return load(str(folder), LoadOptions(**{"dtype": "float32", "cache_tokens": 1024, "threads": 2} | options))


def assert_matches(decoder, model):
    texts = models.texts(*(length + 6 for length in PROMPTS), vocabulary=model.config.get_text_config().vocab_size)
    expected = [models.reference(model, text) for text in texts]
    alone = []
    for text, length in zip(texts, PROMPTS, strict=True):
        alone += models.chunked_logits(decoder, [text], CHUNK, [length])
    torch.testing.assert_close(alone, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(models.chunked_logits(decoder, texts, CHUNK, PROMPTS), expected, atol=1e-4, rtol=0)
