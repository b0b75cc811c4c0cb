import pytest

from bentobelt.textfiles import is_text, open_text

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def read_lines(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with open_text(tmp_path / "file") as file:
        return file.read().split("\n")


@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
@pytest.mark.parametrize("first", ["plain", "", "étude", "#一", "a"])
def test_a_file_needs_no_mark_if_it_starts_in_latin_1(tmp_path, encoding, first):
    assert read_lines(tmp_path, f"{first}\r\n你好\rend".encode(encoding)) == [first, "你好", "end"]


@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
@pytest.mark.parametrize("first", ["plain", "", "你好", "🦊"])
def test_with_a_mark_it_may_start_with_anything(tmp_path, encoding, first):
    assert read_lines(tmp_path, f"\ufeff{first}\nend".encode(encoding)) == [first, "end"]


@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
def test_invalid_bytes_spoil_only_their_own_line(tmp_path, encoding):
    content = "good\nbad \ud800 line\ngood\ncut short é".encode(encoding, "surrogatepass")[:-1]
    assert [is_text(line) for line in read_lines(tmp_path, content)] == [True, False, True, False]
