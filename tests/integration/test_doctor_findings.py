"""Each fault is put into a healthy stand-in machine, and must be named with the right weight."""

import shutil
import subprocess
import sys

import pytest

from provisioner.checks.diagnosis import diagnose
from provisioner.machine import cuda, gpus, programs, survey
from tests.support.cli import linux_only
from tests.support.doctor import put, rig, script

__all__ = ["rig"]
pytestmark = linux_only
SLEEP = shutil.which("sleep")


def examine(rig, timeout=60, **variables):
    environ = {name: str(value) for name, value in (rig.environ | variables).items() if value is not None}
    return diagnose(survey.survey(rig.python, environ, timeout=timeout))


def named(rig, **variables):
    return [f"{finding.severity} {finding.cause}" for finding in examine(rig, **variables)]


def test_a_healthy_machine_has_no_finding(rig):
    assert named(rig) == []


def test_no_gpu_is_no_error(rig):
    rig.no_gpu()
    assert named(rig) == ["warning no-gpu-arch-list", "warning built-without-cuda"]
    assert named(rig, TORCH_CUDA_ARCH_LIST="8.6", FORCE_CUDA=1) == []


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (":{}", "cuda-home-malformed"),
        ('"{}"', "cuda-home-malformed"),
        ("{} ", "cuda-home-malformed"),
        ("{}/bin", "cuda-home-wrong"),
        ("{}/bin/nvcc", "cuda-home-wrong"),
    ],
)
def test_a_mistyped_cuda_home_is_led_to_the_toolkit_that_it_meant(rig, value, cause):
    (finding,) = examine(rig, CUDA_HOME=value.format(rig.cuda))
    assert (finding.cause, finding.severity, finding.fix) == (cause, "error", f"export CUDA_HOME={rig.cuda}")


def test_a_removed_toolkit(rig):
    (finding,) = examine(rig, CUDA_HOME=rig.root / "gone")
    assert finding.cause == "cuda-home-wrong"
    assert finding.fix == "install a CUDA 12.4 toolkit and set CUDA_HOME to its folder"


def test_no_toolkit(rig, monkeypatch):
    monkeypatch.setattr(cuda, "_DEFAULT", str(rig.root / "usr-local-cuda"))
    assert named(rig, CUDA_HOME=None) == ["error cuda-toolkit-not-found"]


def test_a_stale_cuda_path_beats_the_right_nvcc_on_path(rig):
    first = examine(rig, CUDA_HOME="", CUDA_PATH=rig.toolkit("11.8"), PATH=f"{rig.cuda}/bin:{rig.bin}")[0]
    assert first.cause == "cuda-torch-version-mismatch"
    assert "CUDA_PATH points to it" in first.evidence
    assert first.fix == f"export CUDA_HOME={rig.cuda}"


def test_torchs_own_answer_outranks_the_variables(rig):
    rig.torch(builder=f"CUDA_HOME = {str(rig.toolkit('13.0'))!r}")
    assert named(rig) == ["error cuda-torch-version-mismatch"]


def test_an_empty_cuda_path_is_a_root_to_torch(rig):
    rig.torch(builder="import os\nCUDA_HOME = os.environ.get('CUDA_HOME') or os.environ.get('CUDA_PATH')")
    assert named(rig, CUDA_HOME=None, CUDA_PATH="", PATH=f"{rig.cuda}/bin:{rig.bin}") == ["error cuda-home-malformed"]


def test_a_mismatch_is_said_once(rig):
    rig.torch("2.10.0", "12.8")
    rig.gcc("11.4.0")
    assert named(rig, CUDA_HOME=rig.toolkit("11.8")) == ["error cuda-torch-version-mismatch"]


def test_another_minor_only_warns(rig):
    assert named(rig, CUDA_HOME=rig.toolkit("12.6")) == ["warning cuda-torch-version-mismatch"]


def test_pytorch_nvcc_behind_a_launcher(rig):
    script(rig.bin / "ccache", "")
    assert named(rig, PYTORCH_NVCC=f"ccache {rig.cuda}/bin/nvcc") == []
    assert named(rig, PYTORCH_NVCC=f"ccache {rig.toolkit('11.8')}/bin/nvcc")[0] == "error cuda-home-wrong"


