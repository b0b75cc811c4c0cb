"""The setting `chat_template`: a template's text, or the name of a file that holds one."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bentobelt.errors import StartupError, brief
from bentobelt.textfiles import is_text, open_text

if TYPE_CHECKING:
    from bentobelt.loading.tokenizer import PreparedTokenizer

SAMPLE = "zqsample"


def anchored(setting: str) -> str:
    """The same setting, good from any directory. A file that is unusable is refused here."""
    read_templates(setting)
    return setting if is_template(setting) else str(Path(setting).expanduser().resolve())


def read_templates(setting: str) -> dict[str, str]:
    """By name. A JSON file, such as a tokenizer_config.json, may hold several."""
    if is_template(setting):
        return {"default": setting}
    path = Path(setting).expanduser()
    try:
        with open_text(path) as file:
            text = file.read()
    except (OSError, ValueError) as error:
        raise _refusal(f"cannot read {setting}: {getattr(error, 'strerror', error)}") from None
    if not is_text(text):
        raise _refusal(f"{setting} is not in UTF-8 or UTF-16")
    if path.suffix.lower() == ".json":
        return _from_json(text, setting)
    if text.rstrip().endswith("%}"):  # blank lines that an editor left would end every prompt
        text = text.rstrip()
    return {"default": text}


def check_renders(tokenizer: "PreparedTokenizer") -> None:
    try:
        prompt = tokenizer.render_chat([{"role": "user", "content": SAMPLE}], add_generation_prompt=True)
    except Exception as error:
        line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
        raise _refusal(f"it fails{line}: {brief(error)}") from None
    if SAMPLE not in prompt:
        raise _refusal("it does not write a user's message, so it is no Jinja chat template")


def is_template(setting: str) -> bool:
    return "{{" in setting or "{%" in setting


def _from_json(text: str, setting: str) -> dict[str, str]:
    try:
        found: Any = json.loads(text)["chat_template"]
        return {"default": found} if isinstance(found, str) else {each["name"]: each["template"] for each in found}
    except (ValueError, LookupError, TypeError):
        raise _refusal(f"{setting} is not a JSON object with a chat_template") from None


def _refusal(reason: str) -> StartupError:
    return StartupError(f"setting chat_template: {reason}")
