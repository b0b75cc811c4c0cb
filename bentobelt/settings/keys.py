"""What may stand as a key. No message here holds one."""

import re
from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator

KEY_SETTINGS = ("api_keys", "named_keys", "admin_key")
# What templates, shells and clients write for a value that is unset, and what people write to turn a setting off or on.
NO_VALUE = re.compile(r"null|none|nil|undefined|nan|false|true|no|yes|off|on|disabled|0|1", re.IGNORECASE)
UNEXPANDED = re.compile(r".*(\$\{.*\}|\{\{.*\}\}).*|\$\(.*\)|\$([A-Z_][A-Z\d_]*|[a-z_]+)|%\w+%|<[\w-]+>")
RESERVED_NAMES = re.compile(r"key\d+|admin|service")
LIMIT_NAMES = re.compile(r"token|minute|limit|rate|quota|[rt]pm", re.IGNORECASE)
EMPTY = (
    "it is given, but holds no key. In YAML, put quotes around a key that starts with !, & or #. "
    "To have no key, leave the setting out"
)


def _sound(key: str) -> str:
    """Raises ValueError for one that its owner cannot have meant, and that anyone could guess."""
    bare = key.strip("\"'")
    if not bare:
        raise ValueError(EMPTY)
    if UNEXPANDED.fullmatch(bare):
        raise ValueError("a key is the name of a variable, which nothing has replaced with its value")
    if NO_VALUE.fullmatch(bare):
        raise ValueError("a key is a word for nothing, off or on. To have no key, leave the setting out")
    if not re.fullmatch(r"[!-~]+", key):
        raise ValueError("a key may hold only ASCII letters, digits and punctuation, and no space")
    if not re.search(r"[A-Za-z\d]", key):
        raise ValueError("a key has no letter or digit. In named_keys, give each as NAME=KEY")
    return key


Key = Annotated[str, AfterValidator(_sound)]


def clash(api_keys: Iterable[str], named_keys: dict[str, str], admin_key: str | None) -> str | None:
    """A key has one name, and a name one key, or callers would share a limit and a prefix cache."""
    for name, key in named_keys.items():
        if key.isdecimal() and LIMIT_NAMES.search(name):  # which would be a key that anyone could guess
            return 'setting named_keys: give a limit as {"NAME": {"key": "KEY", "tokens_per_minute": 300}}'
        if RESERVED_NAMES.fullmatch(name):
            return f"setting named_keys: the name {name!r} is kept for bentobelt's own use"
    keys = [*set(api_keys), *named_keys.values()]
    if len(set(keys)) < len(keys):
        return "setting named_keys: a key stands under two names, or in api_keys too"
    if admin_key in keys:
        return "setting admin_key: it must differ from every other key"
    return None
