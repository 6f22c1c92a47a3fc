"""The stages that compile the test programs, and run them on the GPUs."""

import json
import re
import sys
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from provisioner.errors import CheckFailed
from provisioner.findings import Finding, join_lines
from provisioner.machine.cuda import Cudnn, find_cudnn
from provisioner.machine.environment import Environment
from provisioner.machine.gpus import Driver, probe_driver
from provisioner.rules.cuda import driver_runs_cuda
from provisioner.rules.stack import Gpu
from provisioner.rules.torch import floors
from provisioner.rules.versions import dotted
from provisioner.verify.ownership import describe, mismatches, read_stamps
from provisioner.verify.tools import PROGRAM, CheckedTools
from provisioner.verify.workspace import (
    ANSWER_SECONDS,
    Command,
    StageResult,
    Workspace,
    failure,
    passed,
    raise_on_errors,
    skipped,
)

_WINDOWS = sys.platform == "win32"
_MODULE = "pyd" if _WINDOWS else "so"
_NOT_RUN = "compiled, not run"
# Every kernel in templates/verify computes the running sums of 1 to 64.
_SUMS = [str(total) for total in accumulate(range(1, 65))]
_STUB_LIBRARY, _NO_DEVICE, _INVALID_DEVICE = 34, 100, 101


def kernel(workspace: Workspace, tools: CheckedTools) -> StageResult:
    """Compile a bare kernel for every architecture of the list, which costs little."""
    ours = workspace.environment.toolchain is not None
    flags = [flag for entry in tools.targets.listed for flag in entry.nvcc_flags]
    if not ours and tools.host.source == "CC":
        flags += [
            "-ccbin",
            workspace.variables["CC"],
            "-lstdc++",
        ]  # torch names this compiler, and nvcc alone would not.
    what = "a bare kernel does not compile and link"
    workspace.require(what, [tools.nvcc, *flags, "kernel.cu", "-o", PROGRAM])
    workspace.require("the bare kernel's program does not start", [workspace.folder / PROGRAM], timeout=ANSWER_SECONDS)
    if ours and not _WINDOWS:
        # As a JIT build links, with no LDFLAGS. It is not loaded, which would take a driver.
        what = "CUDA's libraries cannot be linked by name"
        workspace.require(what, [workspace.variables["CXX"], "-shared", "-lcudart", "-lcuda", "-o", "libraries.so"])
    return _check_stamps(workspace, tools, PROGRAM, ["kernel.cu"], f"built for {tools.targets}")


def extension(workspace: Workspace, tools: CheckedTools) -> StageResult:
    options = cudnn_options(workspace.environment, find_cudnn(tools.python, str(tools.nvcc.parents[1])))
    settings = {"architecture": str(tools.targets.one or ""), "cudnn": options}
    workspace.require(
        "a torch extension does not build through setuptools and load",
        [workspace.environment.python, "with_setuptools.py", json.dumps(settings)],
        variables=_one_architecture(tools) if tools.targets.supplied else {},
    )
    done = "built and loaded" if options else "built and loaded; cuDNN skipped, since its headers are not installed"
    return _check_stamps(workspace, tools, f"extension/verify_extension*.{_MODULE}", ["scan.cu", "module.cpp"], done)


def cudnn_options(environment: Environment, cudnn: Cudnn | None) -> dict[str, list[str]] | None:
    """Return the arguments that link an Extension to cuDNN. Where our activation provides it, its name must do."""
    by_name = {"libraries": ["cudnn"]}
    locked = environment.prefix and environment.expected and environment.expected.cudnn
    if locked or (environment.toolchain and cudnn and cudnn.from_wheel and not _WINDOWS):
        return by_name
    if not (cudnn and cudnn.library):
        return None
    options = {"include_dirs": [] if cudnn.include == Path("/usr/include") else [str(cudnn.include)]}
    if _WINDOWS:
        return {**options, **by_name, "library_dirs": [str(cudnn.library.parent)]}
    return {**options, "extra_objects": [str(cudnn.library)], "extra_link_args": [f"-Wl,-rpath,{cudnn.library.parent}"]}


