"""The NVIDIA driver and the GPUs."""

import re
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from provisioner import process
from provisioner.folders import on_path
from provisioner.rules.architectures import parse_gpu
from provisioner.rules.stack import Gpu
from provisioner.rules.versions import Version, cuda_version, driver_text, version

_TIMEOUT = 10


@dataclass(frozen=True, kw_only=True)
class Driver:
    version: Version = ()
    """Empty where there is no driver."""
    cuda: Version = ()
    gpus: tuple[Gpu, ...] = ()
    problem: str = ""
    """Why a driver that seems to be installed did not answer."""
    timed_out: bool = False

    @property
    def release(self) -> str:
        return driver_text(self.version)


@cache
def probe_driver() -> Driver:
    driver = _within_timeout(_ask_nvml) or _ask_nvidia_smi()
    if driver.version and sys.platform == "linux":
        return _within_timeout(lambda: _with_forward_compatibility(driver)) or driver
    return driver


def _within_timeout(question: Callable[[], Driver | None]) -> Driver | None:
    answers: list[Driver | None] = []
    # A wedged driver blocks inside the library, where nothing can interrupt it.
    asker = threading.Thread(target=lambda: answers.append(question()), daemon=True)
    asker.start()
    asker.join(_TIMEOUT)
    if asker.is_alive():
        return Driver(problem=f"the driver's library did not answer in {_TIMEOUT} s", timed_out=True)
    return next(iter(answers), None)


def _with_forward_compatibility(driver: Driver) -> Driver | None:
    """Raise the driver's CUDA version if a newer libcuda, such as a container's cuda-compat, starts on it."""
    import ctypes

    with suppress(OSError, AttributeError):
        library, number = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        failed = library.cuDriverGetVersion(ctypes.byref(number))
        if not failed and cuda_version(number.value) > driver.cuda and not library.cuInit(0):
            return replace(driver, cuda=cuda_version(number.value))
    return None


def _ask_nvml() -> Driver | None:
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        gpus = tuple(
            Gpu(
                name=pynvml.nvmlDeviceGetName(handle),
                capability=tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
            )
            for handle in handles
        )
        cuda = cuda_version(pynvml.nvmlSystemGetCudaDriverVersion())
        return Driver(version=version(pynvml.nvmlSystemGetDriverVersion()), cuda=cuda, gpus=gpus)
    except pynvml.NVMLError:
        return None


def _ask_nvidia_smi() -> Driver:
    """Ask nvidia-smi, which WSL and some containers have where the driver's library cannot be loaded."""
    program = on_path("nvidia-smi")
    if not program:
        return Driver()
    # Drivers before about 510 do not know compute_cap; then the name has to tell.
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):
        result = process.run([program, f"--query-gpu={fields}", "--format=csv,noheader"], timeout=_TIMEOUT)
        if result.timed_out:
            return Driver(problem=f"nvidia-smi did not answer in {_TIMEOUT} s", timed_out=True)
        rows = re.findall(r"^(.+?), *([0-9]{3}[0-9.]+)(?:, *(.*?))?\s*$", result.output, re.M) if result.ok else []
        if rows:
            break
    overview = process.run([program], timeout=_TIMEOUT).output
    driver, cuda = (re.search(rf"{name} Version *: *([0-9.]+)", overview) for name in ("Driver", "CUDA(?: UMD)?"))
    if not (rows or driver):
        return Driver(problem=result.output.strip().partition("\n")[0] or "nvidia-smi printed nothing")
    return Driver(
        version=version(rows[0][1] if rows else driver[1] if driver else ""),
        cuda=version(cuda[1]) if cuda else (),
        gpus=tuple(gpu for name, _, capability in rows if (gpu := _gpu(name, version(capability)))),
    )


def _gpu(name: str, capability: Version) -> Gpu | None:
    try:
        return Gpu(name=name, capability=capability or parse_gpu(name).capability)
    except ValueError:
        return None
