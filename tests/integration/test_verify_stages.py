"""The order, the verdicts and the clean-up of the stages. Real compilers are in tests/slow/test_verify.py."""

import tempfile
from dataclasses import replace

import psutil
import pytest

from provisioner.cli import output
from provisioner.cli.terminal import Terminal
from provisioner.machine.gpus import Driver
from provisioner.verify import builds, stages
from provisioner.workflows.install import run_stages, skip_stages
from tests.support.cli import linux_only
from tests.support.verifying import H100, LOCKED, RTX_3060, SUMS, StandIn, script, toolkit

pytestmark = linux_only

WRONG_SUMS = SUMS.replace(" 10 ", " 11 ")


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """Where the stages make their folder."""
    (tmp_path / "temporary files").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary files"))
    return tmp_path / "temporary files"


@pytest.fixture
def stack(tmp_path, kept, monkeypatch):
    monkeypatch.setattr(builds, "probe_driver", Driver)
    return StandIn(tmp_path)


def test_without_a_gpu_it_is_compiled_not_run_and_nothing_is_left(stack, kept):
    verified = stack.verify_environment()
    assert verified.statuses == {"tools": "passed", "kernel": "passed", "extension": "passed", "gpu": "skipped"}
    assert verified.stages[-1].outcome.detail.startswith("compiled, not run")
    assert not verified.findings and not verified.warnings
    assert not list(kept.iterdir())


def test_only_the_bare_kernel_is_built_for_every_architecture_and_nothing_is_cached(stack):
    verified = stack.verify_environment(full=True, gpus=[RTX_3060], TORCH_CUDA_ARCH_LIST="7.5;8.6;9.0+PTX")
    assert (verified.statuses["gpu"], verified.statuses["jit"]) == ("passed", "passed")
    calls = stack.calls.read_text()
    assert all(f"code={each} " in calls for each in ("sm_75", "sm_86", "sm_90", "compute_90"))
    assert '"architecture": "8.6"' in calls
    assert "with_jit.py 0 archs=8.6\n" in calls
    assert "CCACHE_DISABLE=1" in calls


def test_a_missing_cmake_is_skipped_with_its_reason(stack):
    cmake = stack.verify_environment(full=True).stages[4]
    assert (cmake.name, cmake.outcome.status, cmake.outcome.detail) == ("cmake", "skipped", "CMake is not installed")


@pytest.mark.parametrize("name", ["CC", "CXX", "CUDAHOSTCXX"])
def test_a_compiler_from_outside_fails_even_at_the_same_version(stack, tmp_path, name):
    verified = stack.verify_environment(**{name: script(tmp_path / "usr" / "g++", "echo 12.4.0")})
    assert verified.statuses == {"tools": "failed", "kernel": "skipped", "extension": "skipped", "gpu": "skipped"}
    assert verified.findings[0].summary == f"{name} is not the stack's own"


def test_a_host_compiler_slipped_into_nvccs_flags_fails(stack, tmp_path):
    verified = stack.verify_environment(NVCC_APPEND_FLAGS=f"-ccbin {script(tmp_path / 'usr' / 'g++', 'echo 12.4.0')}")
    assert verified.findings[0].summary == "the host compiler that NVCC_APPEND_FLAGS gives nvcc is not the stack's own"


@pytest.mark.parametrize("name", ["PATH", "CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT", "CUDACXX", "PYTORCH_NVCC"])
def test_every_way_to_another_nvcc_fails(stack, tmp_path, name):
    other = toolkit(tmp_path / "other")
    values = {"PATH": f"{other}/bin:{stack.path}", "CUDACXX": other / "bin/nvcc"}
    values["PYTORCH_NVCC"] = f"/usr/bin/ccache {other}/bin/nvcc"
    verified = stack.verify_environment(**{name: values.get(name, other)})
    assert (verified.statuses["tools"], verified.findings[0].cause) == ("failed", "cuda-home-wrong")
    assert str(other) in verified.findings[0].evidence


