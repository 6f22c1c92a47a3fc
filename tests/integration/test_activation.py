"""Activation in real shells and through real pixi, over a generated stack."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.packages import SITE, make_toolkit
from tests.support.trees import write_tree

STALE = {
    "CUDA_HOME": "/old/cuda",
    "CUDA_PATH": "/old/cuda",
    "CUDACXX": "/old/cuda/bin/nvcc",
    "CUDNN_PATH": "/old/cudnn.h",
    "CUB_HOME": "/old/cub",
    "PYTORCH_NVCC": "/old/cuda/bin/nvcc",
    "TORCH_CUDA_ARCH_LIST": "3.5;10.1",
    "NVCC_PREPEND_FLAGS": "-ccbin /old/g++ -DMINE",
}
DUMP = "import json, os; print(json.dumps(dict(os.environ)))"


@pytest.fixture
def installed(user, project):
    user.provision("install", "--no-verify", cwd=project, expect=0)
    return project


def sourced(user, project, shell, times=1, **variables):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    source = f"source .provision/activate.{'fish' if shell == 'fish' else 'sh'}; "
    command = f"{source * times} {sys.executable} -c '{DUMP}'"
    return json.loads(user.run(shell, "-c", command, cwd=project, **variables))


def assert_is_the_stacks(variables, prefix, cuda="12.9"):
    home = Path(variables["CUDA_HOME"])
    assert (home / "include/cuda_runtime.h").read_text() == cuda
    assert (home / "lib64/libcudart.so").exists()
    assert variables["CUDA_PATH"] == variables["CUDAToolkit_ROOT"] == str(home)
    assert shutil.which("nvcc", path=variables["PATH"]) == str(home / "bin/nvcc")
    for name in ("g++", "gcc", "c++", "python"):
        assert Path(shutil.which(name, path=variables["PATH"])).resolve().is_relative_to(prefix)
    for name in ("CC", "CXX", "CUDAHOSTCXX", "CUDACXX", "CUDNN_HOME", "TORCH_EXTENSIONS_DIR", "CONDA_PREFIX"):
        assert Path(variables[name]).is_relative_to(prefix), name
    assert variables["TORCH_CUDA_ARCH_LIST"] == "8.6"
    assert variables["CUDAARCHS"] == variables["TCNN_CUDA_ARCHITECTURES"] == "86"
    assert variables["FLASH_ATTN_CUDA_ARCHS"] == "80"
    assert variables["FORCE_CUDA"] == "1"
    assert str(home / "lib64/stubs") in variables["LIBRARY_PATH"].split(":")
    assert variables["NVCC_PREPEND_FLAGS"].endswith(f"-ccbin={variables['CUDAHOSTCXX']}")
    assert not [name for name, value in variables.items() if "/old/" in value]


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_a_shell_gets_the_stack_whatever_it_inherited_and_the_same_when_run_twice(user, installed, shell):
    once = sourced(user, installed, shell, **STALE)
    assert_is_the_stacks(once, installed / ".pixi/envs/default")
    assert once["CXXFLAGS"] == "-O2", "the packages' own scripts ran"
    assert once["NVCC_PREPEND_FLAGS"].startswith("-DMINE ")
    assert sourced(user, installed, shell, times=2, **STALE) == once


def test_provision_run_and_plain_pixi_run_give_the_stack(user, installed):
    (installed / "sub").mkdir()
    ours = user.provision("run", "python", "-c", DUMP, cwd=installed / "sub", env=STALE, expect=0).json
    pixis = json.loads(user.pixi("run", "python", "-c", DUMP, cwd=installed, **STALE))
    for variables in (ours, pixis):
        assert_is_the_stacks(variables, installed / ".pixi/envs/default")
    assert "CONDA_OVERRIDE_CUDA" not in ours


def test_run_passes_arguments_and_the_exit_code_as_they_are(user, installed):
    words = ["a b", "$HOME", "*", "'", '"', "", "--json", "{{ x }}", "a;b"]
    script = "import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(7)"
    assert user.provision("run", "python", "-c", script, *words, cwd=installed, expect=7).json == words
    assert "no-such-program" in user.provision("run", "no-such-program", cwd=installed, expect=2).stderr


def test_run_knows_the_manifests_tasks_and_activation(user, installed):
    with (installed / "pixi.toml").open("a") as manifest:
        manifest.write('\n[tasks]\ntest = "echo task $FORCE_CUDA"\n\n[activation.env]\nMINE = "yes"\n')
    assert user.provision("run", "test", cwd=installed, expect=0).stdout == "task 1\n"
    assert user.provision("run", "printenv", "MINE", cwd=installed, expect=0).stdout == "yes\n"


def test_a_broken_script_stops_run_and_is_named_and_healed(user, installed):
    script = installed / ".provision/portable/linux.py"
    script.write_text(f"<<<<<<< HEAD\n{script.read_text()}")
    assert user.provision("run", "echo", "ran", cwd=installed, expect=1).stdout == ""
    assert "merge conflict markers" in user.provision("check", cwd=installed, expect=1).stdout
    user.provision("update", "--no-install", cwd=installed, expect=0)
    assert user.provision("run", "echo", "ran", cwd=installed, expect=0).stdout == "ran\n"
    assert not list(installed.glob(".provision/**/*.bak"))


def test_a_clone_is_small_and_activates_with_pixi_alone_keeping_no_bytecode(user, project, tmp_path):
    files = [path for path in (project / ".provision").rglob("*") if path.is_file()]
    assert sum(len(path.read_text().splitlines()) for path in files) <= 1100
    clone = shutil.copytree(project, tmp_path / "clone", ignore=shutil.ignore_patterns(".pixi"))
    variables = user.pixi("run", "python", "-B", "-c", DUMP, cwd=clone, PYTHONPATH=None, PYTHONDONTWRITEBYTECODE=None)
    assert_is_the_stacks(json.loads(variables), clone / ".pixi/envs/default")
    assert not [*clone.glob(".provision/**/*.pyc"), *clone.glob(".pixi/envs/default/provision/**/*.pyc")]


def test_run_before_install_says_what_to_do(user, project):
    assert "provision install" in user.provision("run", "true", cwd=project, expect=4).stderr


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_provision_shell_outlasts_the_users_startup_file(user, installed, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    other = user.home / "other-project/.pixi/envs/default/bin"
    write_tree(other.parent, {"bin/python": "#!/bin/sh\n", "conda-meta/pixi": '{"manifest_path": "/other/pixi.toml"}'})
    (other / "python").chmod(0o755)
    startup = f"export CUDA_HOME=/old/cuda MINE=1 CONDA_PREFIX={other.parent} PATH={other}:$PATH\n"
    (user.home / f".{shell}rc").write_text(startup)
    typed = f"{sys.executable} -c '{DUMP}' > seen.json\nexit\n".encode()
    user.provision("shell", cwd=installed, env={"SHELL": shell, "HOME": user.home}, stdin=typed, expect=0)
    variables = json.loads((installed / "seen.json").read_text())
    assert variables["MINE"] == "1"
    assert_is_the_stacks(variables, installed / ".pixi/envs/default")


def test_the_architectures_and_ccache_can_be_overridden(user, installed):
    assert "cached-nvcc" in sourced(user, installed, "bash")["PYTORCH_NVCC"]
    variables = sourced(user, installed, "bash", PROVISION_ARCHS="sm_75, 9.0+ptx", PROVISION_CCACHE="0")
    assert (variables["TORCH_CUDA_ARCH_LIST"], variables["CUDAARCHS"]) == ("7.5;9.0+PTX", "75;90")
    assert not [value for value in variables.values() if "cached-nvcc" in value or "/ccache-" in value]
    ran = user.provision("run", "printenv", "CUDAARCHS", cwd=installed, env={"PROVISION_ARCHS": "$(id)"}, expect=0)
    assert ran.stdout == "86\n"
    assert "PROVISION_ARCHS is ignored" in ran.stderr


def test_jit_builds_with_other_nvcc_variables_do_not_share_a_folder(user, installed):
    def folder(*before, **variables):
        show = ("python", "-c", "import os; print(os.environ['TORCH_EXTENSIONS_DIR'])")
        return user.provision("run", *before, *show, cwd=installed, env=variables, expect=0).stdout

    usual = folder()
    assert len({usual, folder(NVCC_APPEND_FLAGS="-G"), folder("env", "PTXAS_FLAGS=-O0")}) == 3
    assert folder(UNRELATED="1") == usual


def test_an_editor_that_starts_python_without_activation_gets_the_stack(user, installed):
    sourced(user, installed, "bash", PROVISION_ARCHS="7.5")
    prefix = installed / ".pixi/envs/default"
    assert_is_the_stacks(json.loads(user.run(prefix / "bin/python", "-c", DUMP, cwd="/", **STALE)), prefix)
    (prefix / SITE / "torch/__init__.py").touch()
    direct = user.provision("run", "--python", prefix, "python", "-c", DUMP, cwd="/", env=STALE, expect=0).json
    assert_is_the_stacks(direct, prefix)
    assert not (user.home / "provision/toolchains").exists()
    script = "TORCH_CUDA_ARCH_LIST=9.0 python -c 'import os; print(os.environ[\"TORCH_CUDA_ARCH_LIST\"])'"
    assert user.provision("run", "bash", "-c", script, cwd=installed, expect=0).stdout == "9.0\n"


def test_a_path_with_spaces_puts_the_environment_elsewhere(user, tmp_path):
    project = tmp_path / "My Project's (new) $x"
    user.provision("create", project, "--cuda", "12.9", "--gpu", "8.6", "--no-verify", cwd=tmp_path, expect=0)
    through_pixi = json.loads(user.pixi("run", "python", "-c", DUMP, cwd=project))
    prefix = Path(through_pixi["CONDA_PREFIX"])
    assert " " not in str(prefix)
    for variables in (through_pixi, sourced(user, project, "bash"), sourced(user, project, "fish")):
        assert_is_the_stacks(variables, prefix)
    user.run("git", "init", "-q", cwd=project)
    assert ".pixi" not in user.run("git", "status", "--porcelain", cwd=project)


def test_the_jit_cache_changes_with_the_stack(user, installed):
    before = sourced(user, installed, "bash")["TORCH_EXTENSIONS_DIR"]
    user.provision("update", "--cuda", "12.6", "--no-verify", cwd=installed, expect=0)
    after = sourced(user, installed, "bash")
    assert after["TORCH_EXTENSIONS_DIR"] != before
    assert_is_the_stacks(after, installed / ".pixi/envs/default", "12.6")


def test_a_cluster_modules_search_paths_lose_their_toolkit_and_keep_the_rest(user, installed, tmp_path):
    other = make_toolkit(tmp_path / "module", "11.8.89")
    inherited = {
        "CPATH": f"{other}/include:/mine",
        "CPLUS_INCLUDE_PATH": f"{other}/include",
        "LIBRARY_PATH": f"{other}/lib64",
    }
    variables = sourced(user, installed, "bash", **inherited)
    assert not [name for name in inherited if str(other) in variables[name]]
    assert variables["CPATH"].endswith(":/mine")
    assert sourced(user, installed, "bash", times=2, **inherited) == variables


def test_torchs_cmake_files_can_find_nvtoolsext(user, installed):
    library = installed / ".pixi/envs/default/lib/libnvToolsExt.so.1"
    library.touch()
    assert Path(sourced(user, installed, "bash")["CMAKE_LIBRARY_PATH"], "libnvToolsExt.so").samefile(library)


def test_the_labels_layout(user, folder):
    user.provision("create", "--cuda", "11.8", "--gpu", "8.6", "--yes", "--no-verify", cwd=folder, expect=0)
    assert_is_the_stacks(sourced(user, folder, "bash", **STALE), folder / ".pixi/envs/default", "11.8")


def test_each_machine_finds_its_own_installed_toolkit(user, folder, tmp_path):
    mine = make_toolkit(tmp_path / "somewhere", "11.8.89")
    user.provision("create", "--toolkit", mine, "--no-verify", cwd=folder, expect=0)
    assert sourced(user, folder, "bash", **STALE)["CUDA_HOME"] == str(mine)

    shutil.rmtree(folder / ".pixi")
    refused = user.provision("install", "--no-verify", "--json", cwd=folder, expect=4)
    assert refused.causes == ["cuda-toolkit-not-found"]
    assert "CUDA Toolkit 11.8" in refused.stderr
    assert not (folder / ".pixi/envs").exists()

    theirs, other = make_toolkit(tmp_path / "a b", "11.8.89"), make_toolkit(tmp_path / "cuda-11.8", "12.1.105")
    found = {"CUDA_HOME": other, "CUDA_PATH_V11_8": theirs}
    user.provision("install", "--no-verify", cwd=folder, env=found, expect=0)
    home = sourced(user, folder, "bash")["CUDA_HOME"]
    assert " " not in home
    assert Path(home, "bin/nvcc").resolve() == theirs / "bin/nvcc"

    shutil.rmtree(theirs)
    gone = user.provision("run", "printenv", "CUDA_HOME", cwd=folder, env={"CUDA_HOME": other}, expect=0)
    assert "no CUDA 11.8 toolkit" in gone.stderr
    assert not Path(gone.stdout.strip()).exists()
    assert sourced(user, folder, "bash")["PROVISION_CAUSE"] == "cuda-toolkit-not-found"
