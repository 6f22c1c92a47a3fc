"""`run --python`, `shell --python` and `clean`, with real pixi and real venvs over generated packages."""

import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from provisioner.toolchain.variables import PAIRING
from tests.support import cli
from tests.support.existing_python import make_venv, torch_files
from tests.support.mirror import committed_files
from tests.support.packages import SITE, make_toolkit
from tests.support.trees import write_tree

pytestmark = cli.linux_only

DUMP = "import json, os, sys; print(json.dumps({**os.environ, 'prefix': sys.prefix}))"


@pytest.fixture
def venv(tmp_path):
    return make_venv(tmp_path / "my venv", "2.9.1+cu128", "12.8")


def seen(user, venv, *flags, **env):
    ran = user.provision("run", "--python", venv, *flags, "python", "-B", "-c", DUMP, cwd=user.home, env=env, expect=0)
    return ran.json, ran.stderr


def find(variables, name, file):
    return next((path for folder in variables[name].split(":") if (path := Path(folder, file)).exists()), None)


def says(variables, program):
    return subprocess.run([find(variables, "PATH", program)], capture_output=True, text=True).stdout


def toolchains(user):
    return sorted((user.home / "provision/toolchains").glob("*"))


def installed(toolchain):
    return {path.name.rsplit("-", 2)[0] for path in toolchain.glob(".pixi/envs/default/conda-meta/*.json")}


def test_a_python_gets_a_shared_toolchain_and_stays_as_it_was(user, venv, tmp_path):
    before = committed_files(venv)
    variables, told = seen(user, venv, "--gpu", "RTX 5090", CUDA_HOME="/old/cuda")
    assert "MB to download" in told
    assert (variables["prefix"], variables["TORCH_CUDA_ARCH_LIST"]) == (str(venv), "12.0")
    assert "V12.8" in says(variables, "nvcc")
    assert "12.4.0" in says(variables, "g++")
    assert find(variables, "CPATH", "cuda_runtime.h").read_text() == "12.8"
    assert find(variables, "CPATH", "cusparse.h").read_text() == "from the wheel"
    assert find(variables, "LIBRARY_PATH", "libcublas.so").resolve().name == "libcublas.so.12"
    assert Path(variables["CUDNN_HOME"], "include/cudnn.h").exists()
    assert "CONDA_PREFIX" not in variables
    (toolchain,) = toolchains(user)
    assert not installed(toolchain) & {"python", "pytorch", "cudnn", "libcublas-dev"}
    assert committed_files(venv) == before

    user.mirror.requests.clear()
    other = make_venv(tmp_path / "other", "2.10.0+cu128", "12.8")
    theirs, told = seen(user, other / "bin/python")
    assert (toolchains(user), user.mirror.requests, told) == ([toolchain], [], "")
    assert theirs["TORCH_EXTENSIONS_DIR"] != variables["TORCH_EXTENSIONS_DIR"]
    assert seen(user, other / "bin/python")[0] | {PAIRING: ""} == theirs | {PAIRING: ""}

    # The note that makes the second run fast must not outlive the torch that it was for.
    shutil.rmtree(other / SITE)
    write_tree(other / SITE, torch_files("2.7.1+cu126", "12.6", headers=False))
    assert "V12.6" in says(seen(user, other / "bin/python")[0], "nvcc")
    assert "libcusparse-dev" in installed(toolchains(user)[0])

    (user.home / "provision/mine.txt").write_text("kept")
    shown = user.provision("clean", "--json", cwd=tmp_path, expect=0).json
    assert {str(path) for path in toolchains(user)} < {entry["path"] for entry in shown["entries"]}
    assert shown["bytes"] > 0
    assert user.provision("clean", "--all", "--json", cwd=tmp_path, expect=0).json["removed"]
    assert not toolchains(user)
    assert not [path for path in user.home.glob("cache/pkgs/cuda-nvcc*") if path.is_dir()]
    assert (user.home / "provision/mine.txt").exists()
    assert "--offline" in user.provision("run", "--python", venv, "--offline", "true", cwd=tmp_path, expect=5).stderr


def test_pip_is_for_that_python_even_where_it_has_none(user, venv):
    listed = user.provision("run", "--python", venv, "pip", "debug", cwd=user.home, expect=0).stdout
    assert f"sys.executable: {venv}/bin/python" in listed


