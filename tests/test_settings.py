import re
import subprocess
import sys

import pytest

import bentobelt
from benchmarks.servers import ROOT
from bentobelt import Settings, StartupError


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_arguments_come_before_variables_then_dotenv_then_yaml(folder, monkeypatch):
    (folder / "bentobelt.yaml").write_text("max_running: 1\nmax_waiting: 1\nfill: 1\nthreads: 1\n")
    (folder / ".env").write_text(
        "OTHER=1\nBENTOBELT_MAX_RUNNING=2\nexport BENTOBELT_MAX_WAITING='2' # two\nBENTOBELT_FILL=2\n"
    )
    monkeypatch.setenv("BENTOBELT_MAX_RUNNING", "3")
    monkeypatch.setenv("BENTOBELT_MAX_WAITING", "3")
    settings = Settings(max_running=4)
    assert (settings.max_running, settings.max_waiting, settings.fill, settings.threads) == (4, 3, 2, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".env", "BENTOBELT_NAME=café\r\n\r\nBENTOBELT_API_KEYS=0123, 1e3\r\n"),
        ("bentobelt.yaml", "name: café\r\napi_keys: [0123, 1e3]"),
    ],
)
def test_files_read_the_same_however_they_were_saved(folder, name, text, encoding):
    (folder / name).write_bytes(text.encode(encoding))
    assert (Settings().name, Settings().api_keys) == ("café", ["0123", "1e3"])


def test_lists_and_mappings_can_be_json_or_plain(monkeypatch):
    for keys, concurrency in (('["a", "b"]', '{"stream": 8}'), ("a,b", "stream=8")):
        monkeypatch.setenv("BENTOBELT_API_KEYS", keys)
        monkeypatch.setenv("BENTOBELT_CONCURRENCY", concurrency)
        assert (Settings().api_keys, Settings().concurrency) == (["a", "b"], {"stream": 8})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (".env", "BENTOBELT_API_KEY=secret", "'BENTOBELT_API_KEY' in .env: did you mean BENTOBELT_API_KEYS"),
        (".env", "BENTOBELT_API_KEYS: secret", "line 1 of .env"),
        (".env", "BENTOBELT_API_KEYS=,", "api_keys"),
        (".env", "BENTOBELT_CONFIG=gone.yaml", "cannot read gone.yaml"),
        ("bentobelt.yaml", "max_runing: 3", "'max_runing' in bentobelt.yaml: did you mean max_running"),
        (
            "bentobelt.yaml",
            "max_running: 0",
            r"setting max_running: Input should be greater than or equal to 1 \(it is '0'\)",
        ),
        ("bentobelt.yml", "api_keys: secret", "name it bentobelt.yaml"),
        ("bentobelt.yaml", "api_keys: [secret key]", "setting api_keys"),
        ("bentobelt.yaml", "fill: 1\nfill: 2", "sets fill twice"),
        ("bentobelt.yaml", "extra_models: [{model: a, tsak: b}]", "extra_models.0.tsak"),
        ("bentobelt.yaml", "named_keys: {a: secret, b: secret}", "under two names"),
        (
            "bentobelt.yaml",
            "named_keys:\n  a: secret1\n  a: secret2",
            "line 3 of bentobelt.yaml sets a name in named_keys twice",
        ),
        ("bentobelt.yaml", "named_keys: {a: {key: secret, tokens_per_minute: 0}}", "in its tokens_per_minute"),
        ("bentobelt.yaml", "named_keys: {a: {key: secret, tokens_per_min: 9}}", "only key and tokens_per_minute"),
        ("bentobelt.yaml", "named_keys: {team: secret, tokens_per_minute: 300}", "give a limit as"),
        (".env", "BENTOBELT_NAMED_KEYS=team=secret,TPM=300", "give a limit as"),
        ("bentobelt.yaml", "named_keys: {key0: secret}", "kept for bentobelt's own use"),
        (".env", "BENTOBELT_NAMED_KEYS=secret", "NAME=VALUE"),
        (".env", "BENTOBELT_API_KEYS=secret\nBENTOBELT_ADMIN_KEY=secret", "must differ"),
        (".env", "BENTOBELT_ADAPTERS=a=x,a=y", "no name twice"),
        ("bentobelt.yaml", "max_memory: 6", "max_memory"),
        ("bentobelt.yaml", "fill: 9999", "never be met"),
        ("bentobelt.yaml", "model: [", "not valid YAML"),
        ("bentobelt.yaml", "- model", "name: value"),
        ("bentobelt.yaml", "api_keys: !secret", "api_keys: in line 1 .* a tag"),
        ("bentobelt.yaml", "api_keys: !env secret", "api_keys: in line 1 .* a tag"),
        ("bentobelt.yaml", "model: !secret", "model: in line 1 .* a tag"),
        ("bentobelt.yaml", "api_keys: *secret", "not valid YAML at line 1, column 11"),
        ("bentobelt.yaml", "api_keys: !secret!x", "not valid YAML at line 1"),
        ("bentobelt.yaml", "named_keys:\n  a: secret1\n\tb: secret2", "not valid YAML at line 3, column 1"),
        ("bentobelt.yaml", "{api_keys:secret}", "did you mean api_keys"),
        ("bentobelt.yaml", "extra_models:\n- model: a\n  api_keys: secret", "line 3 .* api_keys is indented"),
        ("bentobelt.yaml", "adapters:\n  a: b\n  admin_key: secret", "admin_key is indented"),
        ("bentobelt.yaml", "extra_models: [{model: a, api_key: secret}]", "extra_models.0.api_key"),
        ("bentobelt.yaml", "fill: 3\n  - secret", "setting fill"),
        (".env", "BENTOBELT_FILL=3BENTOBELT_API_KEYS=secret", "setting fill"),
        (".env", "BENTOBELT_NAMED_KEYS=secretVjRWeJCrze8SNFZ4kA==", "named_keys: .* NAME=KEY"),
    ],
)
def test_a_mistake_is_named_in_one_line_that_shows_no_key(folder, name, text, message):
    (folder / name).write_text(text)
    with pytest.raises(StartupError, match=message) as caught:
        Settings()
    assert not re.search("\n|secret", str(caught.value))