def cmake(workspace: Workspace, tools: CheckedTools) -> StageResult:
    program = workspace.which("cmake")
    if not program:
        return skipped("CMake is not installed")
    variables = _one_architecture(tools)
    options = [
        *(["-G", "Ninja"] if workspace.which("ninja") else []),
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DCMAKE_PREFIX_PATH={(tools.torch.folder / 'share' / 'cmake').as_posix()}",
        f"-DVERIFY_STANDARD={floors(tools.stack.torch).get('std', 17)}",
    ]
    what = "CMake cannot configure a project that uses CUDA and torch"
    workspace.require(what, [program, "-S", ".", "-B", "cmake", *options], variables=variables)
    workspace.require(
        "a torch library does not build through CMake", [program, "--build", "cmake"], variables=variables
    )
    library = f"cmake/verify_library.{'dll' if _WINDOWS else 'so'}"
    command: Command = [workspace.environment.python, "with_ctypes.py", workspace.folder / library, *_device(tools)]
    result = workspace.attempt(command, timeout=5 * ANSWER_SECONDS)
    if result.ok:
        done = _check_output(result.output, tools, "the CMake library")
    elif tools.python.devices.status is None and "libcuda.so.1" in result.output:
        done = "linked, not loaded: torch's CMake files link the driver, and this machine has none"
    else:
        raise failure("the library that CMake built does not load and run", command, result)
    return _check_stamps(workspace, tools, library, ["scan.cu", "library.cpp"], done)


def jit(workspace: Workspace, tools: CheckedTools) -> StageResult:
    output = workspace.require(
        "an extension that includes torch/extension.h does not build through torch's JIT and run",
        [workspace.environment.python, "with_jit.py", *_device(tools)],
        variables=_one_architecture(tools),
    )
    return _check_stamps(
        workspace, tools, f"jit/verify_jit.{_MODULE}", ["jit.cu"], _check_output(output, tools, "the JIT extension")
    )


def _one_architecture(tools: CheckedTools) -> dict[str, str]:
    return {"TORCH_CUDA_ARCH_LIST": str(tools.targets.one)} if tools.targets.one else {}


def _device(tools: CheckedTools) -> list[str]:
    return [] if tools.targets.device is None else [str(tools.targets.device)]


def _check_output(output: str, tools: CheckedTools, what: str) -> str:
    if tools.targets.device is None:
        return f"loaded; {_NOT_RUN}"
    gpu = tools.python.devices.gpus[tools.targets.device]
    check_sums(output, what, gpu)
    return f"right result on {gpu}"


def _check_stamps(
    workspace: Workspace, tools: CheckedTools, pattern: str, sources: list[str], done: str
) -> StageResult:
    """Return a pass if the binary holds these sources, and the stack's own tools compiled them."""
    binary = next(workspace.folder.glob(pattern), None)
    found = read_stamps(binary.read_bytes()) if binary else {}
    for source in sources:
        if source not in found or (Path(source).suffix == ".cu" and not found[source].nvcc):
            raise CheckFailed(
                f"the build succeeded, but {pattern} has no code from {source}", cause="built-without-cuda"
            )
    stamps = [found[source] for source in sources]
    strict = workspace.environment.toolchain is not None
    findings = [finding for stamp in stamps for finding in mismatches(stamp, tools.stack, strict=strict)]
    return passed(f"{done} ({describe(stamps)})", findings)