def test_a_killed_install_is_made_again_by_two_runs_at_once(user, venv):
    command = [*cli.COMMAND, "run", "--python", venv, "nvcc", "--version"]
    options = {"cwd": user.home, "env": user.variables(), "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    downloading, release = threading.Event(), threading.Event()

    def hold():
        downloading.set()
        release.wait(60)

    user.mirror.faults["/cuda-cudart-dev-"] = hold
    with subprocess.Popen(command, **options) as killed:
        assert downloading.wait(60)
        killed.kill()
    release.set()
    with subprocess.Popen(command, **options) as one, subprocess.Popen(command, **options) as two:
        assert [b"V12.8" in run.communicate()[0] for run in (one, two)] == [True, True]
    assert len(toolchains(user)) == 1


def test_the_shell_outlasts_a_startup_file_and_an_active_environment_is_only_offered(user, venv):
    offered = user.provision("run", "python", "-V", cwd=user.home, env={"VIRTUAL_ENV": venv}, expect=2)
    assert f"try: provision run --python '{venv}/bin/python' python -V" in offered.stderr
    assert not toolchains(user)

    (user.home / ".bashrc").write_text("export CUDA_HOME=/old/cuda PATH=/usr/bin:/mine:$PATH\n")
    typed = f'python -B -c "{DUMP}" > seen.json\nexit\n'.encode()
    env = {"SHELL": "bash", "HOME": user.home}
    user.provision("shell", "--python", venv, cwd=user.home, env=env, stdin=typed, expect=0)
    variables = json.loads((user.home / "seen.json").read_text())
    assert variables["prefix"] == str(venv)
    assert find(variables, "PATH", "nvcc") == Path(variables["CUDA_HOME"], "bin/nvcc")
    assert "/mine" in variables["PATH"].split(":")


def test_cuda_11_8_takes_consent_or_an_installed_toolkit(user, tmp_path):
    venv = make_venv(tmp_path / "old", "2.5.1+cu118", "11.8")
    refused = user.provision("run", "--python", venv, "true", cwd=tmp_path, expect=4)
    assert f"provision run --python {venv} --yes true" in refused.stderr
    assert not user.mirror.contacted("nvidia")

    toolkit = make_toolkit(tmp_path / "cuda", "11.8.89")
    assert seen(user, venv, "--toolkit", toolkit)[0]["CUDA_HOME"] == str(toolkit)
    assert seen(user, venv)[0]["CUDA_HOME"] == str(toolkit)
    assert not user.mirror.contacted("nvidia")

    variables = seen(user, venv, "--toolkit", "nvidia", "--yes")[0]
    assert find(variables, "CPATH", "cuda_runtime.h").read_text() == "11.8"
    assert "11.4.0" in says(variables, "g++")


@pytest.mark.parametrize(
    ("torch", "gpu", "cause"),
    [
        ({}, "8.6", "torch-missing"),
        ({"version": "2.9.1+cpu"}, "8.6", "torch-cpu-only"),
        ({"version": "2.9.1+rocm6.4", "hip": "6.4"}, "8.6", "torch-cpu-only"),
        ({"version": "2.5.1+cu124", "cuda": "12.4"}, "RTX 5090", "torch-too-old-for-gpu"),
    ],
)
def test_a_torch_that_cannot_serve_is_refused_with_the_command_for_one_that_can(reader, tmp_path, torch, gpu, cause):
    venv = make_venv(tmp_path / "venv", **torch)
    told = reader.provision("run", "--python", venv, "--gpu", gpu, "true", cwd=tmp_path, expect=4).stderr
    assert f"[{cause}]" in told
    assert "pip install" in told
    assert not reader.mirror.requests


def test_what_is_not_a_python_is_refused(reader, tmp_path):
    assert "not a Python" in reader.provision("run", "--python", "ls", sys.executable, cwd=tmp_path, expect=2).stderr


@pytest.fixture
def modules(tmp_path):
    """The variables after `module load cuda ninja`, with the machine's real gcc and no pixi."""
    toolkit = make_toolkit(tmp_path / "apps/cuda/12.8", "12.8.93")
    write_tree(tmp_path / "apps/ninja", {"ninja": "#!/bin/sh\necho 1.12\n"}).joinpath("ninja").chmod(0o755)
    (tmp_path / "bin").mkdir()
    for name in ("gcc", "g++", "as", "ld", "sh"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name, path="/usr/bin:/bin"))
    return {"PATH": f"{toolkit}/bin:{tmp_path}/apps/ninja:{tmp_path}/bin", "CPATH": f"{toolkit}/include"}


@pytest.mark.parametrize("flags", [("--toolkit=system", "--offline"), ("--toolkit=system",), ("--offline",)])
def test_the_machines_own_toolchain_takes_no_download_and_no_pixi(user, venv, modules, tmp_path, flags):
    variables, _ = seen(user, venv, "--gpu=9.0", *flags, **modules)
    assert "V12.8.93" in says(variables, "nvcc") and variables["CXX"] == f"{tmp_path}/bin/g++"
    assert find(variables, "CPATH", "cusparse.h").read_text() == "from the wheel"
    assert (toolchains(user), user.mirror.requests, list(user.home.rglob("pixi"))) == ([], [], [])


@pytest.mark.parametrize(("gone", "cause"), [("apps/ninja/ninja", "ninja-missing"), ("bin/g++", "gxx-missing")])
def test_offline_it_says_what_the_machines_own_toolchain_lacks(user, venv, modules, tmp_path, gone, cause):
    (tmp_path / gone).unlink()
    flags = ("--python", venv, "--gpu=9.0", "--toolkit=system", "--offline")
    assert f"[{cause}]" in user.provision("run", *flags, "true", cwd=user.home, env=modules, expect=4).stderr
