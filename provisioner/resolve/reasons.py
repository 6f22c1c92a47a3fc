"""Why each part of a stack was chosen."""

from collections.abc import Collection
from dataclasses import dataclass

from provisioner.resolve.catalog import channel_name
from provisioner.resolve.request import Request
from provisioner.resolve.search import Resolution
from provisioner.resolve.torch_sources import WheelPin
from provisioner.resolve.trial import BEST_GCC, BEST_PYTHON, Choice
from provisioner.rules.architectures import architecture_entries
from provisioner.rules.cuda import nearest_release, newest_cudnn
from provisioner.rules.msvc import toolset_range
from provisioner.rules.stack import COMPANIONS, Stack
from provisioner.rules.tables import span
from provisioner.rules.versions import Version, dotted


@dataclass(frozen=True)
class Reason:
    part: str
    choice: str
    why: str

    def __str__(self) -> str:
        return f"{self.part} {self.choice}: {self.why}"


def reasons(
    request: Request,
    resolution: Resolution,
    platform: str,
    *,
    gpus_from: str,
    kept: bool,
    driver_cuda: Version,
    why_wheels: str = "",
    missed: Collection[str] = (),
) -> list[Reason]:
    """Say why each part was chosen. `missed` names the parts that do not have the version the sources ask for."""
    best = "the nearest to the sources' versions" if {"cuda", "torch"} & set(missed) else ""
    choice = resolution.choices[platform]
    stack = choice.stack
    cuda = dotted(stack.cuda[:2])

    why_cuda = f"the newest{f' CUDA {request.cuda[0]}' if request.cuda else ''} with a torch that fits"
    if len(request.cuda) > 1:
        why_cuda = "as asked" if len(request.cuda) == 2 or resolution.toolkit == "nvidia" else "as asked, to the minor"
    elif kept:
        why_cuda = "as locked"
    elif best:
        why_cuda = best
    elif driver_cuda and not request.cuda:
        why_cuda += f", on a driver for CUDA {dotted(driver_cuda)}"
        if stack.cuda[0] == driver_cuda[0] and stack.cuda[:2] <= driver_cuda[:2]:
            why_cuda += " (a later minor, by --cuda, runs too, but not its PTX)"
    source = {"system": "each machine's installed toolkit", "nvidia": resolution.channels[0]}
    why_cuda += f"; nvcc from {source.get(resolution.toolkit, 'conda-forge')}"

    why_torch = "as asked" if len(request.torch) > 1 else f"{best or 'the newest'} that fits"
    if len(resolution.choices) > 1 and len(request.torch) < 2:
        why_torch += " every platform"
    if kept and len(request.torch) < 2:
        why_torch = "as locked (a bare update looks for a newer one)"
    if stack.torch_cuda == stack.cuda[:2]:
        why_torch += f"; built for CUDA {cuda}"
    else:
        why_torch += f"; built for CUDA {dotted(stack.torch_cuda)}, the nearest older minor, as none for {cuda} fits"
    if resolution.torch_from == "wheels":
        since = f", since {why_wheels}" if why_wheels else ""
        why_torch += f"; a wheel from {_index_name(choice.wheels[0])}{since}"
    else:
        why_torch += f"; from {channel_name(choice.packages['pytorch'].channel)}"

    why_python = f"{dotted(BEST_PYTHON)} suits most existing code"
    if stack.python[:2] != BEST_PYTHON:
        why_python += ", and this is the nearest that fits"
    last = newest_cudnn(stack)
    return [
        Reason("CUDA", dotted(stack.cuda), why_cuda),
        Reason("torch", choice.torch_version, why_torch),
        *_explain_companions(resolution, choice),
        Reason("Python", dotted(stack.python[:2]), "as asked" if len(request.python) > 1 else why_python),
        _explain_compiler(request, stack),
        Reason(
            "cuDNN",
            dotted(stack.cudnn[:3]),
            ("comes with torch's wheel" if "cudnn" not in choice.packages else f"for CUDA {cuda}")
            + (f"; after {dotted(last)} it drops the oldest target GPU" if last else ""),
        ),
        Reason("GPUs", ", ".join(architecture_entries(stack)), _describe_gpus(stack, gpus_from)),
    ]


def _explain_companions(resolution: Resolution, choice: Choice) -> list[Reason]:
    made, beside = "made for this torch; a wheel", ""
    if resolution.torch_from == "conda":
        beside = "; it loads beside conda's torch, whose release and CUDA it shares"
    return [
        Reason(pin.name, pin.version.removeprefix("=="), f"{made} from {_index_name(pin)}{beside}")
        for pin in choice.wheels
        if pin.name in COMPANIONS
    ]


def _index_name(pin: WheelPin) -> str:
    return pin.index or "the project's Python index"


def _explain_compiler(request: Request, stack: Stack) -> Reason:
    if stack.windows:
        why = "the toolsets that nvcc, Microsoft's standard library and torch all accept; each machine brings its own"
        return Reason("MSVC", str(toolset_range(stack)), why)
    why = "as asked" if request.gcc else f"nvcc takes {span(nearest_release(stack.cuda)['gcc'])}"
    if not request.gcc:
        why += (
            f"; {BEST_GCC} or older compiles more existing code" if stack.gcc[0] <= BEST_GCC else "; no older one fits"
        )
    return Reason("gcc", dotted(stack.gcc[:2]), f"{why}; glibc {dotted(stack.glibc)} headers")


def _describe_gpus(stack: Stack, origin: str) -> str:
    names = ", ".join(dict.fromkeys(gpu.name for gpu in stack.gpus if gpu.name))
    return f"{origin}: {names}" if names else origin
