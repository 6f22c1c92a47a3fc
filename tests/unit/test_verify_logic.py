import os
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from provisioner.errors import CheckFailed
from provisioner.machine.cuda import find_cudnn
from provisioner.machine.environment import Environment, existing_environment
from provisioner.machine.gpus import Driver
from provisioner.machine.python import Python
from provisioner.rules.architectures import Architecture, known_capabilities
from provisioner.rules.stack import Gpu, Stack
from provisioner.rules.versions import dotted
from provisioner.verify import tools
from provisioner.verify.builds import cudnn_options, without_gpu
from provisioner.verify.ownership import Stamp, mismatches, read_stamps
from provisioner.verify.stages import stage_names
from tests.support.cli import linux_only

STACK = Stack(cuda=(12, 9, 86), torch=(2, 10, 0), gcc=(12, 4, 0), cudnn=(9, 10, 2))
capabilities = st.sampled_from(known_capabilities())


def test_windows_compiles_extension_h_by_default():
    assert stage_names(full=False, windows=False) == ["tools", "kernel", "extension", "gpu"]
    assert stage_names(full=False, windows=True) == ["tools", "kernel", "extension", "gpu", "jit"]
    assert stage_names(full=True, windows=True) == ["tools", "kernel", "extension", "gpu", "cmake", "jit"]


@pytest.mark.parametrize(
    ("text", "gpus", "one", "device"),
    [
        ("7.5;8.6;12.0+PTX", [], "12.0+PTX", None),
        ("7.5 8.0 8.6 9.0", [(8, 9)], "8.6", 0),
        ("8.0+PTX;9.0", [(12, 0)], "8.0+PTX", 0),
        ("8.0+PTX;9.0", [(8, 6), (9, 0)], "8.0+PTX", 0),
        ("9.0", [(8, 6), (9, 0)], "9.0", 1),
        ("9.0a", [(9, 0)], "9.0a", 0),
        ("10.0a+PTX", [(10, 3), (12, 0)], "10.0a+PTX", None),
        ("9.0+PTX", [(8, 6)], "9.0+PTX", None),
        ("", [(8, 6)], "", 0),
        ("Ampere", [], "", None),
    ],
)
def test_the_costly_stages_get_one_architecture_that_a_gpu_runs(text, gpus, one, device):
    chosen = tools.choose_targets(text, STACK, [Gpu(capability=each) for each in gpus])
    assert (str(chosen.one or ""), chosen.device, chosen.supplied) == (one, device, False)


def test_an_architecture_is_supplied_only_with_no_list_and_no_gpu():
    chosen = tools.choose_targets("", STACK, [])
    assert (str(chosen), str(chosen.one), chosen.device, chosen.supplied) == ("7.5;8.0;9.0", "9.0", None, True)
    assert str(tools.choose_targets("", Stack(cuda=(10, 2), torch=(1, 12)), [])) == "7.5"


@given(st.lists(st.tuples(capabilities, st.booleans()), min_size=1), st.lists(capabilities, max_size=4))
def test_a_device_is_chosen_exactly_when_the_list_serves_one(entries, present):
    listed = [dotted(capability) + "+PTX" * ptx for capability, ptx in entries]
    gpus = [Gpu(capability=each) for each in present]
    chosen = tools.choose_targets(";".join(listed), STACK, gpus)
    assert str(chosen.one) in listed
    if chosen.device is None:
        assert not any(entry.serves(gpu) for entry in chosen.listed for gpu in gpus)
    else:
        assert chosen.one.serves(gpus[chosen.device])


def test_nvcc_flags():
    assert [flag for text in ("9.0a", "12.0+PTX") for flag in Architecture.parse(text).nvcc_flags] == [
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_120,code=sm_120",
        "-gencode=arch=compute_120,code=compute_120",
    ]


@given(st.binary(), st.binary())
def test_a_stamp_is_found_among_any_bytes(before, after):
    binary = before + b"provision-stamp jit.cu cudart=11080 nvcc=11.8.89 msc=1939 torch=2.5;" + after
    stamp = Stamp(source="jit.cu", nvcc=(11, 8, 89), headers=(11, 8), msvc=(14, 39), torch=(2, 5))
    assert read_stamps(binary) == {"jit.cu": stamp}


