"""The setting `chat_template`."""

import json

import pytest

import bentobelt
from bentobelt.generation.catalog import find_models
from bentobelt.generation.template_files import anchored, read_templates

TEXT = "{% for m in messages %}\n« {{ m.content }} »\n{% endfor %}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_is_read_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "t.jinja").write_text(TEXT + "\n \n", encoding, newline=newline)
    (tmp_path / "t.JSON").write_text(json.dumps({"chat_template": TEXT}, indent=1), encoding, newline=newline)
    for setting in (TEXT, str(tmp_path / "t.jinja"), str(tmp_path / "t.JSON")):
        assert read_templates(setting) == {"default": TEXT}


def test_a_relative_path_is_good_from_any_directory_once_anchored(tmp_path, monkeypatch):
    (tmp_path / "t.jinja").write_text(TEXT, "utf-8")
    monkeypatch.chdir(tmp_path)
    assert (anchored("t.jinja"), anchored(TEXT)) == (str(tmp_path.resolve() / "t.jinja"), TEXT)


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("missing.jinja", None, "cannot read"),
        ("latin.jinja", TEXT.encode("latin-1"), "not in UTF-8"),
        ("config.json", b'{"eos_token": "x"}', "with a chat_template"),
        ("broken.jinja", b"{{ messages }}\n{% if %}", "fails at line 2"),
        ("empty.jinja", b"", "does not write a user's message"),
    ],
)
def test_an_unusable_one_stops_the_start_and_says_why(tiny, tmp_path, name, content, named):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(bentobelt.StartupError, match=f"setting chat_template: .*{named}"):
        bentobelt.LLM(tiny, chat_template=str(tmp_path / name))


def test_an_extra_model_does_not_inherit_it(tiny):
    extra = [{"model": str(tiny), "name": "b"}, {"model": str(tiny), "name": "c", "chat_template": "{{ 1 }}"}]
    _, *others = find_models(bentobelt.Settings(model=str(tiny), chat_template=TEXT, extra_models=extra))
    assert [model.own_settings["chat_template"] for model in others] == [None, "{{ 1 }}"]
