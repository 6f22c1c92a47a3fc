"""The stages that compile."""

import json
import sys
from pathlib import Path

from provisioner.errors import CheckFailed
from provisioner.machine.cuda import Cudnn, find_cudnn
from provisioner.machine.environment import Environment
from provisioner.rules.torch import floors
from provisioner.verify.bench import ANSWER_SECONDS, Bench, Command, StageResult, failure, passed, skipped
from provisioner.verify.gpu import NOT_RUN, check_sums
from provisioner.verify.ownership import describe, mismatches, read_stamps
from provisioner.verify.tools import PROGRAM, CheckedTools

_WINDOWS = sys.platform == "win32"
_MODULE = "pyd" if _WINDOWS else "so"


def kernel(bench: Bench, tools: CheckedTools) -> StageResult:
    """For every architecture of the list, which costs little here."""
    ours = bench.environment.toolchain is not None
    flags = [flag for entry in tools.targets.listed for flag in entry.nvcc_flags]
    if not ours and tools.host.source == "CC":
        flags += ["-ccbin", bench.variables["CC"], "-lstdc++"]  # torch names this compiler, and nvcc alone would not.
    what = "a bare kernel does not compile and link"
    bench.require(what, [tools.nvcc, *flags, "kernel.cu", "-o", PROGRAM])
    bench.require("the bare kernel's program does not start", [bench.folder / PROGRAM], timeout=ANSWER_SECONDS)
    if ours and not _WINDOWS:
        # As a JIT build links, with no LDFLAGS. It is not loaded, which would take a driver.
        what = "CUDA's libraries cannot be linked by name"
        bench.require(what, [bench.variables["CXX"], "-shared", "-lcudart", "-lcuda", "-o", "libraries.so"])
    return _stamped(bench, tools, PROGRAM, ["kernel.cu"], f"built for {tools.targets}")


def extension(bench: Bench, tools: CheckedTools) -> StageResult:
    options = cudnn_options(bench.environment, find_cudnn(tools.python, str(tools.nvcc.parents[1])))
    settings = {"architecture": str(tools.targets.one or ""), "cudnn": options}
    bench.require(
        "a torch extension does not build through setuptools and load",
        [bench.environment.python, "with_setuptools.py", json.dumps(settings)],
        variables=_one_architecture(tools) if tools.targets.supplied else {},
    )
    done = "built and loaded" if options else "built and loaded; cuDNN skipped, since its headers are not installed"
    return _stamped(bench, tools, f"extension/verify_extension*.{_MODULE}", ["scan.cu", "module.cpp"], done)


def cudnn_options(environment: Environment, cudnn: Cudnn | None) -> dict[str, list[str]] | None:
    """Arguments of setuptools' Extension. Where our activation provides cuDNN, its name has to be enough."""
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


def cmake(bench: Bench, tools: CheckedTools) -> StageResult:
    program = bench.which("cmake")
    if not program:
        return skipped("CMake is not installed")
    variables = _one_architecture(tools)
    options = [
        *(["-G", "Ninja"] if bench.which("ninja") else []),
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DCMAKE_PREFIX_PATH={(tools.torch.folder / 'share' / 'cmake').as_posix()}",
        f"-DVERIFY_STANDARD={floors(tools.stack.torch).get('std', 17)}",
    ]
    what = "CMake cannot configure a project that uses CUDA and torch"
    bench.require(what, [program, "-S", ".", "-B", "cmake", *options], variables=variables)
    bench.require("a torch library does not build through CMake", [program, "--build", "cmake"], variables=variables)
    library = f"cmake/verify_library.{'dll' if _WINDOWS else 'so'}"
    command: Command = [bench.environment.python, "with_ctypes.py", bench.folder / library, *_device(tools)]
    result = bench.attempt(command, timeout=5 * ANSWER_SECONDS)
    if result.ok:
        done = _ran(result.output, tools, "the CMake library")
    elif tools.python.devices.status is None and "libcuda.so.1" in result.output:
        done = "linked, not loaded: torch's CMake files link the driver, and this machine has none"
    else:
        raise failure("the library that CMake built does not load and run", command, result)
    return _stamped(bench, tools, library, ["scan.cu", "library.cpp"], done)


def jit(bench: Bench, tools: CheckedTools) -> StageResult:
    output = bench.require(
        "an extension that includes torch/extension.h does not build through torch's JIT and run",
        [bench.environment.python, "with_jit.py", *_device(tools)],
        variables=_one_architecture(tools),
    )
    return _stamped(bench, tools, f"jit/verify_jit.{_MODULE}", ["jit.cu"], _ran(output, tools, "the JIT extension"))


def _one_architecture(tools: CheckedTools) -> dict[str, str]:
    return {"TORCH_CUDA_ARCH_LIST": str(tools.targets.one)} if tools.targets.one else {}


def _device(tools: CheckedTools) -> list[str]:
    return [] if tools.targets.device is None else [str(tools.targets.device)]


def _ran(output: str, tools: CheckedTools, what: str) -> str:
    if tools.targets.device is None:
        return f"loaded; {NOT_RUN}"
    gpu = tools.python.devices.gpus[tools.targets.device]
    check_sums(output, what, gpu)
    return f"right result on {gpu}"


def _stamped(bench: Bench, tools: CheckedTools, pattern: str, sources: list[str], done: str) -> StageResult:
    """A pass, if the binary holds these sources and the stack compiled them."""
    binary = next(bench.folder.glob(pattern), None)
    found = read_stamps(binary.read_bytes()) if binary else {}
    for source in sources:
        if source not in found or (Path(source).suffix == ".cu" and not found[source].nvcc):
            raise CheckFailed(
                f"the build succeeded, but {pattern} has no code from {source}", cause="built-without-cuda"
            )
    stamps = [found[source] for source in sources]
    strict = bench.environment.toolchain is not None
    findings = [finding for stamp in stamps for finding in mismatches(stamp, tools.stack, strict=strict)]
    return passed(f"{done} ({describe(stamps)})", findings)