@pytest.mark.parametrize(
    ("changes", "locked", "unlocked"),
    [
        ({}, [], []),
        ({"headers": (12, 8)}, ["error"], ["warning"]),
        ({"headers": (13, 0)}, ["error"], ["error"]),
        ({"nvcc": (12, 9, 41)}, ["error"], ["warning"]),
        ({"gcc": (11, 4)}, ["error"], ["warning"]),
        ({"torch": (2, 9)}, ["error"], ["error"]),
    ],
)
def test_a_lock_allows_no_difference_and_another_environment_a_harmless_one(changes, locked, unlocked):
    stamp = replace(Stamp(source="a.cu", nvcc=(12, 9, 86), headers=(12, 9), gcc=(12, 4), cudnn=(9, 10)), **changes)
    assert [each.severity for each in mismatches(stamp, STACK, strict=True)] == locked
    assert [each.severity for each in mismatches(stamp, STACK, strict=False)] == unlocked


WITH_GPU = Driver(gpus=(Gpu(name="NVIDIA H100", capability=(9, 0)),))


@pytest.mark.parametrize(
    ("status", "visible", "driver", "reason", "warnings"),
    [
        (None, None, Driver(), "no NVIDIA driver", 0),
        (100, None, Driver(), "no GPU", 0),
        (34, None, Driver(), "no GPU", 0),
        (100, "", WITH_GPU, "CUDA_VISIBLE_DEVICES", 0),
        (100, "-1", WITH_GPU, "CUDA_VISIBLE_DEVICES", 0),
        (803, None, Driver(problem="Driver/library version mismatch"), "does not start", 1),
    ],
)
def test_no_gpu_is_a_skip_with_its_reason(status, visible, driver, reason, warnings):
    outcome = without_gpu(status, visible, driver)
    assert (outcome.status, len(outcome.findings)) == ("skipped", warnings)
    assert reason in outcome.detail


@pytest.mark.parametrize(("status", "visible"), [(None, None), (34, "0"), (100, None), (999, "0")])
def test_a_gpu_that_cuda_cannot_use_is_a_failure(status, visible):
    with pytest.raises(CheckFailed, match="CUDA cannot use NVIDIA H100"):
        without_gpu(status, visible, WITH_GPU)


def test_another_environment_gains_only_its_own_folder(tmp_path):
    python = tmp_path / "python"
    assert existing_environment(python, {"PATH": "a", "CC": "x"}).variables == {
        "PATH": f"{tmp_path}{os.pathsep}a",
        "CC": "x",
    }
    already = {"PATH": f"a{os.pathsep}{tmp_path}"}
    assert existing_environment(python, already).variables == already


@linux_only
def test_the_cudnn_of_a_wheel_is_linked_by_its_file_and_headers_alone_do_not_count(tmp_path):
    wheel, named = tmp_path / "nvidia" / "cudnn", tmp_path / "named"
    for name in (wheel / "include/cudnn.h", named / "include/cudnn.h", named / "lib64/libcudnn.so"):
        name.parent.mkdir(parents=True)
        name.touch()
    python = Python(executable=tmp_path / "python", path=(str(tmp_path),), environ={"CUDNN_HOME": str(named)})
    as_it_is = Environment(python=python.executable, variables={})
    assert cudnn_options(as_it_is, find_cudnn(python, ""))["extra_objects"] == [f"{named}/lib64/libcudnn.so"]

    (wheel / "lib").mkdir()
    (wheel / "lib" / "libcudnn.so.9").touch()
    assert cudnn_options(as_it_is, find_cudnn(python, "")) == {
        "include_dirs": [f"{wheel}/include"],
        "extra_objects": [f"{wheel}/lib/libcudnn.so.9"],
        "extra_link_args": [f"-Wl,-rpath,{wheel}/lib"],
    }
    # Our activation gives the wheel's library its plain name.
    assert cudnn_options(replace(as_it_is, toolchain=tmp_path), find_cudnn(python, "")) == {"libraries": ["cudnn"]}
