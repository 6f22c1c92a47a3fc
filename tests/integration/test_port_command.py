import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from provisioner.errors import BadInput
from provisioner.port import diff
from provisioner.port.copy import ported_copy
from provisioner.port.edits import Change
from provisioner.port.plan import plan_port
from provisioner.scan.tree import MAX_BYTES
from provisioner.workflows.port import port
from tests.support import stopping
from tests.support.cli import COMMAND, linux_only, provision
from tests.support.porting import LINUX
from tests.support.scanning import EXTENSION
from tests.support.trees import write_tree

OLD = "// café\n#include <vector>\n\nfloat é = FLT_MAX; AT_CHECK(x);"
NEW = "// café\n#include <vector>\n#include <cfloat>\n\nfloat é = FLT_MAX; TORCH_CHECK(x);"

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


def git(folder, *arguments, stdin=b""):
    subprocess.run(["git", *arguments], cwd=folder, input=stdin, check=True, capture_output=True)


def saved(text):
    """One text as people save it, under names that need quoting."""
    return {
        f"sub module/{encoding} {len(ending)}{ord(ending[0])} é.cu": text.replace("\n", ending).encode(encoding)
        for encoding in ("utf-8", "utf-8-sig", "latin-1", "utf-16")
        for ending in ("\n", "\r\n", "\r")
    }


