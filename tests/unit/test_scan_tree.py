import os

import pytest

from provisioner.port.needs import scan
from provisioner.scan.tree import MAX_BYTES
from tests.support.cli import linux_only
from tests.support.scanning import EXTENSION, brief, needs_of
from tests.support.trees import write_tree

OLD = "AT_CHECK(x);\n"
FOUND = ["torch 1.4 or older"]
GLM = {"render.cu": "#include <glm/glm.hpp>"}


@pytest.mark.parametrize(
    "folder",
    [
        *("third_party/lib", "src/3rdParty", "vendor", "external", "extern", "deps", "csrc/cutlass"),
        *(".git", ".pixi/envs/default", ".provision", "build/temp", "cmake-build-debug", "x.egg-info", "node_modules"),
        *("docs", "examples/old", "tests", "ops/rocm", "ops/hip"),
    ],
)
def test_folders_that_are_not_the_projects_build(tmp_path, folder):
    assert needs_of(tmp_path, {f"{folder}/op.cu": OLD, f"{folder}/setup.py": 'f = ["-std=c++14"]'}) == []


@pytest.mark.parametrize("folder", ["src", "ext", "builder", "build_tools", "models/ops/src", "input", "chip"])
def test_folders_that_are(tmp_path, folder):
    assert needs_of(tmp_path, {f"{folder}/op.cu": OLD}) == FOUND


@pytest.mark.parametrize("marker", ["pyvenv.cfg", "conda-meta/history", "CMakeCache.txt"])
def test_an_environment_or_build_folder_of_any_name(tmp_path, marker):
    assert needs_of(tmp_path, {f"mine/{marker}": "", "mine/include/op.h": OLD}) == []


def test_the_name_of_the_root_does_not_matter(tmp_path):
    assert needs_of(tmp_path / "third_party" / "build", {"op.cu": OLD}) == FOUND


def test_a_submodule_counts_only_if_it_is_an_extension(tmp_path):
    files = {".gitmodules": '[submodule "a"]\r\n\tpath = parts/knn\r\n', "parts/knn/op.cu": OLD}
    assert needs_of(tmp_path, files) == []
    assert needs_of(tmp_path, {"parts/knn/setup.py": EXTENSION}) == FOUND


def test_an_extension_at_the_top_outranks_those_below(tmp_path):
    assert needs_of(tmp_path, {"extra/setup.py": EXTENSION, "extra/op.cu": OLD}) == FOUND
    assert needs_of(tmp_path, {"setup.py": EXTENSION}) == []


def test_generated_files_are_not_read(tmp_path):
    pins = "dependencies:\n  - pytorch=2.4\n"
    assert needs_of(tmp_path, {"environment.yml": pins}) == ["torch 2.4"]
    assert needs_of(tmp_path, {}, skip=["environment.yml"]) == []
    assert needs_of(tmp_path, {"environment.yml": "\ufeff# Written by provision. Do not edit.\r\n" + pins}) == []


@pytest.mark.parametrize(
    "supply",
    [
        {"third_party/glm/glm/glm.hpp": ""},
        {"include/glm/glm.hpp": ""},
        {".gitmodules": "[submodule]\n  path = third_party/glm\n", "third_party/glm": None},
        {"parts/raster/.gitmodules": "[submodule]\n  path = third_party/glm\n"},
    ],
)
def test_a_library_that_the_project_carries(tmp_path, supply):
    assert needs_of(tmp_path, GLM | supply) == []


def test_a_library_in_an_environment_is_not_carried(tmp_path):
    assert needs_of(tmp_path, GLM | {".pixi/envs/default/include/glm/glm.hpp": ""}) == ["glm"]


def test_one_need_for_each_limit_and_breaking_ones_first(tmp_path):
    dispatch = 'AT_DISPATCH_ALL_TYPES(x.type(), "f", [&] {});\n'
    files = {"requirements.txt": "torch>=2", "b.cu": dispatch * 3, "a/z.cu": dispatch, "setup.py": 'f = ["-std=c++14"]'}
    assert [(need.path, need.line, brief(need)) for need in scan(write_tree(tmp_path, files))] == [
        ("b.cu", 1, "torch 2.5 or older"),
        ("setup.py", 1, "torch 2.0 or older"),
        ("requirements.txt", 1, "torch 2 or newer"),
    ]


def test_a_need_applies_to_its_platforms(tmp_path):
    [need] = scan(write_tree(tmp_path, {"setup.py": 'f = ["/std:c++14"]'}))
    assert (need.applies_to("win-64"), need.applies_to("linux-64")) == (True, False)


def test_a_file_past_the_size_limit_is_named(tmp_path, caplog):
    assert needs_of(tmp_path, {"weights.h": OLD.ljust(MAX_BYTES + 1)}) == []
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("WARNING", "weights.h is not read: it is larger than 2 MB")
    ]
    assert needs_of(tmp_path, {"weights.h": OLD.ljust(MAX_BYTES)}) == FOUND


def test_a_header_is_found_among_any_number_of_namesakes(tmp_path):
    files = {f"external/{number}/util.h": "" for number in range(40)}
    assert needs_of(tmp_path, files | {"external/z/util.h": OLD, "a.cu": "#include <z/util.h>"}) == FOUND


def test_a_folder_that_does_not_exist_yet(tmp_path):
    assert scan(tmp_path / "new") == []


@linux_only
def test_links_pipes_and_odd_names(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "gone.cu").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.cu")
    assert needs_of(tmp_path, {os.fsdecode(b"caf\xe9.cu"): OLD, "blob.h": bytes(range(256))}) == FOUND
