"""Sentence embeddings, with the pooling that the model's sentence-transformers files describe."""

import json
from collections.abc import Callable
from typing import Annotated, Any

from typing_extensions import TypedDict

import bentobelt
from runners.pretrained import FEW, Text, by_length, load

# From hidden states [texts, tokens, width] and a mask [texts, tokens, 1] that is padded on the right.
POOLINGS: dict[str, Callable[[Any, Any], Any]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -1e9).amax(1),
    "mean_sqrt_len": lambda states, mask: (states * mask).sum(1) / mask.sum(1).sqrt(),
    "mean": lambda states, mask: (states * mask).sum(1) / mask.sum(1),
    "lasttoken": lambda states, mask: states[range(len(states)), mask.sum(1)[:, 0] - 1],
}


class Embedded(TypedDict):
    embedding: list[float]
    tokens: int


class Embedding(bentobelt.Runnable):
    def __init__(self, model: bentobelt.Model) -> None:
        def read(name: str) -> Any:
            file = model.file(name)
            return json.loads(file.read_bytes()) if file else {}

        self.tokenizer, self.network, longest = load(self, model, "AutoModel")
        self.tokenizer.padding_side = "right"
        encoder, pooling = read("sentence_bert_config.json"), {"pooling_mode": "mean"}
        self.longest, self.lowercase = encoder.get("max_seq_length") or longest, encoder.get("do_lower_case", False)
        modules = {module["type"].rpartition(".")[2]: module["path"] for module in read("modules.json")}
        if "Pooling" in modules:
            pooling = read(f"{modules['Pooling']}/config.json")
        flagged = (
            name.removeprefix("pooling_mode_")
            for name, on in pooling.items()
            if name.startswith("pooling_mode_") and on
        )
        modes = [pooling["pooling_mode"]] if "pooling_mode" in pooling else list(flagged)
        modes = [str(mode).removesuffix("_tokens").removesuffix("_token") for mode in modes]
        unknown = modules.keys() - {"Transformer", "Pooling", "Normalize"}
        if (
            unknown
            or len(modes) != 1
            or modes[0] not in POOLINGS
            or read("config_sentence_transformers.json").get("default_prompt_name")
        ):
            raise bentobelt.StartupError(
                f"{model.name!r} needs modules, pooling or a prompt that this runner lacks: {[*unknown, *modes]}"
            )
        self.pool, self.normalize = POOLINGS[modes[0]], "Normalize" in modules

    @bentobelt.method(batch=by_length())
    def embed(self, texts: Annotated[list[Text], FEW]) -> list[Embedded]:
        """An embedding for each text. A text is cut to the model's longest input, as sentence-transformers does."""
        texts = [text.lower() for text in texts] if self.lowercase else texts
        inputs = self.tokenizer(texts, padding=True, truncation=True, max_length=self.longest, return_tensors="pt").to(
            self.device
        )
        vectors = self.pool(self.network(**inputs).last_hidden_state, inputs.attention_mask[..., None])
        if self.normalize:
            vectors = vectors / vectors.norm(dim=1, keepdim=True).clamp(min=1e-12)
        counts = inputs.attention_mask.sum(1).tolist()
        return [
            Embedded(embedding=vector, tokens=count) for vector, count in zip(vectors.tolist(), counts, strict=True)
        ]
