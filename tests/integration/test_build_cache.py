"""An installed or a stored build is reused only where a forced one would give the same."""

import random
import shutil
import subprocess
import sys

import pytest

from provisioner.extensions.cache import freshness
from provisioner.extensions.request import Copy, Editable, WheelDir
from provisioner.extensions.targets import parse_target
from provisioner.sources.extension import Extension, Folder
from tests.support.building import Lab, package, repository
from tests.support.cli import linux_only
from tests.support.every_input import ANSWER, CHANGES, UNRELATED, EveryInput
from tests.support.trees import write_tree

pytestmark = [linux_only, pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")]


@pytest.fixture
def lab(tmp_path, monkeypatch):
    return Lab(tmp_path, monkeypatch)


@pytest.fixture
def every(lab, monkeypatch):
    return EveryInput(lab, monkeypatch)


def is_current(lab, folder, root, *, editable=False):
    extension = Extension(source=Folder(str(folder)), editable=editable)
    return bool(freshness.current(lab.prefix, extension, lab.options(root)))


def test_each_kind_of_input_outdates_a_build_and_nothing_else_does(lab, every, monkeypatch):
    assert lab.build(every.folder, Copy(), root=every.top).status == "built"
    for name, change in UNRELATED.items():
        change(every)
        assert is_current(lab, every.folder, every.top), name
    second = shutil.copytree(every.top, lab.folder / "second", symlinks=True)
    (second / "ops/copied.h").unlink()
    assert lab.build(second / "ops", WheelDir(lab.folder / "out"), root=second).status == "stored"

    folders = (every.top, every.outside, lab.site)
    for folder in folders:
        shutil.copytree(folder, f"{folder}.before", symlinks=True)
    for name, change in CHANGES.items():
        with monkeypatch.context() as patch:
            every.setenv = patch.setenv
            change(every)
            assert not is_current(lab, every.folder, every.top), name
        for folder in folders:
            shutil.rmtree(folder)
            shutil.copytree(f"{folder}.before", folder, symlinks=True)
        assert is_current(lab, every.folder, every.top), name


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_after_any_changes_a_build_gives_what_a_forced_one_gives(lab, every, seed):
    changes = [*CHANGES.items(), *UNRELATED.items()]
    random.Random(seed).shuffle(changes)
    # The second seed builds in a copy, as --port does.
    options = {"root": every.top, "port": seed == 2}
    lab.build(every.folder, Copy(), **options)
    for name, change in changes[:: 2 * seed]:
        change(every)
        status, answer = lab.build(every.folder, Copy(), **options).status, lab.evaluate(ANSWER)
        assert status == ("current" if name in UNRELATED else "built"), name
        lab.build(every.folder, Copy(), force=True, **options)
        assert answer and answer == lab.evaluate(ANSWER), name


@pytest.mark.slow
def test_what_a_program_read_is_unknown_so_it_is_built_each_time(lab, caplog):
    caplog.set_level("INFO")
    outside = write_tree(lab.folder / "outside", {"v.h": "#define V 1"})
    files = package(top='#include "v.h"', value="V", script=f"os.system('cp {outside}/v.h .')")
    source = repository(lab.folder / "ops", files)
    lab.build(source, root=source)
    write_tree(outside, {"v.h": "#define V 2"})
    assert lab.build(source, root=source).status == "built"
    assert lab.evaluate("ops._C.value") == "2"
    assert "ops is not current: what cp read is unknown" in caplog.messages
    assert not (lab.folder / "cache/wheels").exists()

    commit = parse_target(f"git+{source.as_uri()}")
    assert lab.build(commit, recorded=True).status == "built"
    write_tree(outside, {"v.h": "#define V 3"})
    assert lab.build(commit, recorded=True).status == "built"
    assert lab.evaluate("ops._C.value") == "3"


@pytest.mark.parametrize("saved", ["m.c", "more/new.c"])
def test_a_file_saved_during_the_build_is_compiled_by_the_next(lab, saved):
    source = lab.folder / "ops"
    # ctypes reaches the file unseen, as an editor would.
    save = f"touch {source / saved}".encode()
    script = "import atexit, ctypes, glob\nglob.glob('more/*.c')\n"
    script += f"os.path.exists({str(lab.folder / 'once')!r}) and atexit.register(ctypes.pythonapi.system, {save!r})"
    write_tree(source, package(script=script) | {"more": None, "../once": ""})
    lab.build(source, root=source)
    assert not is_current(lab, source, source, editable=True)
    assert not (lab.folder / "cache/wheels").exists()


@pytest.mark.parametrize("port", [False, True])
@pytest.mark.slow
def test_a_file_that_the_build_made_and_the_user_edited_is_kept(lab, port):
    script = "import shutil\nos.path.exists('ops/settings.py') or shutil.copy('template.py', 'ops/settings.py')"
    files = package(script=script) | {"template.py": "level = 1"}
    first, second = (write_tree(lab.folder / name, files) for name in ("first", "second"))
    lab.build(first, Editable(), root=first, port=port)
    write_tree(first, {"ops/settings.py": "level = 2"})
    lab.build(first, Editable(), root=first, port=port)
    assert (first / "ops/settings.py").read_text() == "level = 2"
    assert lab.build(second, Editable(), root=second, port=port).status == "stored"
    assert (second / "ops/settings.py").read_text() == "level = 1"


@pytest.mark.slow
def test_a_binary_that_the_user_built_in_place_is_kept_and_ours_is_not(lab, caplog):
    source = write_tree(lab.folder / "ops", package())
    binary = lab.build(source, root=source).binaries[0].path
    write_tree(source, package(value="2"))
    lab.build(source, root=source)
    binary.write_bytes(b"the user's")
    lab.build(source, root=source)
    [kept] = (lab.folder / "logs/replaced").iterdir()
    assert kept.read_bytes() == b"the user's"
    assert str(kept) in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("copies", [False, True])
def test_a_file_that_windows_copies_without_opening_it_is_an_input(lab, copies):
    script = "import sys\nsys.audit('_winapi.CopyFile2', '../levels.txt', 'ops/levels.txt', 0)" * copies
    source = write_tree(lab.folder / "ops", package(script=script) | {"../levels.txt": "1"})
    lab.build(source, root=source)
    write_tree(source, {"../levels.txt": "22"})
    assert is_current(lab, source, source, editable=True) != copies


def test_a_thin_archive_cannot_be_keyed(lab):
    source = write_tree(lab.folder / "ops", package(more="extra_objects=['libf.a']") | {"f.c": "int f;"})
    subprocess.run("gcc -fPIC -c f.c && ar rcsT libf.a f.o", shell=True, cwd=source, check=True)
    lab.build(source, root=source)
    assert not is_current(lab, source, source, editable=True)


@pytest.mark.slow
def test_cython_translates_a_source_that_is_older_than_its_last_result(lab):
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "--isolated", "cython", "-d", lab.wheels], check=True
    )
    script = "from Cython.Build import cythonize\nfrom setuptools import setup\n"
    script += "setup(name='ops', packages=['ops'], ext_modules=cythonize('ops/_C.pyx'))"
    source = write_tree(lab.folder / "ops", {"new.txt": "value = 2", "setup.py": script, "ops/__init__.py": ""})
    lab.build(write_tree(source, {"ops/_C.pyx": "value = 1"}), Copy())
    (source / "new.txt").rename(source / "ops/_C.pyx")
    assert [lab.build(source, Copy()).status for _ in range(2)] == ["built", "current"]
    assert lab.evaluate("ops._C.value") == "2"


def test_nothing_that_another_release_built_is_reused(lab, monkeypatch):
    source = write_tree(lab.folder / "ops", package())
    with monkeypatch.context() as patch:
        for module in ("key", "freshness"):
            patch.setattr(f"provisioner.extensions.cache.{module}.__version__", "0.2.0")
        lab.build(source, root=source)
    assert not is_current(lab, source, source, editable=True)
    assert lab.build(source, root=source).status == "built"