def contents(root):
    files = (path for path in root.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


@needs_git
def test_git_applies_the_diff_in_a_subfolder_and_through_a_submodule(tmp_path):
    setup = {"sub module/setup.py": EXTENSION.encode()}
    root = write_tree(tmp_path / "inner", saved(OLD) | setup)
    git(tmp_path, "init")
    git(root / "sub module", "init")
    printed = subprocess.run([*COMMAND, "port", "--torch", "2.10"], cwd=root, capture_output=True, check=True)
    assert contents(root) == saved(OLD) | setup
    git(root, "apply", stdin=printed.stdout)
    assert contents(root) == saved(NEW) | setup


def test_write_and_json(tmp_path):
    files = {"setup.py": f'{EXTENSION}CUDAExtension("x", ["t.cu"])', "a.cu": OLD, "t.cu": "texture<int> t;"}
    ran = provision("port", write_tree(tmp_path, files), "--cuda", "cu129", "--write", "--json", expect=1)
    assert ran.json["edits"] == [{"file": "a.cu", "line": 4, "rule": rule} for rule in ("at-check", "include-cfloat")]
    assert [finding["summary"][:7] for finding in ran.json["findings"]] == ["t.cu:1:"]
    assert contents(tmp_path) == {name: text.encode() for name, text in (files | {"a.cu": NEW}).items()}


def test_write_is_all_or_nothing(tmp_path, monkeypatch):
    def plan_then_edit(*arguments, **options):
        plan = plan_port(*arguments, **options)
        (tmp_path / "b.cu").write_bytes(b"saved meanwhile")
        return plan

    monkeypatch.setattr("provisioner.workflows.port.plan_port", plan_then_edit)
    with pytest.raises(Exception, match=r"b\.cu"):
        port(write_tree(tmp_path, {"a.cu": OLD, "b.cu": OLD}), write=True)
    assert contents(tmp_path) == {"a.cu": OLD.encode(), "b.cu": b"saved meanwhile"}


@linux_only
@pytest.mark.parametrize("again_in", [".", "src"])
def test_a_killed_write_is_finished_by_the_next(tmp_path, again_in):
    names = [f"src/{number}.cu" for number in range(6)]
    write_tree(tmp_path, dict.fromkeys(names, OLD))
    stopped = [sys.executable, stopping.__file__, "SIGKILL", "rename 3.cu", "port", "--write"]
    assert subprocess.run(stopped, cwd=tmp_path, capture_output=True).returncode == -9
    assert (tmp_path / "src/2.cu").read_text() == NEW != (tmp_path / "src/3.cu").read_text()
    assert "unfinished" in provision("port", cwd=tmp_path / again_in, expect=0).text
    provision("port", "--write", cwd=tmp_path / again_in, expect=0)
    assert contents(tmp_path) == dict.fromkeys(names, NEW.encode())


def test_what_is_not_read_is_a_finding(tmp_path):
    write_tree(tmp_path, {"big.cu": OLD.ljust(MAX_BYTES + 1), "setup.py": "print 'Python 2'"})
    findings = provision("port", tmp_path, "--json", expect=0).json["findings"]
    assert sorted(finding["summary"].split()[0] for finding in findings) == ["big.cu", "setup.py"]


def test_a_build_that_writes_a_large_source_in_the_copy_leaves_the_users_alone(tmp_path):
    root = write_tree(tmp_path / "repo", {"generated.cpp": " " * (MAX_BYTES + 1)})
    (ported_copy(root, tmp_path / "copy", LINUX, port=True, root=root).folder / "generated.cpp").write_text("new")
    assert (root / "generated.cpp").stat().st_size == MAX_BYTES + 1


@linux_only
def test_a_link_is_not_written_through(tmp_path):
    write_tree(tmp_path, {"outside.cu": OLD, "project": None})
    (tmp_path / "project/a.cu").symlink_to("../outside.cu")
    assert not port(tmp_path / "project", write=True).port.edits


def test_a_path_that_is_no_folder(tmp_path):
    with pytest.raises(BadInput, match="does not exist"):
        port(tmp_path / "nothing")


@settings(max_examples=150)
@given(st.text("ab\n", min_size=1, max_size=30), st.lists(st.tuples(st.integers(0, 30), st.text("c\n", max_size=3))))
def test_the_blocks_of_a_diff_give_the_changed_file(text, picks):
    data, cuts = text.encode(), sorted({min(at, len(text)): new for at, new in picks}.items())
    pairs = zip(cuts[::2], cuts[1::2], strict=False)
    changes = [Change(start, start if "c" in flag else end, new.encode()) for (start, new), (end, flag) in pairs]
    lines = diff.lines_of(data)
    for block in reversed(list(diff.blocks(data, changes))):
        lines[block.first : block.stop] = block.new
    assert lines == diff.lines_of(diff.apply(data, changes))


def test_the_copy_takes_in_files_from_above_and_leaves_the_sources_alone(tmp_path):
    files = {"py/setup.py": f'{EXTENSION}CUDAExtension("x", ["../src/a.cu"])', "src/a.cu": OLD, "env/pyvenv.cfg": ""}
    files |= {"other/setup.py": f'{EXTENSION}CUDAExtension("y", ["t.cu"])', "other/t.cu": "texture<int> t;"}
    root = write_tree(tmp_path / "repo", files | {".git": None})
    before = contents(root)
    copy = ported_copy(root / "py", tmp_path / "copy", LINUX, port=True, root=root)
    assert (copy.top, copy.folder, copy.findings) == (root, tmp_path / "copy/py", [])
    assert contents(tmp_path / "copy")["src/a.cu"].decode() == NEW.replace("#include <cf", "#line 2\n#include <cf")
    assert not (tmp_path / "copy/env").exists()
    assert contents(root) == before


def test_outside_a_repository_only_what_the_build_names_is_copied(tmp_path):
    files = {"py/setup.py": 'sources = ["../src/a.cu", "../b.cu"]', "src/a.cu": "", "b.cu": "", "letters/1.txt": ""}
    home = write_tree(tmp_path / "home", files)
    ported_copy(home / "py", tmp_path / "copy", LINUX, port=True, root=home)
    assert set(contents(tmp_path / "copy")) == set(files) - {"letters/1.txt"}


@needs_git
@pytest.mark.parametrize("start", ["a/", "a/ext/", ""])
@pytest.mark.parametrize(("ending", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-16")])
def test_a_patch_comes_before_the_rules(tmp_path, start, ending, encoding):
    patch = f"--- {start}a.cu\n+++ {start}a.cu\n@@ -1,2 +1,2 @@\n AT_CHECK(x);\n-int a;\n+int b;\n"
    write_tree(tmp_path, {"ext/a.cu": "AT_CHECK(x);\nint a;\n", "p": patch.replace("\n", ending).encode(encoding)})
    git(tmp_path, "init")
    copy = ported_copy(tmp_path / "ext", tmp_path / "copy", LINUX, port=True, patches=[tmp_path / "p"], root=tmp_path)
    assert (copy.folder / "a.cu").read_text() == "TORCH_CHECK(x);\nint b;\n"
    write_tree(tmp_path, {"ext/a.cu": "int c;\n"})
    with pytest.raises(BadInput, match="does not apply"):
        ported_copy(tmp_path / "ext", tmp_path / "again", LINUX, port=False, patches=[tmp_path / "p"], root=tmp_path)
