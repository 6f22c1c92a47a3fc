"""The stage that runs what was built, and the check of a kernel's result."""

import re
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from provisioner.errors import CheckFailed
from provisioner.findings import Finding
from provisioner.machine.gpus import Driver, probe_driver
from provisioner.rules.cuda import driver_runs_cuda
from provisioner.rules.stack import Gpu
from provisioner.rules.versions import dotted
from provisioner.verify.bench import ANSWER_SECONDS, Bench, StageResult, passed, raise_on_errors, skipped
from provisioner.verify.tools import PROGRAM, CheckedTools

NOT_RUN = "compiled, not run"
# Every kernel in templates/verify computes the running sums of 1 to 64.
_SUMS = [str(total) for total in accumulate(range(1, 65))]
_STUB_LIBRARY, _NO_DEVICE, _INVALID_DEVICE = 34, 100, 101


def run_on_gpus(bench: Bench, tools: CheckedTools) -> StageResult:
    devices, targets = tools.python.devices, tools.targets
    gpus = devices.gpus
    if not gpus:
        return without_gpu(devices.status, bench.variables.get("CUDA_VISIBLE_DEVICES"), probe_driver())
    served = {index: gpu for index, gpu in enumerate(gpus) if any(entry.serves(gpu) for entry in targets.listed)}
    locked = bench.environment.prefix is not None
    findings = raise_on_errors(
        [
            *driver_runs_cuda(replace(tools.stack, driver_cuda=devices.cuda)),
            *(
                _left_out(gpu, str(targets), fatal=not served, locked=locked)
                for gpu in gpus
                if gpu not in served.values()
            ),
        ]
    )
    # One GPU of each model: the others run the same code.
    models = {gpu: index for index, gpu in reversed(served.items())}
    for gpu, index in models.items():
        _run(bench, "the bare kernel", gpu, bench.folder / PROGRAM, str(index))
    assert targets.device is not None
    _run(bench, "the extension", gpus[targets.device], bench.environment.python, "on_gpu.py", str(targets.device))
    return passed(f"right results on {', '.join(map(str, reversed(models)))}", findings)


def without_gpu(status: int | None, visible: str | None, driver: Driver) -> StageResult:
    """`status` is CUDA's answer and `visible` is CUDA_VISIBLE_DEVICES. `driver` is what the machine really has."""
    if visible is not None and status in (0, _NO_DEVICE, _INVALID_DEVICE):
        return skipped(f"{NOT_RUN}: CUDA_VISIBLE_DEVICES hides every GPU")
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
        return skipped(f"{NOT_RUN}: this machine has no {'NVIDIA driver' if status is None else 'GPU'}")
    broken = Finding(
        cause="gpu-unusable",
        severity="warning",
        summary="the NVIDIA driver does not start",
        evidence="\n".join(filter(None, [answer, driver.problem])),
        fix="restart the machine if the driver was just updated",
    )
    return skipped(f"{NOT_RUN}: {broken.summary}", [broken])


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


def _run(bench: Bench, what: str, gpu: Gpu, *command: str | Path) -> None:
    check_sums(bench.require(f"{what} does not run on {gpu}", command, timeout=5 * ANSWER_SECONDS), what, gpu)


def _left_out(gpu: Gpu, listed: str, *, fatal: bool, locked: bool) -> Finding:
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
        fix=f"{change}\nto build only for other machines, set CUDA_VISIBLE_DEVICES=-1",
    )
