"""Small chat templates, one for each kind of syntax, on a tokenizer that has a token for each byte and marker."""

import functools
import re

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from bentobelt.generation.defaults import Defaults
from bentobelt.generation.prompter import Prompter
from bentobelt.loading.loader import ModelFacts
from bentobelt.loading.tokenizer import PreparedTokenizer, TokenizerConfig

SPECIAL = re.compile(r"<\|[^<>\s]+\|>|\[/?[A-Z]+\]")
ORDINARY = re.compile(r"</?(?:think|call|key|value)>")  # added, but not special

TOOLS = "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>\n{% endif %}"
EACH_CALL = "{% for c in m.tool_calls or [] %}"
EACH_PARAMETER = "{% for key, value in c.function.arguments.items() %}"
NAME = "{{ c.function.name }}"
ARGUMENTS = "{{ c.function.arguments | tojson }}"
RAW = "{{ value if value is string else value | tojson }}"
THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"


def template(assistant, prompt_ending="", before="", each=""):
    return (
        before
        + "{% for m in messages %}"
        + each
        + "<|start|>{{ m.role }}{{ '\\n' }}{% if m.role == 'assistant' %}"
        + assistant
        + "{% else %}{{ m.content }}{% endif %}<|end|>\n{% endfor %}"
        + "{% if add_generation_prompt %}<|start|>assistant\n"
        + prompt_ending
        + "{% endif %}"
    )


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('not like this') }}{% endif %}"


TEMPLATES = {
    "no tools": template("{{ m.content }}"),
    "only user and assistant in turn": template(
        "{{ m.content }}", each=refusing("m.role != ['user', 'assistant'][loop.index0 % 2]")
    ),
    "JSON in tags": template(
        THOUGHT
        + "{{ m.content }}"
        + EACH_CALL
        + "{{ '\\n' if m.content or not loop.first }}"
        + f'<call>\n{{"name": "{NAME}", "arguments": {ARGUMENTS}}}\n</call>{{% endfor %}}',
        prompt_ending=SWITCH,
        before=TOOLS,
    ),
    "bare JSON": template(
        refusing("(m.tool_calls or []) | length > 1")
        + EACH_CALL
        + f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}'
        + "{% else %}{{ m.content }}{% endfor %}",
        before=TOOLS,
    ),
    "a JSON list with ids": template(
        "{% if m.tool_calls %}[CALLS]["
        + EACH_CALL
        + refusing("c.id | length != 9")
        + f'{{"name": "{NAME}", "arguments": {ARGUMENTS}, "id": "{{{{ c.id }}}}"}}'
        + "{{ ', ' if not loop.last }}{% endfor %}]{% else %}{{ m.content }}{% endif %}",
        before=TOOLS,
        each=refusing("m.role == 'system' and not loop.first"),
    ),
    "wrapped text": template(
        "{% if m.tool_calls %}<|plan|>{{ m.tool_plan }}<|/plan|><|act|>["
        + EACH_CALL
        + f'{{"number": {{{{ loop.index0 }}}}, "tool": "{NAME}", "with": {ARGUMENTS}}}'
        + "{{ ', ' if not loop.last }}{% endfor %}]<|/act|>{% else %}<|say|>{{ m.content }}<|/say|>{% endif %}",
        before=TOOLS,
    ),
    "XML parameters after an opened thought": template(
        "<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content }}"
        + EACH_CALL
        + f"<call>\n<function={NAME}>\n{EACH_PARAMETER}<parameter={{{{ key }}}}>\n{RAW}\n</parameter>\n"
        + "{% endfor %}</function>\n</call>\n{% endfor %}",
        prompt_ending="<think>\n",
        before=TOOLS,
    ),
    "keys and values in markers": template(
        "{{ m.content }}"
        + EACH_CALL
        + f"<call>{NAME}\n{EACH_PARAMETER}<key>{{{{ key }}}}</key><value>{RAW}</value>\n"
        + "{% endfor %}</call>{% endfor %}",
        before=TOOLS,
    ),
    "a marker for quotes": template(
        "{{ m.content }}"
        + EACH_CALL
        + f"<|call|>{NAME}{{{{ write(c.function.arguments) }}}}<|/call|>"
        + "{% endfor %}",
        before="{% macro write(x) %}{% if x is string %}<|q|>{{ x }}<|q|>{% elif x is mapping %}{{ '{' }}"
        "{% for k, v in x.items() %}{{ k }}:{{ write(v) }}{{ ',' if not loop.last }}{% endfor %}}"
        "{% elif x is sequence %}[{% for v in x %}{{ write(v) }}{{ ',' if not loop.last }}{% endfor %}]"
        "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}" + TOOLS,
    ),
    "Python calls": template(
        "{{ m.content }}{% if m.tool_calls %}<|calls|>["
        + EACH_CALL
        + f"{NAME}({EACH_PARAMETER}"
        + "{{ key }}={{ value | tojson if value is string else value }}{{ ', ' if not loop.last }}{% endfor %})"
        + "{{ ', ' if not loop.last }}{% endfor %}]<|/calls|>{% endif %}",
        before=TOOLS,
    ),
    "channels": (
        "<|start|>system<|body|>effort {{ reasoning_effort or 'medium' }} {{ tools | tojson if tools }}<|next|>"
        "{% for m in messages %}{% if m.thinking %}<|start|>assistant<|to|>notes<|body|>{{ m.thinking }}<|next|>"
        "{% endif %}<|start|>{{ m.role }}{% if m.tool_calls %}{% set c = m.tool_calls[0] %}"
        f"<|to|>tools.{NAME}<|body|>{ARGUMENTS}<|end|>"
        "{% elif m.role == 'assistant' %}<|to|>user<|body|>{{ m.content }}<|end|>"
        "{% else %}<|body|>{{ m.content }}<|next|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
}
GENERIC = ["no tools", "only user and assistant in turn"]
REASONING = ["JSON in tags", "wrapped text", "XML parameters after an opened thought", "channels"]


def tokenizer_for(text):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: number for number, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({"<|end|>", *SPECIAL.findall(text)}))
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in sorted(set(ORDINARY.findall(text)))])
    return backend


def prompter_of(backend, templates, ends, special_tokens=None, shields=True):
    """With no weights behind it."""
    config = TokenizerConfig(None, ends[0], False, special_tokens or {}, templates, [], None)
    model = ModelFacts(2**16, backend.get_vocab_size(), list(ends))
    return Prompter(PreparedTokenizer(backend, config), Defaults(), model, shields)


@functools.cache
def prompter(name, shields=True):
    """For one of TEMPLATES, or for any other template's text."""
    text = TEMPLATES.get(name, name)
    backend = tokenizer_for(text)
    return prompter_of(backend, {"default": text}, [backend.token_to_id("<|end|>")], shields=shields)
