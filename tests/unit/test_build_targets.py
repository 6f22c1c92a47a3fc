"""Targets, their sources, and what a build is given."""

import runpy
import shutil
import tarfile
import tempfile
from dataclasses import replace

import pytest

from provisioner.errors import BadInput, CheckFailed, NetworkOrDisk
from provisioner.extensions import fetch
from provisioner.extensions.backend import lacking_tools
from provisioner.extensions.fetch import without_password
from provisioner.extensions.request import build_variables
from provisioner.extensions.requirements import Installed, sort_requirements, with_extras
from provisioner.extensions.session import scratch_parent
from provisioner.extensions.targets import describe, find_source, parse_target
from provisioner.rendering import template_path
from provisioner.rules.known_packages import known_packages
from provisioner.scan.package import Package
from provisioner.sources.client import IndexClient
from provisioner.sources.extension import Archive, Extension, Folder, Git
from provisioner.sources.settings import user_indexes
from tests.support.building import git, repository
from tests.support.trees import write_tree

URL = "https://git.example/me/ops"


def pin(source, offline=False):
    return fetch.pin(source, IndexClient(user_indexes, offline=offline))


def sources_of(source, offline=False):
    return fetch.sources_of(source, IndexClient(user_indexes, offline=offline))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PROVISION_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("text", "source"),
    [
        ("flash-attn", Archive("flash-attn")),
        (" Mamba_SSM[dev] == 2.2 ", Archive("Mamba_SSM[dev]==2.2")),
        (f"{URL}/", Git(URL)),
        (f"git+{URL}.git@feature/x#egg=ops&subdirectory=a/b/", Git(f"{URL}.git", "feature/x", "a/b")),
        (f"ops @ git+{URL}@v1", Git(URL, "v1")),
        (f"{URL}/tree/main/bindings/torch", Git(URL, "main", "bindings/torch")),
        ("git@git.example:me/ops.git", Git("ssh://git@git.example/me/ops.git")),
        (f"{URL}/v1.tar.gz#sha256=ab", Archive(f"{URL}/v1.tar.gz", "ab")),
    ],
)
def test_targets(text, source):
    assert parse_target(text) == source
    assert isinstance(source, Archive) or parse_target(describe(source)) == source


@pytest.mark.parametrize(
    "text", ["", "./ops", "a\\b", "x.tar.gz", "x-1-py3-none-any.whl", "a b", "Torch", "http://h:x/r"]
)
def test_bad_targets(text):
    with pytest.raises(BadInput):
        parse_target(text)


def test_a_folder_outranks_a_package_and_an_empty_submodule_says_how_to_fetch_it(tmp_path, monkeypatch):
    files = {".git": None, ".gitmodules": "path = knn\npath = gone", "knn": None, "gone/.git": "", "ops/setup.py": ""}
    monkeypatch.chdir(write_tree(tmp_path, files))
    assert parse_target("ops") == Folder(str(tmp_path / "ops"))
    for name in ("knn", "gone"):
        with pytest.raises(BadInput) as refusal:
            find_source(tmp_path / name)
        assert refusal.value.findings[0].fix.endswith("submodule update --init --recursive")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_git_url_is_pinned_and_fetched_with_its_submodules(tmp_path):
    repository(tmp_path / "glm", {"glm.h": ""})
    origin = repository(tmp_path / "ops", {"bindings/setup.py": "first"})
    first = git(origin, "rev-parse", "HEAD")
    git(origin, "tag", "-am", "one", "v1")
    git(origin, "submodule", "add", "../glm")
    git(origin, "commit", "-qm", "second")
    source = Git(origin.as_uri(), subdirectory="bindings")
    assert pin(source).revision == git(origin, "rev-parse", "HEAD")
    assert (sources_of(source).parent / "glm/glm.h").exists()
    assert {pin(replace(source, revision=name)).revision for name in ("v1", first[:8])} == {first}
    with pytest.raises(BadInput, match="no branch or tag"):
        pin(replace(source, revision="v2"))
    with pytest.raises(BadInput) as refusal:
        sources_of(Git(source.url))
    assert refusal.value.findings[0].fix.endswith("#subdirectory=bindings")
    with pytest.raises(NetworkOrDisk, match="not cached"):
        pin(Git(URL), offline=True)


def test_a_password_is_taken_out_of_a_git_url():
    assert without_password("https://me:p%40ss@git.example:8/me/ops@x") == "https://git.example:8/me/ops@x"
    assert without_password("ssh://git@git.example/ops") == "ssh://git@git.example/ops"


def test_a_requirement_is_pinned_to_a_source_archive_and_its_hash(tmp_path, monkeypatch):
    index = write_tree(tmp_path / "index", {"ops-3.0-py3-none-any.whl": "", "ops-0.1.tar.gz": "cut short"})
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    for version in ("1.0", "2.0"):
        with tarfile.open(index / f"ops-{version}.tar.gz", "w:gz") as archive:
            archive.add(write_tree(tmp_path / version, {"setup.py": version}), f"ops-{version}")
    pinned = pin(Archive("ops"))
    assert (pinned.requirement, len(pinned.sha256)) == ("ops==2.0", 64)
    assert (sources_of(Archive("ops"), offline=True) / "setup.py").read_text() == "2.0"
    with pytest.raises(CheckFailed, match="hash"):
        sources_of(Archive("ops==1.0", "0" * 64))
    for text, why in [("ops==3.0", "no source archive"), ("other", "no such package"), ("ops==0.1", "can be read")]:
        with pytest.raises(BadInput, match=why):
            pin(Archive(text))


