"""Files that are too short or too odd for a statistical guess."""

import pytest

from splitserve.text_file import is_garbled, open_text

TEXTS = [
    "a: b",
    "name: ÀÉÎÕÜ",
    "api-key: x\x07\n",
    "a: ¯\\_(ツ)_/¯",
    "# coding: cp1252\né",
    "{" + "你好" * 5000,
]


def read(tmp_path, content):
    (tmp_path / "t").write_bytes(content)
    with open_text(str(tmp_path / "t")) as file:
        return file.read()


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
)
def test_text_comes_back_as_it_was_saved(tmp_path, encoding):
    for text in ("", "a", *TEXTS):
        assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize(("encoding", "errors"), [("utf-8", "surrogateescape"), ("utf-16", "surrogatepass")])
def test_what_does_not_decode_spoils_only_its_line(tmp_path, encoding, errors):
    before, bad, after = read(tmp_path, "é\ncaf\udce9\né".encode(encoding, errors)).split("\n")
    assert (before, after, is_garbled(before), is_garbled(bad)) == ("é", "é", False, True)