def run_on_gpus(workspace: Workspace, tools: CheckedTools) -> StageResult:
    devices, targets = tools.python.devices, tools.targets
    gpus = devices.gpus
    if not gpus:
        return without_gpu(devices.status, workspace.variables.get("CUDA_VISIBLE_DEVICES"), probe_driver())
    served = {index: gpu for index, gpu in enumerate(gpus) if any(entry.serves(gpu) for entry in targets.listed)}
    locked = workspace.environment.prefix is not None
    findings = raise_on_errors(
        [
            *driver_runs_cuda(replace(tools.stack, driver_cuda=devices.cuda)),
            *(
                _gpu_not_in_list(gpu, str(targets), fatal=not served, locked=locked)
                for gpu in gpus
                if gpu not in served.values()
            ),
        ]
    )
    # One GPU of each model: the others run the same code.
    models = {gpu: index for index, gpu in reversed(served.items())}
    for gpu, index in models.items():
        _run_and_check(workspace, "the bare kernel", gpu, workspace.folder / PROGRAM, str(index))
    assert targets.device is not None
    _run_and_check(
        workspace, "the extension", gpus[targets.device], workspace.environment.python, "on_gpu.py", str(targets.device)
    )
    return passed(f"right results on {', '.join(map(str, reversed(models)))}", findings)


def without_gpu(status: int | None, visible: str | None, driver: Driver) -> StageResult:
    """Skip or fail the stage. `status` is CUDA's answer, and `visible` the value of CUDA_VISIBLE_DEVICES."""
    if visible is not None and status in (0, _NO_DEVICE, _INVALID_DEVICE):
        return skipped(f"{_NOT_RUN}: CUDA_VISIBLE_DEVICES hides every GPU")
    if status is None:
        answer = "the driver's library cannot be loaded"
    elif status == _STUB_LIBRARY:
        answer = "a toolkit's stub of libcuda is loaded in place of the driver's"
    else:
        answer = f"starting the driver gives CUDA error {status}"
    if driver.gpus:
        fix = "take the stubs folder out of LD_LIBRARY_PATH" if status == _STUB_LIBRARY else "provision doctor"
        raise CheckFailed(f"CUDA cannot use {driver.gpus[0]}", cause="gpu-unusable", evidence=answer, fix=fix)
    if status in (None, 0, _NO_DEVICE, _STUB_LIBRARY):
        return skipped(f"{_NOT_RUN}: this machine has no {'NVIDIA driver' if status is None else 'GPU'}")
    broken = Finding(
        cause="gpu-unusable",
        severity="warning",
        summary="the NVIDIA driver does not start",
        evidence=join_lines(answer, driver.problem),
        fix="restart the machine if the driver was just updated",
    )
    return skipped(f"{_NOT_RUN}: {broken.summary}", [broken])


def check_sums(output: str, what: str, gpu: Gpu) -> None:
    line = re.search(r"^sums:(.*)", output, re.M)
    sums = line[1].split() if line else []
    if sums != _SUMS:
        wrong = (
            f"value {at} is {got}, not {right}"
            for at, (got, right) in enumerate(zip(sums, _SUMS, strict=False))
            if got != right
        )
        raise CheckFailed(
            f"{what} gave a wrong result on {gpu}",
            cause="wrong-result",
            evidence=next(wrong, f"it gave {len(sums)} values, not {len(_SUMS)}"),
            fix="provision doctor",
        )


def _run_and_check(workspace: Workspace, what: str, gpu: Gpu, *command: str | Path) -> None:
    check_sums(workspace.require(f"{what} does not run on {gpu}", command, timeout=5 * ANSWER_SECONDS), what, gpu)


def _gpu_not_in_list(gpu: Gpu, listed: str, *, fatal: bool, locked: bool) -> Finding:
    capability = dotted(gpu.capability)
    change = (
        f"provision update --gpu {capability} (repeat --gpu for each one to keep), or set PROVISION_ARCHS={capability}"
        if locked
        else f"add {capability} to TORCH_CUDA_ARCH_LIST"
    )
    return Finding(
        cause="binary-missing-gpu-arch",
        severity="error" if fatal else "warning",
        summary=f"extensions built here will not run on {gpu}",
        evidence=f"it is compute capability {capability}, and the architecture list is {listed}",
        fix=f"{change}\nor: to build only for other machines, set CUDA_VISIBLE_DEVICES=-1",
    )
