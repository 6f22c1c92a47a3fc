"""Rules between nvcc, torch's CUDA, gcc, cuDNN and the driver."""

from collections.abc import Iterator

from provisioner.findings import Finding
from provisioner.rules.architectures import architecture_list
from provisioner.rules.stack import Stack
from provisioner.rules.tables import Row, holds, rows, severity, span, table
from provisioner.rules.torch import floors
from provisioner.rules.versions import Span, Version, dotted, driver_text, version

WAIVED = "\n-allow-unsupported-compiler turns nvcc's check off; the build may still fail"


def releases() -> list[Version]:
    return [version(row["cuda"]) for row in table("cuda")["release"]]


def release(cuda: Version) -> Row | None:
    return next(iter(rows("cuda", "release", cuda=cuda)), None) if len(cuda) > 1 else None


def nearest_release(cuda: Version) -> Row:
    """Return the row to plan with: the release's own, or for one that the table lacks, the one before it."""
    known: list[Row] = table("cuda")["release"]
    return next((row for row in reversed(known) if not span(row["cuda"]).below(cuda)), known[0])


def oldest_driver(cuda: Version, *, windows: bool) -> Version:
    """Return the oldest driver that runs this CUDA at all."""
    row = next(iter(rows("cuda", "family", cuda=cuda)), None) or release(cuda) or {}
    return version(row.get("win" if windows else "linux", ""))


def newest_cuda_for(driver: Version, *, windows: bool) -> Version:
    """Return the CUDA version that nvidia-smi shows with a driver. A branch, such as 535, counts as its newest."""
    system, latest = "win" if windows else "linux", (*driver, 9999)
    majors = [version(row["cuda"]) for row in table("cuda")["family"] if version(row[system]) <= latest]
    paired = (version(row["cuda"]) for row in table("cuda")["release"] if () < version(row.get(system, "")) <= latest)
    return max([(*max(majors), 0), *(cuda for cuda in paired if cuda[:1] == max(majors))]) if majors else ()


def newest_cudnn(stack: Stack) -> Version:
    """Return the last cuDNN that runs on every target GPU, or () where any will."""
    limits = [
        version(row["last"])
        for row in table("cuda")["cudnn"]
        if any(gpu.capability < version(row["oldest_gpu"]) for gpu in stack.gpus)
    ]
    return min(limits, default=())


def torch_matches_nvcc(stack: Stack) -> Iterator[Finding]:
    if not (stack.cuda and stack.torch_cuda):
        return
    nvcc, built = stack.cuda[:2], stack.torch_cuda[:2]
    if nvcc != built[: len(nvcc)]:
        fatal = nvcc[0] != built[0]
        yield Finding(
            cause="cuda-torch-version-mismatch",
            severity="error" if fatal else "warning",
            summary=f"nvcc is CUDA {dotted(nvcc)}, and torch was built with CUDA {dotted(built)}",
            evidence="torch refuses a toolkit of another major version"
            if fatal
            else "torch accepts another minor version; a few projects, such as apex, do not",
            fix=f"use a CUDA {dotted(built)} toolkit, or a torch built with CUDA {dotted(nvcc)}",
        )


def driver_runs_cuda(stack: Stack) -> Iterator[Finding]:
    cuda = (stack.torch_cuda or stack.cuda)[:2]
    if not cuda:
        return
    floor = oldest_driver(cuda, windows=stack.windows)
    has = f"driver {driver_text(stack.driver)}" if stack.driver else "the driver"
    if stack.driver_cuda:
        has += f" (CUDA {dotted(stack.driver_cuda)})"
    # With forward compatibility, an old driver runs a CUDA that its number does not suggest.
    too_old = stack.driver_cuda[0] < cuda[0] if stack.driver_cuda else () < stack.driver < floor
    if too_old:
        yield Finding(
            cause="driver-too-old",
            summary=f"{has} cannot run CUDA {dotted(cuda)}",
            evidence=f"CUDA {cuda[0]} needs driver {driver_text(floor)} or newer" if floor else "",
            fix=f"update the NVIDIA driver, or use CUDA {stack.driver_cuda[0] if stack.driver_cuda else cuda[0] - 1}",
        )
        return
    nvcc = stack.cuda[:2]
    paired = version((release(nvcc) or {}).get("win" if stack.windows else "linux", ""))
    older_than_nvcc = stack.driver_cuda < nvcc if stack.driver_cuda else () < stack.driver < paired
    if older_than_nvcc:
        yield Finding(
            cause="driver-too-old",
            severity="warning",
            summary=f"{has} is older than nvcc {dotted(nvcc)}",
            evidence="code built for this very GPU runs; the driver cannot compile this toolkit's PTX",
            fix="keep this GPU in the architecture list, or update the NVIDIA driver",
        )


