import gzip

import pytest

from provisioner.explain.log import MAX_BYTES
from tests.support.cli import provision
from tests.support.logs import CAPTURED


def test_a_file_is_explained_in_rustcs_shape(tmp_path):
    log = tmp_path / "my build.txt"
    log.write_text(CAPTURED["gcc-too-new.jit"], encoding="utf-16")
    lines = provision("explain", log, expect=0).stdout.splitlines()
    assert lines[0].startswith("error: gcc is too new for CUDA 11.8")
    assert lines[1].startswith("  line ")
    assert lines[-4].startswith("try: provision shell --python /opt/conda/envs/ml/bin/python")
    assert lines[-2].startswith(" or: by hand: conda install -c conda-forge gxx_linux-64=11")


def test_standard_input_and_json():
    ran = provision("explain", "-", "--json", stdin=CAPTURED["ninja-missing.jit"].encode(), expect=0)
    assert ran.causes == ["ninja-missing"]
    assert set(ran.json["findings"][0]) == {"cause", "severity", "summary", "evidence", "fix"}


def test_a_successful_build():
    ran = provision("explain", "-", "--json", stdin=CAPTURED["success.setup"].encode(), expect=0)
    assert ran.causes == []
    assert "successful build" in ran.stderr


def test_an_empty_log_is_inconclusive():
    assert provision("explain", "-", "--json", expect=0).causes == ["inconclusive"]


def test_markup_is_shown_as_text_and_terminal_codes_are_not():
    ran = provision("explain", "-", stdin=b"k.cu(3): error: [/bold] [link=x]{name} \x1b]8;;x\x07\x1b[2J", expect=0)
    assert "[/bold] [link=x]{name}" in ran.stdout
    assert "\x1b" not in ran.text


@pytest.mark.parametrize(
    ("name", "message"), [("absent", "cannot read"), (".", "cannot read"), ("log.gz", "binary"), ("huge", "128 MB")]
)
def test_what_cannot_be_read_is_bad_input(tmp_path, name, message):
    (tmp_path / "log.gz").write_bytes(gzip.compress("".join(CAPTURED.values()).encode()))
    if name == "huge":
        with (tmp_path / name).open("wb") as file:
            file.truncate(MAX_BYTES + 1)
    assert message in provision("explain", name, cwd=tmp_path, expect=2).stderr
