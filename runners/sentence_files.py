"""What a model's sentence-transformers files say. Whatever they ask for that no runner does is refused."""

import json
from collections.abc import Callable
from typing import Any

import bentobelt

# From hidden states [texts, tokens, width] and a mask [texts, tokens, 1] that is padded on the right.
POOLINGS: dict[str, Callable[[Any, Any], Any]] = {
    "cls": lambda states, mask: states[range(len(states)), mask[..., 0].argmax(1)],
    "max": lambda states, mask: states.masked_fill(mask == 0, -1e9).amax(1),
    "mean_sqrt_len": lambda states, mask: (states * mask).sum(1) / mask.sum(1).clamp(min=1).sqrt(),
    "mean": lambda states, mask: (states * mask).sum(1) / mask.sum(1).clamp(min=1),
    "lasttoken": lambda states, mask: states[range(len(states)), mask[..., 0].cumsum(1).argmax(1)],
}
# Keys of sentence_bert_config.json that we follow, or that do not matter for plain texts.
KNOWN_KEYS = {
    "do_lower_case",
    "document_length",
    "max_seq_length",
    "modality_config",
    "module_output_name",
    "processing_kwargs",
    "query_length",
    "transformer_task",
    "unpad_inputs",
}
LOADING_HINTS = {"add_pooling_layer", "attn_implementation", "dtype", "torch_dtype", "trust_remote_code"}


class SentenceFiles:
    def __init__(self, model: bentobelt.Model) -> None:
        self._model = model
        self.modules = [(each["type"].rpartition(".")[2], each["path"]) for each in self._read("modules.json")]
        overall = self._read("config_sentence_transformers.json")
        encoder = self._read("sentence_bert_config.json")
        self.prompts: dict[str, str] = {name: text or "" for name, text in (overall.get("prompts") or {}).items()}
        self.default_prompt: str = self.prompts.get(overall.get("default_prompt_name") or "", "")
        if overall.get("default_prompt_name") not in (None, "query", "document", *self.prompts):
            raise self.refusal(f"the prompt {overall['default_prompt_name']!r}")
        self.dimensions: int | None = overall.get("truncate_dim")
        self.longest: int | None = encoder.get("max_seq_length")
        self.lowercase: bool = encoder.get("do_lower_case", False)
        modalities = encoder.get("modality_config", {})
        self.message_format: str | None = None
        if "message" in modalities:
            self.message_format = modalities["message"].get("format", "flat")
        processing = dict(encoder.get("processing_kwargs") or {})
        self.template_options: dict[str, Any] = processing.pop("chat_template", {})
        unknown = [
            key
            for key, value in encoder.items()
            if value and key not in KNOWN_KEYS and not (isinstance(value, dict) and value.keys() <= LOADING_HINTS)
        ]
        if unknown or processing:
            raise self.refusal(f"the options {[*unknown, *processing]}")
        if modalities.get("text", {}).get("method", "forward") != "forward":
            raise self.refusal(f"the method {modalities['text']['method']}")

    def refusal(self, what: str) -> bentobelt.StartupError:
        return bentobelt.StartupError(f"cannot serve {self._model.name!r}: it needs {what}, which its runner lacks")

    def message(self, role: str, content: str) -> dict[str, Any]:
        parts = [{"type": "text", "text": content}]
        return {"role": role, "content": content if self.message_format in (None, "flat") else parts}

    @property
    def is_language_model(self) -> bool:
        return str(next(iter(self._read("config.json").get("architectures") or []), "")).endswith("ForCausalLM")

    def answer_tokens(self) -> list[int]:
        """For yes and perhaps no, if a pair's score comes from a language model's logits."""
        if [kind for kind, _ in self.modules] != ["Transformer", "LogitScore"]:
            return []
        config = self._read(f"{self.modules[1][1]}/config.json")
        if config.get("true_token_id") is None:
            raise self.refusal("a LogitScore module with no true_token_id")
        return [config[key] for key in ("true_token_id", "false_token_id") if config.get(key) is not None]

    def pooling(self) -> tuple[Callable[[Any, Any], Any], bool]:
        """The function, and whether it is to see the prompt's tokens too."""
        if not self.modules:  # as sentence-transformers treats a bare model
            return POOLINGS["lasttoken" if self.is_language_model else "mean"], True
        if [kind for kind, _ in self.modules[:2]] != ["Transformer", "Pooling"]:
            raise self.refusal(f"the modules {[kind for kind, _ in self.modules]}")
        config = self._read(f"{self.modules[1][1]}/config.json")
        flags = [name for name, on in config.items() if name.startswith("pooling_mode_") and on]
        modes = config.get("pooling_mode") or [name.removeprefix("pooling_mode_") for name in flags]
        mode = modes if isinstance(modes, str) else " and ".join(modes)
        mode = mode.removesuffix("_tokens").removesuffix("_token")
        if mode not in POOLINGS:
            raise self.refusal(f"the pooling {mode!r}")
        return POOLINGS[mode], config.get("include_prompt", True)

    def later_layers(self, device: Any) -> list[Callable[[Any], Any]]:
        """What follows the pooling, in order."""
        import torch

        layers: list[Callable[[Any], Any]] = []
        for kind, folder in self.modules[2:]:
            if kind == "Dense":
                layers.append(self._dense(folder).to(device))
            elif kind == "Normalize":
                layers.append(torch.nn.functional.normalize)
            else:
                raise self.refusal(f"the module {kind}")
        return layers

    def _dense(self, folder: str) -> Any:
        import safetensors.torch
        import torch

        config = self._read(f"{folder}/config.json")
        path = config.get("activation_function", "torch.nn.Tanh")
        activations = vars(torch.nn.modules.activation) | {"Identity": torch.nn.Identity}
        activation = activations.get(path.rpartition(".")[2])
        names = {config.get("module_input_name"), config.get("module_output_name")}
        if not path.startswith("torch.") or activation is None:
            raise self.refusal(f"the activation {path}")
        if config.get("use_residual") or names - {None, "sentence_embedding"}:
            raise self.refusal(f"a Dense module with a residual or with another input ({folder})")
        if file := self._model.file(f"{folder}/model.safetensors"):
            weights = safetensors.torch.load_file(file)
        elif file := self._model.file(f"{folder}/pytorch_model.bin"):
            weights = torch.load(file, "cpu", weights_only=True)
        else:
            raise bentobelt.StartupError(f"cannot serve {self._model.name!r}: the weights of {folder} are missing")
        linear = torch.nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        linear.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in weights.items()})
        return torch.nn.Sequential(linear, activation()).eval()

    def _read(self, name: str) -> Any:
        file = self._model.file(name)
        try:
            return json.loads(file.read_bytes()) if file else {}
        except ValueError as error:
            raise bentobelt.StartupError(f"{name} of {self._model.name!r} is not valid JSON: {error}") from None
