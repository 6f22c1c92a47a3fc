import json
import os
import shutil
from contextlib import nullcontext
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from provisioner.errors import BadInput
from provisioner.pixi.text import LOCK
from provisioner.project.project import Project
from provisioner.project.transaction import Transaction
from tests.support.cli import linux_only
from tests.support.mirror import committed_files

OLD = {"pixi.toml": b"old", LOCK: b"old lock", "gone": b"old"}
NEW = {"pixi.toml": b"new", LOCK: b"new lock", "made/deep/file": b"new"}


def project_with(root, files):
    root.mkdir(exist_ok=True)
    for name, content in files.items():
        (root / name).write_bytes(content)
    return Project(root / "pixi.toml")


def change(transaction, project):
    transaction.write("pixi.toml", b"new")
    transaction.guard(LOCK)
    project.lock.write_bytes(b"new lock")
    transaction.write("made/deep/file", b"new")
    transaction.remove("gone")


def abandoned(root):
    """What a kill just before the commit leaves."""
    project = project_with(root, OLD)
    change(Transaction(project).__enter__(), project)
    return project


class Stop(BaseException):
    pass


def stop_at(patch, number):
    calls = count()
    for name in ("replace", "unlink", "mkdir", "rmdir", "link", "fsync"):
        real = getattr(os, name)

        def stopping(*arguments, real=real, **options):
            if next(calls) >= number:
                raise Stop
            return real(*arguments, **options)

        patch.setattr(os, name, stopping)


@pytest.mark.parametrize("undoing", [False, True])
def test_stopped_at_every_change_to_the_disk_the_files_end_all_old_or_all_new(tmp_path, undoing):
    for number in count():
        root = tmp_path / str(number)
        project = abandoned(root) if undoing else project_with(root, OLD)
        try:
            # Every later change fails too, so that nothing is cleaned up: as after a kill.
            with pytest.MonkeyPatch.context() as patch:
                stop_at(patch, number)
                with nullcontext(Transaction(project)) if undoing else Transaction(project) as transaction:
                    transaction.roll_back() if undoing else change(transaction, project)
        except Stop:
            Transaction(project).roll_back()
            assert committed_files(root) in ([OLD] if undoing else [OLD, NEW]), number
        else:
            break
    assert number >= 8  # Python 3.10 has the fewest, since its pathlib holds its own references to these functions.
    assert committed_files(root) == (OLD if undoing else NEW)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from([*OLD, "made/file"]), st.none() | st.binary(max_size=3)), max_size=6))
def test_a_failure_undoes_any_changes(tmp_path_factory, changes):
    project = project_with(tmp_path_factory.mktemp("project"), OLD)
    with pytest.raises(Stop), Transaction(project) as transaction:
        for name, content in changes:
            transaction.remove(name) if content is None else transaction.write(name, content)
        raise Stop
    assert committed_files(project.root) == OLD
    assert {path.name for path in project.root.iterdir()} == set(OLD)


def test_a_manifest_and_lock_that_someone_has_since_replaced_are_kept(tmp_path):
    project = abandoned(tmp_path)
    pulled = {"pixi.toml": b"pulled", LOCK: b"pulled lock"}
    project_with(tmp_path, pulled)
    Transaction(project).roll_back()
    assert committed_files(tmp_path) == OLD | pulled


@pytest.mark.parametrize(
    "index", ["", "[1]", json.dumps({LOCK: []}), json.dumps({"identity": "1-2-3", "files": {LOCK: []}})]
)
def test_a_damaged_journal_is_dropped_and_touches_nothing(tmp_path, index):
    project = abandoned(tmp_path / "project")
    (project.state / "journal/index.json").write_text(index)
    Transaction(project).roll_back()
    assert not Transaction(project).unfinished
    assert committed_files(project.root) == NEW


@linux_only
def test_a_link_is_followed_and_a_mode_is_kept(tmp_path):
    project = project_with(tmp_path, {"real": b"old"})
    (tmp_path / "real").chmod(0o640)
    project.manifest.symlink_to("real")
    with Transaction(project) as transaction:
        transaction.write("pixi.toml", b"new")
    assert project.manifest.is_symlink()
    assert ((tmp_path / "real").read_bytes(), (tmp_path / "real").stat().st_mode & 0o777) == (b"new", 0o640)


def test_a_journal_does_not_survive_a_copy_and_does_survive_a_move(tmp_path):
    project = abandoned(tmp_path / "project")
    assert not Transaction(Project(shutil.copytree(project.root, tmp_path / "copy") / "pixi.toml")).unfinished
    moved = project.root.rename(tmp_path / "moved")
    Transaction(Project(moved / "pixi.toml")).roll_back()
    assert committed_files(moved) == OLD


@pytest.mark.parametrize("name", ["../outside", ".git/hooks/pre-commit", ".GIT/config", "sub/.git/config"])
def test_nothing_is_written_outside_or_among_gits_files(tmp_path, name):
    with pytest.raises(BadInput), Transaction(project_with(tmp_path / "project", {})) as transaction:
        transaction.write(name, b"new")
    assert [path.name for path in tmp_path.rglob("*")] == ["project"]
