import pytest

from provisioner.text import is_utf8, plain_text, to_utf8

TEXT = "caf\xe9\r\nau lait\r\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_text_reads_as_windows_saves_it(encoding):
    data = TEXT.encode(encoding)
    assert plain_text(data) == "caf\xe9\nau lait\n"
    assert to_utf8(data) == TEXT.encode()
    assert is_utf8(data) == encoding.startswith("utf-8")


def test_a_legacy_code_page_keeps_its_bytes():
    data = TEXT.encode("cp1252")
    assert (to_utf8(data), plain_text(data), is_utf8(data)) == (data, "caf\ufffd\nau lait\n", False)


def test_utf_16_that_is_cut_short():
    assert plain_text("ab".encode("utf-16")[:-1]) == "a\ufffd"