def test_a_link_to_nvcc_is_no_toolkit(rig):
    (rig.bin / "nvcc").symlink_to(rig.cuda / "bin" / "nvcc")
    (finding,) = examine(rig, CUDA_HOME=None)
    assert (finding.cause, finding.fix) == ("cuda-home-wrong", f"export CUDA_HOME={rig.cuda}")


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (lambda rig: rig.torch("2.5.1+cpu", None, gpu=False), "error torch-cpu-only"),
        (lambda rig: rig.torch(cuda=None, then="version.hip = '6.2'"), "error torch-cpu-only"),
        (lambda rig: shutil.rmtree(rig.site / "torch"), "error torch-missing"),
        (lambda rig: (rig.site / "torch" / "__init__.py").unlink(), "error torch-missing"),
        (lambda rig: rig.torch(then="raise SystemExit('no')"), "error torch-import-failed"),
        (lambda rig: rig.torch(then="import os; os._exit(0)"), "error torch-import-failed"),
        (lambda rig: rig.torch(then="raise OSError('undefined symbol: iJIT_NotifyEvent')"), "error mkl-ijit-symbol"),
        (lambda rig: rig.torch(then='raise OSError("version `GLIBCXX_3.4.30\' not found")'), "error libstdcxx-too-old"),
        (
            lambda rig: rig.torch(then="raise OSError('libcudnn.so.9: cannot open shared object file')"),
            "error binary-cuda-runtime-mismatch",
        ),
        (lambda rig: rig.torch(builder="from pkg_resources import nothing"), "error setuptools-pkg-resources"),
        (
            lambda rig: (rig.use("12.1", "2.1.2"), rig.gcc("11.4.0"), rig.package("setuptools", "75.1.0")),
            "error setuptools-pkg-resources",
        ),
        (lambda rig: rig.torch(builder="command = ['ninja', '--version']"), "error ninja-version-edit"),
        (lambda rig: (rig.bin / "ninja").unlink(), "warning ninja-missing"),
        (lambda rig: script(rig.bin / "ninja", "exit 245"), "warning ninja-missing"),
        (lambda rig: script(rig.cuda / "bin" / "nvcc", "exit 127"), "error cuda-home-wrong"),
        (lambda rig: (rig.cuda / "bin" / "nvcc").chmod(0o644), "error cuda-home-wrong"),
        (lambda rig: rig.gcc("14.2.0"), "error gcc-too-new"),
        (lambda rig: rig.gcc("8.5.0"), "error gcc-too-old"),
        (lambda rig: put(rig.cuda / "include/crt/host_config.h", "#if __GNUC__ > 11\n"), "error gcc-too-new"),
        (lambda rig: rig.torch(builder="CUDA_GCC_VERSIONS = {'12.4': ((6, 0), (12, 0))}"), "error gcc-too-new"),
        (lambda rig: rig.gcc("12.3.0", glibc=41), "error glibc-too-new"),
        (
            lambda rig: (rig.use("11.5", "1.13.1"), rig.gcc("11.4.0"), rig.gpu(capability="8.6")),
            "error nvcc-gcc11-std-function",
        ),
        (lambda rig: rig.use("12.1", "2.1.2"), "error pybind11-nvcc-bug"),
        (lambda rig: [(rig.bin / each).unlink() for each in ("gcc", "c++")], "error gxx-missing"),
        (
            lambda rig: script(rig.bin / "gcc", "echo 12.3.0; echo \"fatal error: cannot execute 'cc1plus'\""),
            "error gxx-missing",
        ),
        (lambda rig: rig.gpu(driver="470.57.02", cuda="11.4"), "error driver-too-old"),
        (lambda rig: (rig.use("13.0", "2.9.1"), rig.gpu("V100", "7.0")), "error nvcc-dropped-arch"),
        (lambda rig: (rig.use("11.7", "2.0.1"), rig.gcc("11.4.0")), "error nvcc-too-old-for-gpu"),
        (lambda rig: rig.torch(gpu=False), "warning driver-unusable"),
        (lambda rig: (rig.cuda / "lib64/libcudart.so").unlink(), "error cudart-not-linkable"),
        (lambda rig: (rig.cuda / "lib64/libcuda.so").unlink(), "warning libcuda-stub-missing"),
        (lambda rig: (rig.cuda / "include/cudnn.h").unlink(), "warning cudnn-missing"),
        (
            lambda rig: put(rig.cuda / "include/cuda_runtime_api.h", "#define CUDART_VERSION 13000"),
            "error cuda-torch-version-mismatch",
        ),
        (lambda rig: rig.lock(age=90_000), "error stale-jit-lock"),
        (lambda rig: rig.lock(age=90_000, python="py27"), "warning stale-jit-lock"),
        (lambda rig: rig.lock(age=60), "warning stale-jit-lock"),
        (lambda rig: rig.package("torch_scatter", "2.1.2+pt21cu121"), "warning binary-torch-mismatch"),
        (
            lambda rig: rig.package("torchvision", "0.16.0", "Requires-Dist: torch (==2.1.0)"),
            "warning binary-torch-mismatch",
        ),
        (lambda rig: rig.package("torchaudio", "2.5.1+cu118"), "warning binary-cuda-runtime-mismatch"),
        (lambda rig: rig.package("flash_attn", "2.7.4+cu12torch2.5cxx11abiTRUE"), "warning cxx11-abi-mismatch"),
    ],
)
def test_one_fault_gives_one_finding(rig, fault, expected):
    fault(rig)
    assert named(rig) == [expected]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"TORCH_CUDA_ARCH_LIST": "8.6 8.9+PTX"}, []),
        ({"TORCH_CUDA_ARCH_LIST": "7.5+PTX"}, []),
        ({"TORCH_CUDA_ARCH_LIST": "Ampere"}, []),
        ({"TORCH_CUDA_ARCH_LIST": "8.6,8.9"}, ["error torch-too-old-for-gpu"]),
        ({"TORCH_CUDA_ARCH_LIST": "8.9;12.0"}, ["error torch-too-old-for-gpu"]),
        ({"TORCH_CUDA_ARCH_LIST": "3.5;8.9"}, ["error nvcc-dropped-arch"]),
        ({"TORCH_CUDA_ARCH_LIST": "9.0"}, ["error binary-missing-gpu-arch"]),
        ({"CC": "gcc -m64"}, ["error space-in-path"]),
        ({"CXX": "g++-9"}, ["error gxx-missing"]),
        ({"CUDNN_PATH": sys.executable}, ["error cudnn-path-wrong"]),
        ({"NVCC_APPEND_FLAGS": "-std=c++14"}, ["error cxx-standard-too-old"]),
        ({"CXXFLAGS": "-D_GLIBCXX_USE_CXX11_ABI=1"}, ["warning cxx11-abi-mismatch"]),
        ({"MAX_JOBS": "99999"}, ["warning out-of-memory"]),
        ({"PIP_NO_BUILD_ISOLATION": "1"}, ["warning build-isolation"]),
        ({"CUB_HOME": "", "CUDA_ROOT": "", "NVCC_APPEND_FLAGS": ""}, []),
    ],
)
def test_variables(rig, variables, expected):
    assert named(rig, **variables) == expected


