"""Settings as text, from variables, .env and YAML. A message may name a line of a file, but never quotes one."""

import difflib
import io
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from dotenv.parser import Binding, parse_stream

from bentobelt.errors import StartupError
from bentobelt.settings.keys import KEY_SETTINGS
from bentobelt.textfiles import is_text, open_text

PREFIX = "BENTOBELT_"
DEFAULT_FILE = "bentobelt.yaml"
BLANKS = ("", "null", "~")  # in YAML that is read as text
NOT_SETTINGS = ("config", "cpu_variant")  # variables that are read elsewhere
STANDARD_TAGS = "tag:yaml.org,2002:"
MAX_DEPTH = 4  # of any setting. An alias can make a node its own child
YAML_ADVICE = "indent with spaces, and put quotes around a value that starts with punctuation or holds ': '"


def read_sources(known: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the variables and .env say, and what the YAML file says, of the settings of these names."""
    variables = _variables(_dotenv(Path(".env")), known, where=" in .env") | _variables(os.environ, known)
    file = _yaml_file(variables)
    from_variables = {name: value for name, value in variables.items() if name not in NOT_SETTINGS}
    return from_variables, _yaml(file, known) if file else {}


def without_blanks(values: dict[str, Any]) -> dict[str, Any]:
    """A blank key setting stays, to be refused: without it, the server would be open."""
    return {name: value for name, value in values.items() if value not in BLANKS or name in KEY_SETTINGS}


def refuse_unknown(names: Iterable[Any], known: Collection[str], where: str = "", as_variables: bool = False) -> None:
    for name in names:
        if name in known:
            continue
        given = str(name)
        [meant] = difflib.get_close_matches(given.lower(), known, n=1, cutoff=0)
        if not given.replace("-", "_").isidentifier():  # as `api_keys:SECRET` is, within braces
            raise StartupError(f"a line{where} is no setting's name with a value: did you mean {meant}?")
        if as_variables:
            given = PREFIX + given.upper()
            meant = PREFIX + meant.upper()
        raise StartupError(f"unknown setting {given!r}{where}: did you mean {meant}?")


def _variables(environment: Mapping[str, str], known: Collection[str], where: str = "") -> dict[str, str]:
    """An empty variable counts as unset, unless it is for keys.

    Those that Kubernetes makes for a service named bentobelt are passed over.
    """
    ours = {}
    for variable, value in environment.items():
        if variable.upper().startswith(PREFIX):
            ours[variable[len(PREFIX) :].lower()] = value
    if "service_host" in ours:
        ours = {name: value for name, value in ours.items() if not name.startswith(("service_", "port"))}
    refuse_unknown([name for name in ours if name not in NOT_SETTINGS], known, where, as_variables=True)
    return {name: value for name, value in ours.items() if value.strip() or name in KEY_SETTINGS}


def _yaml_file(variables: Mapping[str, str]) -> Path | None:
    if "config" in variables:
        return Path(variables["config"])
    default = Path(DEFAULT_FILE)
    misnamed = default.with_suffix(".yml")
    if misnamed.exists():
        raise StartupError(f"{misnamed} would not be read: name it {DEFAULT_FILE}")
    return default if default.exists() else None


def _read(path: Path) -> str:
    try:
        with open_text(path) as file:
            return file.read()
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _dotenv(path: Path) -> dict[str, str]:
    """Only our own lines. Those of other programs may be in any form."""
    if not path.is_file():
        return {}
    found = {}
    for line in parse_stream(io.StringIO(_read(path))):
        if not _is_meant_for_us(line):
            continue
        name = line.key or ""
        if not name.upper().startswith(PREFIX) or line.value is None or not is_text(line.value):
            raise StartupError(f"line {line.original.line} of .env is not NAME=value in UTF-8 or UTF-16")
        found[name] = line.value
    return found


def _is_meant_for_us(line: Binding) -> bool:
    if line.key:
        return PREFIX in line.key.upper()
    return line.error and PREFIX in line.original.string.upper()  # with no error, it is a comment


def _yaml(path: Path, known: Collection[str]) -> dict[str, Any]:
    """Every value is read as text, and typed by its setting: a key such as 0123 stays as it is written."""
    text = _read(path)
    try:
        tree = yaml.compose(text, yaml.BaseLoader)  # in which tags, and a name that is given twice, still show
        values = yaml.load(text, yaml.BaseLoader) or {}
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise StartupError(f"{path} is not valid YAML{place}: {YAML_ADVICE}") from None
    except yaml.YAMLError:
        raise StartupError(f"{path} is not valid YAML in UTF-8 or UTF-16: it holds what is no character") from None
    if not isinstance(values, dict):
        raise StartupError(f"{path} must hold lines of the form 'name: value'")
    if tree is None or not values:
        return {}
    refuse_unknown(values, known, where=f" in {path}")
    _refuse_misreadings(tree, path)
    return without_blanks(values)


def _refuse_misreadings(node: yaml.Node, path: Path, setting: str = "", depth: int = 0) -> None:
    """What YAML would pass over in silence. `setting` is the one that the node is part of."""
    if not node.tag.startswith(STANDARD_TAGS):
        raise StartupError(
            f"setting {setting}: in line {node.start_mark.line + 1} of {path}, a value starts with !, "
            "which YAML takes for a tag: put quotes around it"
        )
    if depth == MAX_DEPTH or isinstance(node, yaml.ScalarNode):
        return
    if isinstance(node, yaml.SequenceNode):
        for child in node.value:
            _refuse_misreadings(child, path, setting, depth + 1)
        return
    seen = set()
    for name, child in node.value:
        line = f"line {name.start_mark.line + 1} of {path}"
        if name.value in seen:
            raise StartupError(f"{line} sets {f'a name in {setting}' if setting else name.value} twice")
        if setting and name.value in KEY_SETTINGS:
            raise StartupError(f"in {line}, {name.value} is indented, which makes it a part of {setting}")
        seen.add(name.value)
        _refuse_misreadings(child, path, setting or name.value, depth + 1)
