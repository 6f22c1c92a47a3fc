"""`provision verify --python`, with a real Python and the outline of a torch."""

import shutil
import subprocess
import sys

import pytest

from provisioner.rendering import template_path
from provisioner.verify.ownership import read_stamps
from tests.support.cli import linux_only, provision
from tests.support.verifying import script, toolkit


@pytest.fixture
def verify(tmp_path):
    def run(*, cuda="12.9", init="", cuda_home=None, **variables):
        torch = tmp_path / "site" / "torch"
        (torch / "utils").mkdir(parents=True)
        (torch / "version.py").write_text(f"__version__ = '2.10.0+x'\ncuda = {cuda!r}\n")
        (torch / "__init__.py").write_text(f"from . import version\nfrom .version import __version__\n{init}")
        (torch / "utils" / "cpp_extension.py").write_text(f"CUDA_HOME = {cuda_home and str(cuda_home)!r}\n")
        env = {"PYTHONPATH": torch.parent, "TMPDIR": tmp_path, **variables}
        return provision("verify", "--python", sys.executable, "--json", "--offline", cwd=tmp_path, env=env, expect=1)

    return run


def test_a_python_that_is_not_there_is_bad_input(tmp_path):
    assert "was not found" in provision("verify", "--python", tmp_path / "python", expect=2).stderr


def test_outside_a_project_it_is_bad_input(tmp_path):
    assert "provision create" in provision("verify", cwd=tmp_path, expect=2).stderr


def test_a_cpu_only_torch_fails_the_first_stage_and_skips_the_rest(verify):
    ran = verify(cuda=None)
    assert ran.causes[0] == "torch-cpu-only"
    first, *rest = ran.json["stages"]
    assert (first["name"], first["status"]) == ("tools", "failed") and first["seconds"] > 0
    assert {each["status"] for each in rest} == {"skipped"}
    assert "verify.log" in ran.stderr


def test_a_torch_that_does_not_import_is_explained(verify):
    ran = verify(init="raise ImportError('libtorch_cpu.so: undefined symbol: iJIT_NotifyEvent')")
    assert ran.causes[0] == "mkl-ijit-symbol"


def test_a_torch_that_finds_no_toolkit(verify):
    assert verify().causes[0] == "cuda-toolkit-not-found"


@linux_only
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_the_toolkit_that_torch_names_is_the_one_judged(verify, tmp_path):
    ran = verify(cuda_home=toolkit(tmp_path / "cuda", "13.0.88"))
    assert ran.causes[0] == "cuda-torch-version-mismatch"


@linux_only
def test_an_nvcc_that_is_only_linked_into_a_bin_folder_points_to_its_toolkit(verify, tmp_path):
    root = toolkit(tmp_path / "cuda", "13.0.88")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").symlink_to(root / "bin" / "nvcc")
    gcc = script(tmp_path / "bin" / "gcc", "echo 12.4.0")
    assert f"set CUDA_HOME to {root}\n" in verify(cuda_home=tmp_path, CC=gcc, CXX=gcc).stderr


@linux_only
def test_a_missing_compiler_is_named(verify, tmp_path):
    assert verify(cuda_home=toolkit(tmp_path / "cuda"), CXX="no-such-g++").causes[0] == "gxx-missing"


@linux_only
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_real_compiler_leaves_a_stamp_that_is_read_back(tmp_path):
    source = tmp_path / "a.cpp"
    source.write_text('#define CUDART_VERSION 13020\n#include "stamp.h"\nconst char* f() { return STAMP("a.cpp"); }\n')
    subprocess.run(["g++", "-O2", "-c", f"-I{template_path('verify')}", source], cwd=tmp_path, check=True)
    stamp = read_stamps((tmp_path / "a.o").read_bytes())["a.cpp"]
    assert (stamp.headers, stamp.nvcc) == ((13, 2), ())
    assert subprocess.check_output(["g++", "-dumpfullversion"], text=True).startswith("{}.{}".format(*stamp.gcc))