@pytest.mark.parametrize(("version", "status"), [("12.9.86", "passed"), ("12.8.93", "failed")])
def test_an_installed_toolkit_may_lie_outside_but_has_to_be_the_locked_version(stack, tmp_path, version, status):
    root = toolkit(tmp_path / "cuda", version)
    verified = stack.verify_environment(system_toolkit=True, CUDA_HOME=root, PATH=f"{root}/bin:{stack.path}")
    assert verified.statuses["tools"] == status


@pytest.mark.parametrize(
    ("changes", "stage", "cause", "words"),
    [
        ({"PROVISION_PROBLEM": "none fits", "PROVISION_CAUSE": "msvc-missing"}, "tools", "msvc-missing", "none fits"),
        ({"PROVISION_PROBLEM": "no MSVC toolset fits"}, "tools", "activation-failed", "no MSVC toolset fits"),
        ({"CUDA_HOME": "/nowhere"}, "tools", "cuda-home-wrong", "/nowhere"),
        ({"torch": {"cuda": ""}}, "tools", "torch-cpu-only", "CPU-only"),
        ({"torch": {"version": "2.9.1"}}, "tools", "wrong-tool", "torch is 2.9.1, and the lock has 2.10.0"),
        ({"torch": {"folder": "/home/a/.local/torch"}}, "tools", "wrong-tool", "/home/a/.local/torch"),
        ({"FAKE_GCC": "13.1.0"}, "tools", "wrong-tool", "gcc is 13.1.0, and the lock has 12.4"),
        ({"FAKE_GCC": "15.1.0", "locked": replace(LOCKED, gcc=(15,))}, "tools", "gcc-too-new", "gcc 14 or older"),
        ({"FAKE_CUDART": "12080"}, "kernel", "cuda-home-wrong", "the headers of CUDA 12.8, not 12.9"),
        ({"FAKE_SCAN": "nvcc=13.0.88"}, "extension", "cuda-home-wrong", "nvcc 13.0.88, not 12.9.86"),
        ({"FAKE_SCAN": "torch=2.10"}, "extension", "built-without-cuda", "scan.cu"),
        ({"FAKE_MODULE": "cudnn=8.9"}, "extension", "cudnn-path-wrong", "cuDNN 8.9, not 9.10"),
        ({"FAKE_SETUPTOOLS": "exit 0"}, "extension", "built-without-cuda", "no code from"),
        ({"gpus": [H100], "FAKE_KERNEL_SUMS": WRONG_SUMS}, "gpu", "wrong-result", "value 3 is 11, not 10"),
        ({"gpus": [H100], "FAKE_EXTENSION_SUMS": "nothing"}, "gpu", "wrong-result", "0 values, not 64"),
        ({"gpus": [H100], "FAKE_JIT_SUMS": WRONG_SUMS}, "jit", "wrong-result", "the JIT extension"),
        ({"gpus": [RTX_3060]}, "gpu", "binary-missing-gpu-arch", "8.6, and the architecture list is 9.0"),
        ({"gpus": [H100], "driver_cuda": 11080}, "gpu", "driver-too-old", "cannot run CUDA 12.9"),
    ],
)
def test_each_fault_fails_its_stage_and_skips_the_rest(stack, changes, stage, cause, words):
    verified = stack.verify_environment(full=True, **changes)
    names = list(verified.statuses)
    assert names == stages.stage_names(full=True)
    assert verified.statuses[stage] == "failed"
    assert all(verified.statuses[name] == "skipped" for name in names[names.index(stage) + 1 :])
    assert verified.findings[0].cause == cause
    assert words in f"{verified.findings[0].summary}\n{verified.findings[0].evidence}"


def test_a_toolchain_for_another_python_owns_the_compilers_and_not_torch(stack, tmp_path):
    elsewhere = {"own_python": False, "torch": {"folder": "/home/a/venv/torch"}}
    assert stack.verify_environment(**elsewhere).statuses["extension"] == "passed"
    other = script(tmp_path / "usr" / "g++", "echo 12.4.0")
    assert stack.verify_environment(**elsewhere, CXX=other).findings[0].summary == "CXX is not the stack's own"