UNSOUND = ["", "null", "~", "None", "false", "No", "0", "undefined", "${KEY}", "$KEY", "$(KEY)", "%KEY%", "<nil>", "=="]


@pytest.mark.parametrize(
    "form", ["api_keys: {}", "api_keys:\n- sound\n- {}", "admin_key: {}", "named_keys: {}", "named_keys:\n  a: {}"]
)
def test_a_key_setting_that_yields_no_sound_key_stops_the_start(folder, form):
    for value in [*UNSOUND, "&Xy9z", "#Xy9z", "!Xy9z", "[]", "{}", "''", "'{{key}}'", "a-${KEY}"]:
        (folder / "bentobelt.yaml").write_text(form.format(value))
        with pytest.raises(StartupError, match=f"{form.partition(':')[0]}|not valid YAML at line"):
            Settings()


@pytest.mark.parametrize("name", ["api_keys", "named_keys", "admin_key"])
def test_so_does_such_a_variable_or_flag(monkeypatch, name):
    for value in [*UNSOUND, " ", '""', "[]", "{}"]:
        with pytest.raises(StartupError, match=f"setting {name}"):
            Settings(**{name: value})
        monkeypatch.setenv(f"BENTOBELT_{name.upper()}", value)
        with pytest.raises(StartupError, match=f"setting {name}"):
            Settings()
        monkeypatch.delenv(f"BENTOBELT_{name.upper()}")


@pytest.mark.parametrize("key", ["!Xy9z", "&Xy9z", "#Xy9z", "*Xy9z", "$Xy9z", "q83vEjRWeJCrze8SNFZ4kA==", "nullable"])
def test_a_key_in_quotes_is_taken_as_it_is(folder, key):
    (folder / "bentobelt.yaml").write_text(f"api_keys: '{key}'\nnamed_keys: 'a={key}2'")
    assert (Settings().api_keys, Settings().named_keys["a"].key) == ([key], f"{key}2")


def test_settings_can_be_made_from_their_own_values():
    assert Settings(**Settings().model_dump()).model_dump() == Settings().model_dump()


def test_the_variables_of_a_kubernetes_service_are_no_mistake(monkeypatch):
    for name in ("SERVICE_HOST", "SERVICE_PORT", "PORT", "PORT_3000_TCP"):
        monkeypatch.setenv(f"BENTOBELT_{name}", "1")
    assert Settings().max_running == 64


def test_the_manual_lists_every_setting():
    assert set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)) == set(
        Settings.model_fields
    )


def test_every_public_name_resolves():
    assert all(getattr(bentobelt, name).__name__ == name for name in bentobelt.__all__)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "unloaded"),
    [
        ("import adaptive_batching", "bentoml torch"),
        ("import bentobelt.cli.main", "bentoml numpy pydantic"),
        ("import service", "numba torch transformers"),
    ],
)
def test_importing_one_part_loads_no_other(statement, unloaded):
    script = f"import sys; {statement}; print(*set({unloaded.split()}) & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).strip() == b""
