"""The one build path, from sources to an import."""

import shutil
import subprocess
import tarfile
import zipfile
from types import SimpleNamespace

import pytest

from provisioner.errors import AlreadyReported, CheckFailed
from provisioner.extensions.cache.freshness import current
from provisioner.extensions.request import Copy, Editable, WheelDir
from provisioner.extensions.targets import parse_target
from provisioner.scan.package import Package
from provisioner.sources.extension import Extension, Folder
from provisioner.workflows.extensions import BuildPlan, build_extensions
from tests.support.building import Lab, package
from tests.support.cli import linux_only
from tests.support.trees import write_tree

pytestmark = [linux_only, pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")]


@pytest.fixture
def lab(tmp_path, monkeypatch):
    return Lab(tmp_path, monkeypatch)


@pytest.fixture
def own(tmp_path, monkeypatch):
    return Lab(tmp_path, monkeypatch, own=True)


def test_an_editable_build_is_current_until_an_input_changes_and_a_second_checkout_copies_it(lab, monkeypatch, caplog):
    caplog.set_level("INFO")
    script = "open('ops/version.py', 'w').write('')\nos.getenv('OPS' + '_FAST')\nprint('https://me:hunter2@example.invalid/')"
    script += "\nos.path.exists('FAST')"
    script += "\nos.path.lexists('ops/configs') or os.symlink(os.path.abspath('configs'), 'ops/configs')"
    files = package(top='#include "shared.h"', value="SHARED", script=script, more="include_dirs=['../common']")
    files = {f"ops/{name}": text for name, text in files.items()} | {"common/shared.h": "#define SHARED 7"}
    files["ops/configs/a.yaml"] = ""
    first, second = (write_tree(lab.folder / name, files) for name in ("my 100% [own] é", "second"))
    built = lab.build(first / "ops", root=first)
    assert (built.status, built.editable, built.binaries[0].path.parent) == ("built", True, first / "ops/ops")
    assert any(message.startswith("  [1] m.c (0:") for message in caplog.messages)
    assert "https://***@example.invalid" in built.log.read_text()
    assert not list(first.rglob("*.egg-info"))

    def is_current():
        return bool(current(lab.prefix, Extension(source=Folder("ops")), lab.options(first)))

    write_tree(first, {"ops/ops/__init__.py": "word = 'edited'", "ops/notes.txt": "", "common/unused.h": ""})
    # The folder ops/ in the top folder would be an empty namespace package.
    assert lab.evaluate("ops.word, ops._C.value", cwd=first) == "edited 7"
    assert is_current()
    assert lab.build(first / "ops", root=first).status == "current"
    for name in ("common/shared.h", "ops/m.c", "ops/shared.h", "ops/FAST", "ops/setup.py", built.binaries[0].path):
        file = first / name
        before = file.read_bytes() if file.exists() else None
        file.write_bytes(b"other")
        assert not is_current(), name
        file.unlink() if before is None else file.write_bytes(before)
    with monkeypatch.context() as patch:
        patch.setenv("OPS_FAST", "1")
        assert not is_current()
    assert is_current()

    shutil.rmtree(first)
    assert lab.build(second / "ops", root=second).status == "stored"
    assert lab.evaluate("ops.word, ops._C.value", cwd=second) == "first 7"
    assert (second / "ops/ops/version.py").exists()
    assert (second / "ops/ops/configs").resolve() == second / "ops/configs"
    write_tree(second, {"ops/ops/added.py": ""})
    assert lab.build(second / "ops", WheelDir(lab.folder / "out"), root=second).status == "built"


def test_the_users_python_gets_only_what_it_lacks_and_keeps_the_old_version_after_a_failure(own, caplog):
    caplog.set_level("INFO")
    for offered in [("torch", "9.0"), ("helper", "1.0", "torch"), ("tool", "1.0")]:
        own.offer(*offered)
    files = package(
        requires=["torch>=9", "helper"], script="import tool", more="runtime_library_dirs=[os.sys.prefix + '/lib']"
    )
    source = write_tree(own.folder / "ops-0.0.0", files | {"pyproject.toml": "[build-system]\nrequires = ['tool']"})
    with tarfile.open(own.wheels / "ops-0.0.0.tar.gz", "w:gz") as archive:
        archive.add(source, source.name)
    built = own.build(parse_target("ops"))
    assert own.installed() == ["helper-1.0", "ops-0.0.0", "torch-2.5.1"]
    assert "installing what ops requires: helper==1.0" in caplog.messages
    assert [warning.cause for warning in own.warnings] == ["requirement-unmet"]
    assert f"{own.prefix}/lib".encode() + b"\0" not in built.binaries[0].path.read_bytes()

    write_tree(source, package(value="({ extern int absent(void); absent(); })"))
    with pytest.raises(CheckFailed) as failure:
        own.build(source, Copy())
    assert "undefined symbol: absent" in failure.value.findings[0].evidence
    assert "the library that defines absent" in failure.value.findings[0].fix
    assert own.evaluate("ops._C.value") == "1"


def test_a_dependency_cannot_bring_another_torch(lab):
    lab.offer("torch", "9.0")
    lab.offer("greedy", "1.0", "torch>=9")
    source = write_tree(lab.folder / "ops", {"pyproject.toml": "[build-system]\nrequires = ['greedy']"})
    with pytest.raises(CheckFailed, match="packages that the lock holds") as failure:
        lab.build(source)
    assert "torch>=9" in failure.value.findings[0].evidence
    assert lab.installed() == ["torch-2.5.1"]


def test_one_failure_does_not_stop_the_others_and_a_copy_imports_beside_its_sources(lab):
    broken = {".gitmodules": "path = deps/tiny", "deps/tiny": None} | package(top="#include <tiny/tiny.h>")
    write_tree(lab.folder / "top/broken", broken)
    top = write_tree(lab.folder / "top", package())
    extensions = [Extension(source=Folder(path), editable=False) for path in ("broken", ".")]
    outcomes = []
    reporter = SimpleNamespace(findings=lab.warnings.extend, built=lambda _, outcome, log: outcomes.append(outcome))
    plan = BuildPlan(extensions=extensions, options=lab.options(top), activate=lambda _: lab.environment)
    with pytest.raises(AlreadyReported):
        build_extensions(plan, reporter)
    failure, built = outcomes
    first = failure.findings[0]
    assert (first.cause, first.severity) == ("submodule-missing", "error")
    assert "tiny/tiny.h" in first.evidence
    assert built.binaries[0].path.is_relative_to(lab.site)
    assert lab.evaluate("ops._C.value", cwd=top) == "1"


def test_a_patched_copy_is_built_and_the_sources_stay_editable_and_are_named_in_errors(lab):
    files = package(top='#include "value.h"', value="VALUE") | {"value.h": "#define VALUE absent\n"}
    top = write_tree(lab.folder / "top", {f"ops/{name}": text for name, text in files.items()})
    patch = "--- a/value.h\n+++ b/value.h\n@@ -1 +1 @@\n-#define VALUE absent\n+#define VALUE %s\n"
    write_tree(top, {"bad.patch": patch % "wrong", "good.patch": patch % 5})
    with pytest.raises(CheckFailed) as failure:
        lab.build(top / "ops", root=top, patches=("bad.patch",), port=True)
    assert "value.h:1" in failure.value.findings[0].evidence
    assert "/copies/" not in (lab.folder / "logs/build-ops.log").read_text()
    assert lab.build(top / "ops", root=top, patches=("good.patch",), port=True).editable
    write_tree(top, {"ops/ops/__init__.py": "word = 'edited'"})
    assert lab.evaluate("ops.word, ops._C.value") == "edited 5"
    assert (top / "ops/value.h").read_text() == files["value.h"]
    extension = Extension(source=Folder("ops"), patches=("good.patch",))
    assert current(lab.prefix, extension, lab.options(top, port=True))
    assert not current(lab.prefix, extension, lab.options(top))
    write_tree(top, {"good.patch": patch % 6, "ops/ops/__init__.py": "import einops"})
    assert not current(lab.prefix, extension, lab.options(top, port=True))
    write_tree(top, {"good.patch": patch % 5})
    shutil.rmtree(lab.prefix / "provision")
    with pytest.raises(CheckFailed, match="import") as failure:
        lab.build(top / "ops", root=top, patches=("good.patch",), port=True, recorded=True)
    assert failure.value.findings[0].fix == "provision add --pypi einops"


def test_what_a_build_script_runs_itself_cannot_be_keyed(lab, caplog):
    caplog.set_level("INFO")
    script = "import platform\nplatform.processor()\nos.system('cc --version')\nos.system('gcc -E m.c')"
    source = write_tree(
        lab.folder / "ops", {"setup.py": f"import os, setuptools\n{script}\nsetuptools.setup(name='ops')"}
    )
    assert lab.build(source, WheelDir(lab.folder / "out")).wheel.path.exists()
    assert "ops is not stored: what gcc read is unknown" in caplog.messages


@pytest.mark.parametrize("to", [Copy(), Editable()])
@pytest.mark.parametrize(
    "broken",
    [
        "undefined_name",
        *(pytest.param(text, marks=pytest.mark.slow) for text in ("import absent_module", "import os; os.abort()")),
    ],
)
def test_a_new_version_that_does_not_import_leaves_the_old_one(own, to, broken):
    old = write_tree(own.folder / "old", package())
    own.build(old, to)
    files = package(value="2") | {"ops/__init__.py": broken, "ops/added.py": ""}
    new = write_tree(own.folder / "new", files | {"setup.cfg": "[metadata]\nversion = 2.0"})
    with pytest.raises(CheckFailed, match="the installed version stays"):
        own.build(new, to, dependencies=False)
    assert own.evaluate("ops._C.value, ops.word") == "1 first"
    assert own.installed() == ["ops-0.0.0", "torch-2.5.1"]
    assert not [*new.rglob("*.so"), *own.site.glob("ops/added.py")]


def test_a_first_version_that_does_not_import_fails_unless_it_only_wants_a_gpu(own):
    source = write_tree(own.folder / "ops", package() | {"ops/__init__.py": "import absent_module"})
    with pytest.raises(CheckFailed, match="importing it fails"):
        own.build(source, Copy())
    assert own.build(source, Copy(), dependencies=False).status == "stored"
    write_tree(source, {"ops/__init__.py": "raise RuntimeError('Found no NVIDIA driver on your system')"})
    own.build(source, Copy())
    assert [(warning.cause, warning.severity) for warning in own.warnings] == [("import-failed", "warning")] * 2


KERNEL = {"vendor/lib/kernel.cu": "__global__ void k() {}"}


@pytest.mark.parametrize(
    ("files", "fix"),
    [
        (package(script="os.getenv('OPS_KEEP_CUDA')") | KERNEL, "that the build script reads: OPS_KEEP_CUDA"),
        (package() | KERNEL | {"CMakeLists.txt": 'option(OPS_CUDA "use it" OFF)'}, "CMAKE_ARGS=-DOPS_CUDA=ON"),
    ],
)
def test_kernels_that_were_left_out_fail_the_build(own, files, fix):
    with pytest.raises(CheckFailed) as failure:
        own.build(write_tree(own.folder / "ops", files), Copy())
    assert failure.value.findings[0].cause == "built-without-cuda"
    assert fix in failure.value.findings[0].fix
    assert own.installed() == ["torch-2.5.1"]


def test_a_release_that_its_makers_publish_without_kernels_is_no_failure(own):
    own.build(
        write_tree(own.folder / "old", package(name="mmcv", module="mmcv._C") | KERNEL), WheelDir(own.folder / "out")
    )
    assert ("built-without-cuda", "warning") in [(warning.cause, warning.severity) for warning in own.warnings]


def test_kernels_that_are_compiled_on_first_use_or_belong_to_another_package_are_no_failure(own):
    jit = {"ops/later.py": "from torch.utils.cpp_extension import load"}
    own.build(write_tree(own.folder / "jit", package() | KERNEL | jit), WheelDir(own.folder / "out"))
    assert [warning.severity for warning in own.warnings] == ["warning"]
    inner = {"vendor/lib/setup.py": ""}
    own.build(write_tree(own.folder / "outer", package() | KERNEL | inner), WheelDir(own.folder / "out"))
    assert len(own.warnings) == 1


@pytest.mark.parametrize(
    "files",
    [
        {"setup.py": "from setuptools import setup\nsetup(name='ops', setup_requires=['tool'])"},
        {"setup.py": "from setuptools import setup\nsetup(**{'name': 'ops', 'setup_' + 'requires': ['tool']})"},
        {"setup.py": "setup(name='ops')", "setup.cfg": "[options]\nsetup_requires = tool"},
    ],
)
def test_setuptools_is_asked_for_its_tools_wherever_it_may_have_some(tmp_path, files):
    assert Package.at(write_tree(tmp_path / "with", files)).has_setup_requires
    assert not Package.at(write_tree(tmp_path / "without", package())).has_setup_requires


def test_a_tool_that_the_backend_asks_for_is_fetched(own):
    own.offer("tool", "1.0")
    backend = """
from setuptools import build_meta
def get_requires_for_build_wheel(config_settings=None):
    return ["tool"]
def build_wheel(*arguments):
    import tool
    return build_meta.build_wheel(*arguments)
"""
    system = "[build-system]\nrequires = []\nbuild-backend = 'own'\nbackend-path = ['.']"
    own.build(write_tree(own.folder / "ops", package() | {"own.py": backend, "pyproject.toml": system}), Copy())
    assert own.installed() == ["ops-0.0.0", "torch-2.5.1"]


def test_a_versioned_library_loses_this_machines_folders_and_the_users_copy_stays(lab):
    files = package() | {"setup.cfg": "[options.package_data]\nops = lib*", "empty.c": ""}
    source = write_tree(lab.folder / "ops", files)
    library = source / "ops/libfoo.so.1"
    subprocess.run(["gcc", "-shared", source / "empty.c", f"-Wl,-rpath,{lab.prefix}/lib", "-o", library], check=True)
    before = library.read_bytes()
    with zipfile.ZipFile(lab.build(source, WheelDir(lab.folder / "out")).wheel.path) as wheel:
        assert str(lab.prefix).encode() not in wheel.read("ops/libfoo.so.1")
    assert lab.build(source).editable
    assert library.read_bytes() == before


def test_a_library_of_operators_is_left_to_its_package(lab):
    """As in torch-scatter, which loads one of two libraries that may not share a process."""
    once = '#include <stdlib.h>\n__attribute__((constructor)) void f(void) { if (getenv("TAKEN")) abort(); }'
    setup = (
        "from setuptools import *\nsetup(name='ops', packages=['ops'], ext_modules=[Extension('ops._cpu', ['m.c'])])"
    )
    files = {"setup.py": setup, "m.c": once, "ops/__init__.py": "import os\nos.environ['TAKEN'] = '1'"}
    assert lab.build(write_tree(lab.folder / "top", files)).status == "built"


@pytest.mark.parametrize("port", [False, True])
def test_a_setup_script_inside_its_package_runs_from_the_folder_above(lab, port):
    script = (
        "from helper import WORD\nwith open('./ops/VERSION') as f:\n open('ops/made.py', 'w').write(WORD + f.read())"
    )
    files = package(script=script) | {"README.md": "", "ops/VERSION": "2", "ops/helper.py": "WORD = 'word = '"}
    files |= {"ops/setup.py": files.pop("setup.py"), "ops/__init__.py": "from .made import word"}
    top = write_tree(lab.folder / "top", files)
    assert lab.build(top / "ops", root=top, port=port).editable
    assert lab.evaluate("ops.word, ops._C.value", cwd=top) == "2 1" and not list(top.rglob("*.egg-info"))