def installed(python=None, **versions):
    return Installed(
        versions=versions, locked=frozenset(versions), programs=frozenset({"ninja"}), markers={}, python=python
    )


@pytest.mark.parametrize(
    ("declared", "script", "versions", "lacking"),
    [
        ([], "", {"setuptools": "80"}, []),
        ([], "", {}, ["setuptools<82,>=70.1"]),
        ([], "", {"setuptools": "59"}, ["setuptools<82,>=70.1"]),
        ([], "", {"setuptools": "68"}, ["wheel"]),
        ([], "import os, pkg_resources", {"setuptools": "84"}, ["setuptools<82,>=70.1"]),
        ([], "", {"setuptools": "80", "torch": "2.1.2"}, ["setuptools<70,>=65.4", "wheel"]),
        (["setuptools>=40"], "", {"setuptools": "59"}, ["setuptools<82,>=70.1"]),
        (["setuptools>=77"], "", {"setuptools": "75"}, ["setuptools>=77"]),
        (["torch==1.0", "ninja", "numpy<2"], "  from wheel.x import y", {"setuptools": "80", "numpy": "2"}, ["wheel"]),
    ],
)
def test_build_tools_that_are_fetched(tmp_path, declared, script, versions, lacking):
    imported = Package.at(write_tree(tmp_path, {"setup.py": script})).setup_imports
    assert lacking_tools(declared, imported, installed(**versions))[0] == lacking


@pytest.mark.parametrize(("platform", "lacking"), [("win32", ["setuptools<82,>=70.1"]), ("linux", [])])
def test_on_windows_setuptools_84_is_not_used_since_it_gives_cuda_files_to_cl(platform, lacking):
    present = replace(installed(setuptools="84.2.1"), markers={"sys_platform": platform})
    assert lacking_tools([], set(), present)[0] == lacking


def test_nothing_in_the_users_python_is_upgraded(tmp_path):
    own = installed(tmp_path, torch="2.5.1+cu118", tqdm="4.0")
    wanted = sort_requirements(
        with_extras(["tqdm>=5", "ninja", "torchvision", 'x; extra == "a"', 'y; extra == "b"'], ["A"]), own
    )
    assert (wanted.for_pip, len(wanted.warnings)) == (["ninja", "x"], 2)


def test_packages_own_variables():
    activated = {"TORCH_CUDA_ARCH_LIST": "8.6;9.0+PTX", "CUDA_ARCHITECTURES": "52", "NVCC_THREADS": "2"}
    plain = build_variables(activated, Extension(source=Folder(".")), known_packages())
    assert plain["NATTEN_CUDA_ARCH"] == "8.6;9.0"
    assert (plain["CUDA_ARCHITECTURES"], plain["MAMBA_FORCE_BUILD"], plain["NVCC_THREADS"]) == ("86;90", "TRUE", "2")
    own = build_variables(
        activated, Extension(source=Folder("."), variables={"TORCH_CUDA_ARCH_LIST": "12.0"}), known_packages()
    )
    assert own["CUDA_ARCHITECTURES"] == own["CUDAARCHS"] == "120"


@pytest.mark.parametrize(
    ("wanted", "kept"),
    [
        (["8.6"], "80"),
        (["8.7", "9.0"], "87 90a ptx"),
        (["8.0+PTX"], "80 ptx"),
        (["8.0", "12.0"], "75 80 87 90a ptx"),
        (["9.1"], "75 80 87 90a ptx"),
        ([], "75 80 87 90a ptx"),
    ],
)
def test_fixed_architectures_that_nobody_asked_for_are_left_out(wanted, kept):
    def flags(names):
        codes = {name: ["-gencode", f"arch=compute_{name},code=sm_{name}"] for name in names.split()}
        codes |= {"ptx": ["-gencode=arch=compute_90,code=compute_90"]} if "ptx" in codes else {}
        return ["-O3", *(flag for code in codes.values() for flag in code)]

    trim = runpy.run_path(str(template_path("build/backend.py")))["without_unwanted_architectures"]
    assert trim(flags("75 80 87 90a ptx"), wanted) == flags(kept)


def test_an_include_folder_that_is_relative_to_setup_py_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(write_tree(tmp_path, {"src/include/a.h": "", "O2": None}))
    mend = runpy.run_path(str(template_path("build/backend.py")))["with_absolute_includes"]
    whole, others = str(tmp_path / "src" / "include"), ["-O2", "O2", "-Iabsent", "-DO2"]
    assert mend(["-Isrc/include", "-I", "src/include", *others]) == [f"-I{whole}", "-I", whole, *others]


def test_the_scratch_folder_is_ascii(tmp_path, monkeypatch):
    write_tree(tmp_path, {"José": None, "Public": None})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "José"))
    assert scratch_parent({"PUBLIC": str(tmp_path / "Public")}, windows=True) == str(tmp_path / "Public")
