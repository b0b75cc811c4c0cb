"""A file's vocabulary, as a tokenizer that gives the same ids as llama.cpp."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from bentobelt.checkpoints.gguf.metadata import Metadata
from bentobelt.checkpoints.gguf.pretokenizers import PRE_TOKENIZERS, PreTokenizer

BYTE_LEVEL = "gpt2"
SENTENCEPIECE = "llama"
GEMMA4 = "gemma4"  # writes spaces and bytes as SentencePiece does, but has merges in place of scores
KINDS = (BYTE_LEVEL, SENTENCEPIECE, GEMMA4)
SPACE = "\u2581"  # as SentencePiece writes it
MAX_PIECE = 512  # characters, which is the most that SentencePiece allows
SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # transformers' names, and GGUF's
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file says
# A file names one end token or a few, and leaves the rest to be known by their text, even if it has them as plain ones.
END_TEXTS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|return|>",
    "<|call|>",
    "<turn|>",
    "<|tool_response>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<EOT>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
END_TEXTS_IF_SPECIAL = ("</s>", "<eos>")  # some vocabularies have these as markup
# In gpt-oss, a turn has several messages. It ends with one of the first two, and the last only ends a message.
HARMONY_TURN_ENDS = {"<|return|>", "<|call|>"}
HARMONY_MESSAGE_END = "<|end|>"
PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")
UNSUPPORTED_FLAGS = ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces")


class Vocabulary:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._metadata = Metadata(values, "tokenizer.ggml")
        self._kind = self._metadata.text("model")
        if self._kind not in KINDS:
            raise ValueError(f"its tokenizer is of the kind {self._kind!r:.60}, and only {', '.join(KINDS)} are read")
        self._pre_tokenizer = _pre_tokenizer(self._metadata) if self._kind == BYTE_LEVEL else None
        self._is_phi3 = bool(re.search("phi-?3", Metadata(values, "general").text("name", "").lower()))
        self.texts = [text or f"[EMPTY_{token}]" for token, text in enumerate(self._metadata.items("tokens", str))]
        self._ids = {text: token for token, text in enumerate(self.texts)}
        if len(self._ids) < len(self.texts):
            [(text, _)] = Counter(self.texts).most_common(1)
            raise ValueError(f"its vocabulary has the token {text!r:.60} twice")
        self._types: list[int] = [TokenType.NORMAL] * len(self.texts)
        if self._metadata.has("token_type"):
            self._types = list(self._metadata.items("token_type", int, len(self.texts)))
        for text in self._ids.keys() & END_TEXTS:
            self._types[self._ids[text]] = TokenType.CONTROL

    def token(self, role: str) -> int | None:
        """`role` is GGUF's name. An id past the vocabulary, such as -1, stands for none."""
        absent = len(self.texts)
        default = SENTENCEPIECE_IDS.get(role, absent) if self._kind == SENTENCEPIECE else absent
        token = self._metadata.whole(f"{role}_token_id", default, least=-1)
        return token if 0 <= token < absent else None

    def special_texts(self) -> dict[str, str]:
        """For tokenizer_config.json. transformers would take a plain token that is named there out of its words."""
        tokens = {f"{name}_token": self.token(role) for name, role in ROLES.items()}
        return {
            name: self.texts[token] for name, token in tokens.items() if token is not None and self._is_added(token)
        }

    def end_tokens(self) -> list[int]:
        named = [self.token(role) for role in ("eos", "eot", "eom")]
        known = [self._ids[text] for text in (*END_TEXTS, *END_TEXTS_IF_SPECIAL) if text in self._ids]
        tokens = named + [token for token in known if self._types[token] == TokenType.CONTROL]
        message_end = self._ids.get(HARMONY_MESSAGE_END) if self._ids.keys() >= HARMONY_TURN_ENDS else None
        return [token for token in dict.fromkeys(tokens) if token is not None and token != message_end]

    def suppressed_tokens(self) -> list[int]:
        return self._metadata.items("suppress_tokens", int) if self._metadata.has("suppress_tokens") else []

    def tokenizer(self) -> Tokenizer:
        for flag in UNSUPPORTED_FLAGS:
            if self._metadata.flag(flag, False):
                raise self._metadata.refusal(flag)
        tokenizer = self._byte_level(self._pre_tokenizer) if self._pre_tokenizer else self._sentencepiece()
        tokenizer.add_tokens([self._added(token) for token in range(len(self.texts)) if self._is_added(token)])
        tokenizer.post_processor = self._post_processor()
        return tokenizer

    def _is_added(self, token: int) -> bool:
        """Such a token is found in the text before that is cut into words."""
        return self._types[token] in (*SPECIAL_TYPES, TokenType.USER_DEFINED)

    def _added(self, token: int) -> AddedToken:
        text = self.texts[token]
        eats_space = self._is_phi3 and text not in PHI3_KEEPS_SPACE_AFTER
        return AddedToken(text, special=self._types[token] in SPECIAL_TYPES, normalized=False, rstrip=eats_space)

    def _byte_level(self, kind: PreTokenizer) -> Tokenizer:
        tokenizer = Tokenizer(models.BPE(self._ids, self._listed_merges(), ignore_merges=kind.ignore_merges))
        if self._metadata.flag("normalizer.nfc", False):
            tokenizer.normalizer = normalizers.NFC()
        steps: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in kind.patterns]
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
        missing = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - self._ids.keys())
        if missing:  # a byte that has no token is dropped, but still keeps its neighbours apart
            steps.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, missing))), "removed"))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self) -> Tokenizer:
        unknown = self.token("unknown")
        unknown_text = None if unknown is None else self.texts[unknown]
        merges = self._listed_merges() if self._kind == GEMMA4 else self._merges_by_score()
        model = models.BPE(self._ids, merges, unk_token=unknown_text, byte_fallback=True)
        writing: list[Any] = [normalizers.Replace(" ", SPACE)]
        reading = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._metadata.flag(
            "add_space_prefix", self._kind == SENTENCEPIECE
        ):  # at the start, and after each added token
            writing.insert(0, normalizers.Prepend(SPACE))
            reading.append(decoders.Strip(" ", left=1))
        tokenizer = Tokenizer(model)
        tokenizer.normalizer = normalizers.Sequence(writing)
        tokenizer.decoder = decoders.Sequence(reading)
        return tokenizer

    def _listed_merges(self) -> list[tuple[str, str]]:
        merges = [merge.split(" ") for merge in self._metadata.items("merges", str)]
        usable = [(pair[0], pair[1]) for pair in merges if len(pair) == 2 and self._can_merge(*pair)]
        if merges and not usable:
            raise ValueError("it is damaged: its merges are not of its vocabulary")
        return usable

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the best token. Of equals it takes the first, which so grows."""
        scores = self._metadata.items("scores", float, len(self.texts))
        if len(set(scores)) == 1:  # a converter had none, and the tokens are in the order in which they were learned
            scores = [-token for token in range(len(scores))]
        ranked = []
        for token, text in enumerate(self.texts):
            if self._is_added(token) or len(text) > MAX_PIECE:
                continue
            for cut in range(1, len(text)):
                if text[:cut] in self._ids and text[cut:] in self._ids:
                    ranked.append((-scores[token], -cut, text))
        return [(text[:-minus_cut], text[-minus_cut:]) for _, minus_cut, text in sorted(ranked)]

    def _can_merge(self, left: str, right: str) -> bool:
        return left in self._ids and right in self._ids and left + right in self._ids

    def _post_processor(self) -> processors.TemplateProcessing:
        template = ["$A"]
        special_tokens = []
        adds_start = self._pre_tokenizer.adds_start if self._pre_tokenizer else True
        # Gemma 4 needs it, though early files say not.
        if self._metadata.flag("add_bos_token", adds_start) or self._kind == GEMMA4:
            template.insert(0, "bos")
            special_tokens.append(self._to_add("bos"))
        if self._metadata.flag("add_eos_token", False):
            template.append("eos")
            special_tokens.append(self._to_add("eos"))
        return processors.TemplateProcessing(single=template, special_tokens=special_tokens)

    def _to_add(self, role: str) -> dict[str, Any]:
        token = self.token(role)
        if token is None:
            raise ValueError(f"its tokenizer adds a {role} token, but has none")
        return {"id": role, "ids": [token], "tokens": [self.texts[token]]}


def _pre_tokenizer(metadata: Metadata) -> PreTokenizer:
    name = metadata.text("pre", "default")
    if name == "default":
        raise ValueError("it does not name its pre-tokenizer, so its tokens would be wrong: convert the model again")
    if name not in PRE_TOKENIZERS:
        raise ValueError(f"its pre-tokenizer is {name!r:.60}, which is not supported")
    return PRE_TOKENIZERS[name]
