"""How each family cuts text into words before byte-level BPE. A file gives only the name."""

from dataclasses import dataclass

SUFFIX = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
# llama.cpp tells case only in ASCII.
UPPER = r"[\p{L}\p{M}&&[^a-z]]"
LOWER = r"[\p{L}\p{M}&&[^A-Z]]"
CASED_LETTER = r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u10d0-\u10ff\x{1d400}-\x{1d7ff}]]"
CJK = r"[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
LINE_END = r"[\r\n]"

GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{SYMBOLS}|\s+(?!\S)"
LLAMA3 = rf"{SUFFIX}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{SYMBOLS}[\r\n]*|{SPACES}"
QWEN2 = rf"{SUFFIX}|{LEAD}\p{{L}}+|\p{{N}}|{SYMBOLS}[\r\n]*|{SPACES}"
QWEN35 = rf"{SUFFIX}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
CASED_WORD = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*"
TEKKEN = rf"{CASED_WORD}|\p{{N}}|{SYMBOLS}[\r\n/]*|{SPACES}"
GPT4O = rf"(?:{CASED_WORD}){SUFFIX}?|\p{{N}}{{1,3}}|{SYMBOLS}[\r\n/]*|{SPACES}"
SEED = rf"{SUFFIX}|{LEAD}\p{{L}}+|\p{{N}}|{SYMBOLS}|{SPACES}"
DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}",
)
DEEPSEEK_LLM = (
    LINE_END,
    rf"\s?{CASED_LETTER}+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    CJK,
    r"\p{N}+",
)
DEEPSEEK_CODER = (LINE_END, r"\s?\p{L}+", r"\s?\p{P}+", CJK, r"\p{N}")
FALCON = (r"[\p{P}$+<=>^~|`]+", GPT2, r"[0-9]{3}")


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before has left
    ignore_merges: bool = False  # a word that is a token is taken whole
    adds_start: bool = False  # unless the file says


_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": PreTokenizer((GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((r"\p{N}", GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": PreTokenizer((LLAMA3,), ignore_merges=True, adds_start=True),
    "glm4 glm5": PreTokenizer((LLAMA3,), ignore_merges=True),
    "dbrx smaug-bpe": PreTokenizer((LLAMA3,)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": PreTokenizer((QWEN2,)),
    "qwen35": PreTokenizer((QWEN35,)),
    "tekken pixtral": PreTokenizer((TEKKEN,), ignore_merges=True, adds_start=True),
    "gpt-4o llama4": PreTokenizer((GPT4O,)),
    "seed-coder": PreTokenizer((SEED,)),
    "deepseek-v3": PreTokenizer(DEEPSEEK_V3),
    "deepseek-llm": PreTokenizer(DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer(DEEPSEEK_CODER),
    "falcon": PreTokenizer(FALCON),
}
PRE_TOKENIZERS = {name: kind for names, kind in _BY_NAMES.items() for name in names.split()}