def test_a_gpu_too_new_for_both(rig):
    rig.gpu("RTX 5090", "12.0")
    assert set(named(rig)) == {"error torch-too-old-for-gpu", "error nvcc-too-old-for-gpu"}


def test_torch_says_which_gpus_count_where_some_are_hidden(rig):
    rig.gpu("Tesla K40", "3.5")
    visible = "cuda.device_count = lambda: 1; cuda.get_device_name = str; cuda.get_device_capability = lambda _: (8, 6)"
    rig.torch(then=visible)
    assert "error nvcc-dropped-arch" in named(rig)
    assert named(rig, CUDA_VISIBLE_DEVICES=1) == []


def test_nvcc_takes_cc_and_not_cxx(rig):
    older = rig.gcc("12.3.0", ["gcc-12"])
    rig.gcc("14.2.0")
    assert named(rig, CXX=older) == ["error gcc-too-new"]
    assert named(rig, CC=older) == []
    assert named(rig, NVCC_PREPEND_FLAGS=f"-ccbin {older}") == []
    assert named(rig, NVCC_APPEND_FLAGS="-allow-unsupported-compiler") == ["warning gcc-too-new"]
    (rig.cuda / "bin" / "gcc").symlink_to(older)
    assert named(rig) == []


def test_an_installed_gcc_that_fits_is_the_fix(rig):
    for major in (8, 12, 15):
        rig.gcc(f"{major}.1.0", [f"gcc-{major}", f"g++-{major}"])
    rig.gcc("13.2.0", ["g++-13"])
    rig.gcc("14.2.0")
    assert [each.fix for each in examine(rig)] == ["export CC=gcc-12 CXX=g++-12"]


def test_clang_is_not_judged_as_gcc(rig):
    clang = script(rig.bin / "clang++", "echo 'Ubuntu clang version 18.1.3'")
    assert named(rig, CC=clang, CXX=clang) == []