def cudnn_runs_on_gpus(stack: Stack) -> Iterator[Finding]:
    last = newest_cudnn(stack)
    if last and stack.cudnn[:2] > last:
        oldest = min(stack.gpus, key=lambda gpu: gpu.capability)
        yield Finding(
            cause="binary-missing-gpu-arch",
            summary=f"cuDNN {dotted(stack.cudnn[:2])} does not run on {oldest}",
            evidence=f"cuDNN {dotted(last)} is the last for compute capability {dotted(oldest.capability)}",
            fix=f"use cuDNN {dotted(last)} or older",
        )


def known_bad_pairs(stack: Stack) -> Iterator[Finding]:
    values = {"cuda": stack.cuda, "gcc": stack.gcc, "torch": stack.torch, "glibc": stack.glibc}
    names = {name: dotted(value[:2]) for name, value in values.items()}
    values["gpu"] = max(architecture_list(stack), default=())
    for row in table("cuda")["bad"]:
        if row.get("windows", stack.windows) == stack.windows and holds(row["when"], **values):
            yield Finding(
                cause=row["cause"],
                severity=severity(row.get("guessed")),
                summary=row["summary"].format(**names),
                evidence=row["evidence"],
                fix=row["fix"],
            )


def beyond_tables(stack: Stack) -> Iterator[Finding]:
    newest = {"CUDA": (stack.cuda, releases()[-1]), "torch": (stack.torch, version(table("torch")["newest"]))}
    for name, (value, known) in newest.items():
        if value[:2] > known:
            yield Finding(
                cause="beyond-tables",
                severity="warning",
                summary=f"{name} {dotted(value[:2])} is beyond what provision knows",
                evidence=f"its limits are taken to be those of {name} {dotted(known)}",
                fix="provision verify --full",
            )


def gcc_within_limits(stack: Stack) -> Iterator[Finding]:
    if not stack.gcc:
        return
    for who, allowed, guessed, waived in _gcc_limits(stack):
        if stack.gcc not in allowed:
            too_new = allowed.above(stack.gcc)
            limit = Span(high=allowed.high) if too_new else Span(low=allowed.low)
            yield Finding(
                cause="gcc-too-new" if too_new else "gcc-too-old",
                severity=severity(guessed or (waived and too_new)),
                summary=f"gcc {dotted(stack.gcc[:2])} is too {'new' if too_new else 'old'} for {who}",
                evidence=f"{who} needs gcc {limit}" + (WAIVED if waived and too_new else ""),
                fix=f"use gcc {limit}, and set both CC and CXX to it",
            )


def _gcc_limits(stack: Stack) -> Iterator[tuple[str, Span, bool, bool]]:
    """Yield who sets each limit, the limit, whether it is a guess, and whether the user has turned its check off."""
    if stack.cuda:
        tabled, measured = span(nearest_release(stack.cuda)["gcc"]), stack.nvcc_limits.gcc_max
        allowed = Span(tabled.low, measured or tabled.high)
        yield (
            f"CUDA {dotted(stack.cuda[:2])}",
            allowed,
            not (measured or release(stack.cuda)),
            stack.nvcc_limits.any_compiler,
        )
    if floor := floors(stack.torch):
        yield f"torch {dotted(stack.torch[:2])}", Span(version(floor["gcc"])), "gcc" in floor.get("guessed", ()), False
    for row in rows("torch", "gcc_cap", torch=stack.torch, cuda=stack.cuda):
        who = f"torch {dotted(stack.torch[:2])} with CUDA {dotted(stack.cuda[:2])}"
        yield who, Span(high=version(row["gcc"])), row.get("guessed", False), False
