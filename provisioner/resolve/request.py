"""What a user asks for, read from the way people type it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import TypeVar

from provisioner.errors import BadInput
from provisioner.process import quote
from provisioner.redact import refuse_credentials
from provisioner.rules.architectures import parse_gpu
from provisioner.rules.cuda import newest_cuda_for, oldest_driver
from provisioner.rules.stack import PLATFORMS, Gpu
from provisioner.rules.versions import Version, dotted, driver_text, undotted, version

SOURCES = ("conda-forge", "nvidia", "system")
TORCH_SOURCES = ("conda", "wheels")
MAX_TEXT = 500
MAX_VALUES = 64
_NUMBERS = r"[0-9]{1,4}(?:\.[0-9]{1,4}){0,2}"
_PLATFORM_NAMES = {
    **{name: name for name in PLATFORMS},
    **dict.fromkeys(("linux", "linux64", "linux-x86-64"), "linux-64"),
    **dict.fromkeys(("win", "win64", "windows", "win-amd64"), "win-64"),
    **dict.fromkeys(("aarch64", "linux-arm64"), "linux-aarch64"),
}
_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class Request:
    """An empty value leaves the choice to provision."""

    cuda: Version = ()
    torch: Version = ()
    python: Version = ()
    gcc: Version = ()
    driver: Version = ()
    """The oldest NVIDIA driver that the stack has to run on. It takes the place of this machine's."""
    toolkit: str = ""
    """One of SOURCES."""
    torch_from: str = ""
    """One of TORCH_SOURCES. A project stores only "wheels": one that stores nothing stays with conda."""
    platforms: tuple[str, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    packages: tuple[str, ...] = ()
    channels: tuple[str, ...] = ()
    scan: bool = True
    ccache: bool = True

    def command(self, verb: str, *more: str) -> str:
        """Return the command that asks for this."""
        versions = {"--cuda": self.cuda, "--torch": self.torch, "--python": self.python, "--gcc": self.gcc}
        flags = [(flag, dotted(value)) for flag, value in versions.items() if value]
        flags += [("--driver", driver_text(self.driver))] if self.driver else []
        flags += [("--toolkit", self.toolkit)] if self.toolkit else []
        flags += [("--torch-from", self.torch_from)] if self.torch_from else []
        flags += [("--platform", platform) for platform in self.platforms]
        flags += [("--gpu", gpu_text(gpu)) for gpu in self.gpus]
        flags += [("--with", package) for package in self.packages]
        flags += [("--channel", channel) for channel in self.channels]
        return f"provision {verb} {quote([*(word for flag in flags for word in flag), *more])}".strip()


def gpu_text(gpu: Gpu) -> str:
    """Return the GPU's name where that tells its capability, else the capability."""
    try:
        return gpu.name if parse_gpu(gpu.name).entry == gpu.entry else gpu.entry
    except ValueError:
        return gpu.entry


def parse_cuda(text: str) -> Version:
    plain = _bare_version(text, "cuda", "cu")
    if re.fullmatch("[0-9]{3}", plain):
        return undotted(plain)
    return _parse_version(text, plain, "CUDA", "12, 12.9 or cu129")


def parse_torch(text: str) -> Version:
    plain, plus, build = _bare_version(text, "pytorch", "torch").partition("+")
    if plus:
        fix = f"--torch {plain} --cuda {build}" if re.fullmatch("cu[0-9]{3}", build) else f"--torch {plain}"
        raise BadInput(f"--torch takes a version alone, and --cuda chooses the build: {text}", fix=fix)
    return _parse_version(text, plain, "torch", "2.5 or 2.5.1")


def parse_torch_from(text: str) -> str:
    name = _check_text(text).lower()
    name = {"wheel": "wheels", "pip": "wheels", "pypi": "wheels", "conda-forge": "conda"}.get(name, name)
    if name not in TORCH_SOURCES:
        raise BadInput(f"torch cannot come from {text!r}", evidence=f"the sources are {' and '.join(TORCH_SOURCES)}")
    return name


def parse_python(text: str) -> Version:
    plain = _bare_version(text, "python", "py", "cp")
    numbers = _parse_version(text, re.sub("^3([0-9]{1,2})$", r"3.\1", plain), "Python", "3.12")
    if numbers[:2] < (3, 8) and numbers != (3,):
        raise BadInput(f"Python {dotted(numbers)} is too old: the activation scripts need 3.8 or newer")
    return numbers


def parse_gcc(text: str) -> Version:
    return _parse_version(text, _bare_version(text, "gcc", "g++"), "gcc", "11 or 12.4")


def parse_driver(text: str) -> Version:
    numbers = _parse_version(text, _bare_version(text, "driver", "r"), "driver", "535 or 535.104.05")
    if not newest_cuda_for(numbers, windows=False):
        oldest = driver_text(oldest_driver((11,), windows=False))
        raise BadInput(
            f"there is no stack for the driver {text.strip()}",
            evidence=f'CUDA 11 needs {oldest} or newer; give nvidia-smi\'s "Driver Version", not its "CUDA Version"',
        )
    return numbers


def parse_platform(text: str) -> str:
    name = _check_text(text).lower().replace("_", "-")
    if name not in _PLATFORM_NAMES:
        near = get_close_matches(name, PLATFORMS, 1, 0.7)
        raise BadInput(
            f"there is no CUDA stack for the platform {text!r}",
            evidence=f"the platforms with CUDA are {', '.join(PLATFORMS)}",
            fix=f"--platform {near[0]}" if near else "",
        )
    return _PLATFORM_NAMES[name]


def parse_gpus(texts: Iterable[str]) -> tuple[Gpu, ...]:
    """Read GPUs. Each text is one, or several in the style of TORCH_CUDA_ARCH_LIST."""
    separator = r"\s*;\s*|(?<=[0-9]\.[0-9])[, ]\s*(?=[0-9])|\s*,\s*(?![0-9]$)|(?<=[^0-9][0-9]{2}),"
    parts = (part for text in texts for part in re.split(separator, _check_text(text).strip(";")))
    return parse_each(parts, _parse_one_gpu)


def parse_channel(text: str) -> str:
    channel = _check_text(text).rstrip("/")
    refuse_credentials(channel)
    if not re.fullmatch(r"[\w.~+%:/\\-]+", channel) or channel.startswith("-"):
        raise BadInput(f"{text!r} is not a channel's name or URL")
    return channel if re.match(r"[\w+]+:|[./~\\]", channel) else channel.lower()


def parse_package(text: str) -> str:
    refuse_credentials(text)
    return _check_text(text)


def parse_each(texts: Iterable[str], parse: Callable[[str], _T]) -> tuple[_T, ...]:
    values = list(texts)
    if len(values) > MAX_VALUES:
        raise BadInput(f"an option is given {len(values)} values; the limit is {MAX_VALUES}")
    return tuple(dict.fromkeys(map(parse, values)))


def _parse_one_gpu(text: str) -> Gpu:
    try:
        return parse_gpu(text)
    except ValueError as error:
        raise BadInput(
            f"cannot tell which GPU {text!r} is",
            evidence=str(error),
            fix="--gpu 8.6, with the number from: nvidia-smi --query-gpu=compute_cap --format=csv",
        ) from None


def _check_text(text: str) -> str:
    if len(text) > MAX_TEXT:
        raise BadInput(f"a value is {len(text)} characters long; the limit is {MAX_TEXT}")
    stripped = text.strip().strip("\ufeff")
    if not stripped.replace("\xa0", " ").isprintable():
        raise BadInput(f"{text!r} holds a control character")
    return stripped


def _bare_version(text: str, *names: str) -> str:
    """Return a version without the name, "v" or "==" before it and the ".*" or ".x" after it."""
    prefix = "|".join(map(re.escape, names))
    return re.sub(rf"^(?:{prefix})?[\s_=-]*v?|\.[*x]$", "", _check_text(text).lower())


def _parse_version(text: str, plain: str, what: str, examples: str) -> Version:
    if not re.fullmatch(_NUMBERS, plain):
        raise BadInput(f"{text!r} is not a {what} version", evidence=f"write it like {examples}")
    return version(plain)
