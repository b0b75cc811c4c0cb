"""Reranking by a language model that is asked whether a document answers a query, as Qwen3-Reranker is."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import bentobelt
from runners.encoder import Encoder
from runners.reranking import Reranking
from runners.sentence_files import SentenceFiles
from runners.tokens import Row

# From Qwen3-Reranker's model card, for a copy of it that lacks sentence-transformers' files.
QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {}\n<Query>: {}\n<Document>: {}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
INSTRUCTION, QUERY, DOCUMENT = "\ue000", "\ue001", "\ue002"  # they hold the places of texts in a prompt


def reranking_for(model: bentobelt.Model) -> type[Reranking]:
    files = SentenceFiles(model)
    return Judging if files.answer_tokens() or files.is_language_model else Reranking


class Judging(Reranking):
    """A pair's score is the probability of yes, where the only other answer is no."""

    def __init__(self, model: bentobelt.Model) -> None:
        self.files = SentenceFiles(model)
        Encoder.__init__(self, model, "AutoModelForCausalLM")
        self.pad_token = self.tokenizer.pad_token_id or 0
        self.plain_tokenizer = copy.deepcopy(self.tokenizer.backend_tokenizer)
        self.plain_tokenizer.encode_special_tokens = True  # so that a user's text cannot spell one
        self.plain_tokenizer.no_padding()
        self.plain_tokenizer.no_truncation()
        self.special = {text.content: id for id, text in self.tokenizer.added_tokens_decoder.items() if text.special}
        self.prompts = {is_given: self.prompt(is_given) for is_given in (False, True)}

    def prepare(self, network: Any) -> Any:
        """Of its head, only the rows of the two answers are needed."""
        answers = self.files.answer_tokens()
        if not answers and network.config.model_type != "qwen3":
            raise self.files.refusal("a LogitScore module to name its answers, or a prompt of its own")
        answers = answers or self.tokenizer.convert_tokens_to_ids(["yes", "no"])
        head = network.get_output_embeddings()
        self.answers = head.weight[answers].detach().double()
        self.answer_biases = 0 if head.bias is None else head.bias[answers].detach().double()
        return network.base_model

    def prompt(self, has_instruction: bool) -> list[str]:
        """Special tokens, and the texts between them."""
        instruction = INSTRUCTION if has_instruction else self.files.default_prompt
        if not self.files.modules:
            whole = QWEN_PROMPT.format(instruction or QWEN_INSTRUCTION, QUERY, DOCUMENT)
        elif self.files.message_format:
            contents = {"system": instruction, "query": QUERY, "document": DOCUMENT}
            messages = [self.files.message(role, content) for role, content in contents.items() if content]
            whole = self.tokenizer.apply_chat_template(messages, tokenize=False, **self.files.template_options)
        else:
            whole = ""
        if not re.fullmatch(f"[^{DOCUMENT}]*{QUERY}[^{DOCUMENT}]*{DOCUMENT}[^{QUERY}{DOCUMENT}]*", whole):
            raise self.files.refusal("a prompt that is not a chat template with the query and then the document")
        special = "|".join(map(re.escape, sorted(self.special, key=len, reverse=True)))
        return [piece for piece in re.split(f"({special})", whole) if piece]

    def encoded(self, pairs: list[tuple[str, str]], instruction: str | None) -> list[Row]:
        prompt = self.prompts[bool(instruction)]
        if instruction and INSTRUCTION not in "".join(prompt):
            raise bentobelt.InvalidRequest("instruction: this model's prompt has no place for one", "instruction")
        return [
            self.row(prompt, {INSTRUCTION: instruction or "", QUERY: query, DOCUMENT: text}) for query, text in pairs
        ]

    def row(self, prompt: list[str], texts: dict[str, str]) -> Row:
        tokens: list[int] = []
        is_added: list[int] = []
        for piece in prompt:
            if piece in self.special:
                tokens.append(self.special[piece])
                is_added.append(1)
                continue
            filled, spans = "", []
            for part in re.split(f"([{''.join(texts)}])", piece):
                if part in (QUERY, DOCUMENT) and texts[part]:
                    spans.append((len(filled), len(filled) + len(texts[part])))
                filled += texts.get(part, part)
            encoding = self.plain_tokenizer.encode(filled, add_special_tokens=False)
            tokens += encoding.ids
            is_added += [not any(low < end and start < high for low, high in spans) for start, end in encoding.offsets]
        return Row({"input_ids": tokens, "attention_mask": [1] * len(tokens)}, is_added)

    def scores(self, rows: list[Row]) -> Iterator[float]:
        for row, states in zip(rows, self.outputs(rows, "last_hidden_state"), strict=True):
            yes, *no = (self.answers * states[len(row) - 1]).sum(1) + self.answer_biases
            yield float((yes - sum(no)).sigmoid())