def test_a_compiler_that_the_user_has_allowed_is_tried(stack):
    changes = {"FAKE_GCC": "15.1.0", "locked": replace(LOCKED, gcc=())}
    verified = stack.verify_environment(**changes, NVCC_APPEND_FLAGS="-allow-unsupported-compiler")
    assert verified.statuses["tools"] == "passed"
    assert "gcc-too-new" in {each.cause for each in verified.warnings}


def test_among_several_gpus_each_listed_model_runs_once_and_the_others_are_named(stack):
    verified = stack.verify_environment(gpus=[RTX_3060, H100, H100])
    assert verified.stages[-1].outcome.detail == "right results on NVIDIA H100"
    assert [each.summary for each in verified.warnings] == [f"extensions built here will not run on {RTX_3060['name']}"]
    runs = [line for line in stack.calls.read_text().splitlines() if line.startswith(("kernel", "on_gpu"))]
    assert runs == ["kernel ", "kernel 1", "on_gpu.py 1 archs=9.0"]


def test_a_failed_build_is_explained_and_keeps_its_folder_and_log(stack, kept):
    error = "module.cpp:7:10: fatal error: cudnn.h: No such file or directory"
    verified = stack.verify_environment(FAKE_SETUPTOOLS=f"echo '{error}'; echo https://me:hunter2@example.org/; exit 1")
    assert verified.findings[0].cause == "cudnn-missing"
    (folder,) = kept.iterdir()
    assert f"log: {folder / 'verify.log'}" in verified.findings[-1].evidence
    log = (folder / "verify.log").read_text()
    assert error in log and "hunter2" not in log
    assert f"line {log.splitlines().index(error) + 1}" in verified.findings[0].evidence
    assert (folder / "module.cpp").is_file()


def test_an_error_in_our_own_sources_is_quoted_but_not_blamed_on_the_user(stack):
    error = 'kernel.cu(14): error: identifier "threadIdx" is undefined'
    verified = stack.verify_environment(FAKE_NVCC=f"echo '{error}'; exit 2")
    assert {each.cause for each in verified.findings} == {"verify-failed"}
    assert error in verified.findings[0].evidence


def test_output_that_cannot_be_explained_is_still_a_failed_stage(stack):
    verified = stack.verify_environment(FAKE_NVCC="cat /bin/sh; exit 1")
    assert (verified.statuses["kernel"], verified.findings[-1].cause) == ("failed", "verify-failed")


def test_builds_run_side_by_side_and_a_failure_ends_the_other(stack, tmp_path):
    started = tmp_path / "pid"
    verified = stack.verify_environment(
        FAKE_SETUPTOOLS=f"echo $$ >{started}; exec sleep 600",
        FAKE_NVCC=f"for _ in {'1 ' * 400}; do [ -s {started} ] && exit 1; sleep 0.05; done",
    )
    assert (verified.statuses["kernel"], verified.statuses["extension"]) == ("failed", "skipped")
    assert not psutil.pid_exists(int(started.read_text()))


def test_an_interrupt_leaves_no_folder(stack, kept):
    def report(stage):
        if stage.name == "kernel":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stages.verify_environment(
            stack.environment(FAKE_SETUPTOOLS="exec sleep 600"), stages.stage_names(full=False), report
        )
    assert not list(kept.iterdir())


def test_stages_reach_the_terminal_and_the_json_result(stack, monkeypatch, capsys):
    monkeypatch.setattr(output, "result", {})
    run_stages(stack.environment(), Terminal(), full=False)
    assert [each["status"] for each in output.result["stages"]] == ["passed", "passed", "passed", "skipped"]
    assert "compiled, not run" in capsys.readouterr().out

    skip_stages(Terminal(), "--no-verify was given")
    assert [(each["name"], each["status"], each["seconds"]) for each in output.result["stages"]] == [
        (name, "skipped", 0) for name in ("tools", "kernel", "extension", "gpu")
    ]
    assert "--no-verify was given" in capsys.readouterr().out
