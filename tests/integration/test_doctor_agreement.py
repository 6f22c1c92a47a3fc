"""doctor, verify, explain and build say the same of the same machine."""

import os
import tempfile
from dataclasses import replace

import pytest

from provisioner.checks.visual_studio import _find_objections
from provisioner.explain.causes import explain
from provisioner.machine import survey
from provisioner.machine.environment import existing_environment
from provisioner.machine.gpus import Driver
from provisioner.portable.visual_studio import Toolset
from provisioner.rules.jobs import Room, choose_jobs
from provisioner.rules.stack import Gpu, NvccLimits, Stack
from provisioner.verify import tools
from provisioner.workflows.doctor import doctor
from tests.support.cli import linux_only
from tests.support.doctor import put, rig, script
from tests.support.verifying import verify_environment

__all__ = ["rig"]
pytestmark = linux_only
ASKED = "import os\nCUDA_HOME = os.environ.get('CUDA_HOME')"


@pytest.fixture
def commands(rig, monkeypatch):
    """The findings of `doctor --python` and of the first stage of `verify --python`."""
    monkeypatch.setattr(tempfile, "tempdir", str(rig.root))
    monkeypatch.setattr(tools, "probe_driver", Driver)
    rig.torch(builder=ASKED)

    def run(**variables):
        monkeypatch.setattr(os, "environ", rig.environ | variables)
        verified = verify_environment(existing_environment(rig.python, os.environ), ["tools"])
        return doctor(str(rig.python), timeout=60).findings, verified.findings[:-1] or verified.warnings

    return run


@pytest.mark.parametrize(
    ("fault", "variables", "expected"),
    [
        (lambda rig: (rig.bin / "ninja").unlink(), {}, ("warning", "ninja-missing")),
        (lambda rig: None, {"CXX": "g++-99"}, ("error", "gxx-missing")),
        (lambda rig: script(rig.bin / "c++", "exit 3"), {}, ("error", "gxx-missing")),
        (lambda rig: rig.gcc("14.2.0"), {}, ("error", "gcc-too-new")),
        (
            lambda rig: rig.gcc("14.2.0"),
            {"NVCC_APPEND_FLAGS": "-allow-unsupported-compiler"},
            ("warning", "gcc-too-new"),
        ),
        (lambda rig: rig.gcc("12.3.0", glibc=41), {}, ("error", "glibc-too-new")),
        (lambda rig: rig.torch("2.5.1+cpu", None, gpu=False), {}, ("error", "torch-cpu-only")),
    ],
)
def test_doctor_and_verify_weigh_a_fault_alike(rig, commands, fault, variables, expected):
    fault(rig)
    (by_doctor,), (by_verify,) = commands(**variables)
    assert (by_doctor.severity, by_doctor.cause) == (by_verify.severity, by_verify.cause) == expected
    assert by_doctor.summary == by_verify.summary


def test_a_failed_import_has_one_cause_everywhere(rig, commands):
    error = f"{rig.site}/torch/lib/libtorch_cuda.so: undefined symbol: ncclCommRegister"
    rig.torch(then=f"raise ImportError({error!r})")
    causes = [found[0].cause for found in (*commands(), explain(f"ImportError: {error}"))]
    assert causes == ["binary-cuda-runtime-mismatch"] * 3


@pytest.mark.parametrize(("listed", "served"), [("9.0a+PTX", False), ("9.0+PTX", True)])
def test_ptx_for_one_capability_alone_serves_no_other(rig, commands, listed, served):
    rig.use("13.0", "2.9.1", kernels="90 120", builder=ASKED)
    rig.gpu("RTX 5090", "12.0")
    by_doctor = [found.cause for found in commands(TORCH_CUDA_ARCH_LIST=listed)[0]]
    assert by_doctor == ([] if served else ["binary-missing-gpu-arch"])
    assert (tools.choose_targets(listed, Stack(), [Gpu(capability=(12, 0))]).device == 0) == served


def test_with_no_gpu_all_take_the_same_architectures(rig, commands):
    rig.no_gpu()
    assert commands()[0][0].fix.endswith(f"TORCH_CUDA_ARCH_LIST='{tools.choose_targets('', Stack(cuda=(12, 4)), [])}'")


def test_the_jobs_that_doctor_advises_are_those_that_build_takes(commands, monkeypatch):
    room = Room(memory=16_000_000_000, cores=16)
    monkeypatch.setattr(survey, "_measure_room", lambda: room)
    (advice,) = commands(MAX_JOBS="")[0]
    assert advice.fix.endswith("export MAX_JOBS=4")
    assert choose_jobs(room, None, "4") == choose_jobs(room, None, "") == (4, [])


def test_the_flag_lifts_nvccs_check_and_not_that_of_microsofts_library():
    stack = Stack(platform="win-64", cuda=(11, 8), nvcc_limits=NvccLimits(any_compiler=True))
    found = [(finding.cause, finding.severity) for finding in _find_objections(stack, Toolset("14.44.35207", ""))]
    assert found == [("msvc-too-new", "warning"), ("msvc-stl-needs-newer-cuda", "error")]
    assert _find_objections(replace(stack, nvcc_limits=NvccLimits()), Toolset("14.44.35207", ""))[0].severity == "error"


def test_a_sound_torch_is_offered_a_toolchain_first_and_once(rig, commands):
    rig.gcc("14.2.0")
    for first, *others in commands(CUDA_HOME=str(rig.toolkit("11.8"))):
        build, run, *_ = first.fix.splitlines()
        assert build.startswith(f"provision build --python {rig.python} ")
        assert run.startswith(f"or: provision run --python {rig.python} ")
        assert not [found for found in (first, *others) if "provision create" in found.fix]
        assert not [found for found in others if "--python" in found.fix]


def test_a_torch_that_is_at_fault_gets_the_command_for_another_and_no_toolchain(rig, commands):
    rig.torch("2.9.1+cpu", None, gpu=False)
    rig.package("pip", "25.0")
    rig.package("torchvision", "0.24.1")
    rig.gcc("14.2.0")
    for found in commands():
        assert found[0].fix.endswith(f"{rig.python} -m pip install --force-reinstall torch==2.9.1 torchvision")
        assert not [finding for finding in found if "build --python" in finding.fix]


def test_a_torch_without_kernels_for_an_old_gpu_is_led_to_pytorchs_index(rig, commands):
    rig.use("13.0", "2.11.0", kernels="75 80 90 120")
    rig.gpu("GTX 1080", "6.1")
    fix = commands(PROVISION_TORCH_INDEX="http://127.0.0.1:9/whl")[0][0].fix
    install = f"uv pip install --python {rig.python} --force-reinstall torch==2.11.0"
    assert fix.endswith(f"{install} --index-url http://127.0.0.1:9/whl/cu126")


def test_a_python_that_pip_may_not_change_is_offered_only_run(rig, commands):
    put(rig.root / "stdlib" / "EXTERNALLY-MANAGED")
    moved = f"paths = {{**sysconfig.get_paths(), 'stdlib': {str(rig.root / 'stdlib')!r}}}"
    put(
        rig.site / "system.pth",
        f"import sys, sysconfig; {moved}; sysconfig.get_paths = paths.copy; sys.base_prefix = sys.prefix",
    )
    assert commands(CXX="g++-99")[0][0].fix.startswith("provision run --python")
