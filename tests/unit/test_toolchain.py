"""The parts of a cached toolchain that need no pixi."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from provisioner.errors import BadInput
from provisioner.machine.gpus import Driver
from provisioner.machine.python import Python, read_python
from provisioner.rules.stack import Gpu, Stack
from provisioner.toolchain.installing import _drop_run_path, keep_headers
from provisioner.toolchain.needs import dev_packages, libraries_in, named_libraries, refusals
from provisioner.toolchain.store import Toolchain, find_toolchains, toolchains_folder
from provisioner.workflows import clean, toolchain
from tests.support.cli import linux_only
from tests.support.existing_python import make_venv, torch_files
from tests.support.trees import write_tree

TORCH = Stack(platform="linux-64", torch=(2, 9, 1), torch_cuda=(12, 8), torch_origin="wheel")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PROVISION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("PROVISION_WHEELS", raising=False)
    return tmp_path / "cache"


def store(name, **changes):
    fields = {"platform": "linux-64", "source": "conda-forge", "cuda": "12.8.93", "gcc": "12.4.0", "serves": ["12.8"]}
    fields |= {"packages": ["ninja"], "downloaded": [], "programs": ["bin/nvcc"]}
    made = Toolchain(folder=toolchains_folder() / f"cuda-{name}", **fields | changes)
    write_tree(made.prefix, {"bin/nvcc": ""})
    made.save()
    return made


def test_dev_packages_are_taken_only_for_what_the_wheels_lack(tmp_path):
    write_tree(tmp_path, torch_files("2.9.1", "12.8"))
    assert dev_packages(tmp_path, (3, 12), ["cublasLt", "cudnn"], windows=False) == []
    assert dev_packages(tmp_path, (3, 8), ["nppial"], windows=False) == ["libnpp-dev", "libxcrypt"]
    assert {"libcusparse-dev", "cudnn"} < set(dev_packages(tmp_path, (3, 12), ["cudnn"], windows=True))
    assert "cudnn" not in dev_packages(tmp_path / "conda", (3, 12), [], windows=False)


def test_libraries_are_read_from_sources_or_named(tmp_path):
    sources = {"a.cu": "#include <cufftXt.h>\r\n// #include <npp.h>\r\n", "b.cpp": " # include <ATen/cudnn/Handle.h>"}
    write_tree(tmp_path, {**sources, "examples/c.cu": "#include <nvjpeg.h>"})
    assert libraries_in([tmp_path]) == {"cufft", "cudnn"}
    assert named_libraries("cuDNN, cufft") == ["cudnn", "cufft"]
    with pytest.raises(BadInput, match="cudn'"):
        named_libraries("cudn")


def test_the_smallest_toolchain_that_passes_the_rules_is_shared():
    large, small = store("a", packages=["ninja", "cudnn"]), store("b")
    store("c", gcc="15.2.0"), store("d", cuda="13.0.88", serves=["13.0"]), store("e", platform="linux-aarch64")
    (store("f").prefix / "bin/nvcc").unlink()
    assert list(find_toolchains(TORCH, [], "")) == [small, large]
    assert list(find_toolchains(TORCH, ["cudnn"], "")) == [large]
    assert not list(find_toolchains(TORCH, [], "system"))


def test_gcc_writes_no_path_of_the_toolchain_and_pixis_cache_keeps_its_copy(tmp_path):
    specs = tmp_path / "lib/gcc/x86_64-conda-linux-gnu/12.4.0/specs"
    write_tree(specs.parent, {"specs": f"%{{!static:-rpath {tmp_path}/lib}}"})
    os.link(specs, tmp_path / "cached")
    _drop_run_path(tmp_path)
    assert specs.read_text() == f"%{{!static:-rpath-link {tmp_path}/lib}}"
    assert "-rpath-link" not in (tmp_path / "cached").read_text()


@pytest.mark.parametrize("include", ["include", "include/python3.12"])
def test_only_a_pythons_headers_and_import_library_are_kept(tmp_path, include):
    write_tree(tmp_path / "all", {f"{include}/Python.h": "", "libs/python312.lib": "", "python.exe": ""})
    keep_headers(tmp_path / "all", tmp_path)
    kept = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*")}
    assert kept == {"include/Python.h", "libs/python312.lib"}


@linux_only
def test_a_python_that_may_not_change_is_refused_only_for_a_build(tmp_path, monkeypatch):
    python = read_python(make_venv(tmp_path / "venv", "2.9.1+cu128", "12.8") / "bin/python", os.environ)
    write_tree(tmp_path, {"EXTERNALLY-MANAGED": ""})
    managed = replace(python, base_prefix=python.prefix, stdlib=str(tmp_path))

    def causes(python, changes_python=True):
        return [finding.cause for finding in refusals(python, (), Driver(), changes_python=changes_python)]

    assert (causes(python), causes(managed), causes(managed, False)) == ([], ["python-externally-managed"], [])
    monkeypatch.setattr(Python, "writable", False)
    assert causes(python) == ["python-read-only"]


@linux_only
def test_a_gpu_that_torch_cannot_use_is_left_out_beside_one_that_it_can(tmp_path, monkeypatch, caplog):
    old, new = Gpu(capability=(3, 5), name="GT 710"), Gpu(capability=(8, 9), name="RTX 4090")
    monkeypatch.setattr(toolchain, "probe_driver", lambda: Driver(gpus=(old, new)))
    venv = make_venv(tmp_path / "venv", "2.9.1+cu128", "12.8")
    assert toolchain._read(str(venv), (), changes_python=False, dry_run=False)[1].gpus == (new,)
    assert "GT 710" in caplog.text


def test_clean_keeps_shared_wheels_and_downloads_that_others_use(cache, tmp_path, monkeypatch):
    packages = {f"pkgs/{name}/{file}": "x" for name in ("used", "unused") for file in ("info/index.json", "file")}
    write_tree(tmp_path, packages)
    os.link(tmp_path / "pkgs/used/file", tmp_path / "in-a-project")
    store("a", downloaded=[str(tmp_path / "pkgs" / name) for name in ("used", "unused")])
    write_tree(cache, {f"wheels/team/{'a' * 32}/{'b' * 32}/record.json": "x"})
    monkeypatch.setenv("PROVISION_WHEELS", str(cache / "wheels/team"))
    clean.remove(clean.list_kept())
    assert os.listdir(tmp_path / "pkgs") == ["used"]
    assert [(entry.path, entry.size) for entry in clean.list_kept()] == [(Path(cache, "wheels/team").resolve(), 1)]