def test_headers_that_torchs_own_include_are_needed(rig):
    (rig.cuda / "include" / "cusparse.h").unlink()
    assert named(rig) == ["warning cuda-dev-headers-missing"]
    put(rig.site / "torch/include/ATen/cuda/CUDAContextLight.h", "#include <cusparse.h>\n")
    (finding,) = examine(rig)
    assert finding.severity == "error"
    assert finding.fix.endswith("cuda-version=12.4 libcusparse-dev")
    shutil.rmtree(rig.cuda / "include")
    assert named(rig) == ["error cuda-dev-headers-missing"]
    (rig.cuda / "bin" / "nvcc.profile").unlink()
    assert named(rig) == ["warning cuda-dev-headers-missing"]


def test_condas_targets_layout(rig):
    include = rig.cuda / "targets" / "sbsa-linux" / "include"
    include.parent.mkdir(parents=True)
    (rig.cuda / "include").rename(include)
    assert named(rig)[0] == "error conda-cuda-targets-layout"
    assert examine(rig, CFLAGS=f"-I{include}")[0].summary.endswith("in JIT builds")
    assert named(rig, CUDA_INC_PATH=include) == []


def test_old_torch_links_only_from_lib64(rig):
    rig.gcc("11.4.0")
    rig.use("11.8", "2.0.1")
    (rig.cuda / "lib64").rename(rig.cuda / "lib")
    first = examine(rig)[0]
    assert (first.cause, first.fix) == ("cudart-not-linkable", f"export LIBRARY_PATH={rig.cuda}/lib")
    rig.torch("2.1.2", "11.8")
    assert named(rig) == []


def test_python_without_headers_or_with_crypt_h(rig):
    include = rig.root / "python-include"
    paths = f"{{**sysconfig.get_paths(), 'include': {str(include)!r}}}"
    put(rig.site / "moved.pth", f"import sysconfig; sysconfig.get_paths = {paths}.copy")
    assert named(rig) == ["error python-headers-missing"]
    put(include / "Python.h", "#include <crypt.h>")
    assert named(rig) == ["error crypt-h-missing"]
    put(rig.root / "include" / "crypt.h")
    assert named(rig) == []


def test_a_separate_cub_and_a_space(rig):
    put(rig.root / "cub" / "cub" / "cub.cuh")
    assert named(rig, CUB_HOME=rig.root / "cub") == ["warning cub-thrust-mismatch"]
    assert named(rig, CUDA_HOME=rig.toolkit("12.4", "my cuda")) == ["error space-in-path"]


def test_a_lock_is_stale_only_where_nothing_holds_it_and_torch_waits_on_it(rig):
    lock = rig.lock(age=90_000)
    with lock.open() as held, subprocess.Popen([SLEEP, "60"], stdin=held) as build:
        held.close()
        found = named(rig)
        build.kill()
    assert found == []
    rig.use("13.0", "2.14.1")
    assert named(rig) == []


def test_a_crash_keeps_what_was_known_before_it(rig):
    rig.torch(cuda="11.8", then="import ctypes; ctypes.string_at(0)")
    crash, mismatch = examine(rig)
    assert (crash.cause, crash.summary) == ("torch-import-failed", "Python was killed by SIGSEGV while importing torch")
    assert mismatch.cause == "cuda-torch-version-mismatch"


def test_hangs_are_findings(rig, monkeypatch):
    monkeypatch.setattr(programs, "TIMEOUT", 1.5)
    monkeypatch.setattr(gpus, "_TIMEOUT", 1.5)
    rig.torch(then="import time; time.sleep(600)")
    for program in (rig.cuda / "bin" / "nvcc", rig.bin / "ninja", rig.bin / "nvidia-smi"):
        script(program, f"{SLEEP} 600")
    hung = [each.summary for each in examine(rig, timeout=3) if each.cause == "probe-timeout"]
    assert hung == [
        "Python did not finish in 3 s while importing torch",
        f"{rig.cuda}/bin/nvcc hangs",
        "the NVIDIA driver does not answer, so the GPUs are unknown",
        f"{rig.bin}/ninja hangs",
    ]


def test_what_does_not_answer_is_not_judged(rig):
    shutil.rmtree(rig.site / "torch")
    put(rig.site / "torch" / "__init__.py", "print('{ noise', end='')")
    for program in (rig.cuda / "bin" / "nvcc", rig.bin / "gcc", rig.bin / "c++"):
        script(program, "echo something else")
    assert named(rig) == []
    script(rig.bin / "nvidia-smi", "echo 'Driver/library version mismatch'; exit 18")
    assert named(rig) == ["warning driver-unusable"]
