"""What went wrong when an entry point was started, and what kind of fault that is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

_LACKS = {
    "a GPU": re.compile(
        r"(?i)no NVIDIA driver|no CUDA GPUs?|CUDA driver|libcuda\.so|nvcuda\.dll|nvml|no CUDA-capable|0 active drivers"
        r"|cudaErrorInsufficientDriver|cudaErrorNoDevice|cuda\.is_available|(?:CUDA|GPU)s? (?:is |are )?"
        r"(?:not available|unavailable|required)|requires? (?:an? )?(?:CUDA|GPU)|no GPU"
    ),
    "a display": re.compile(r"(?i)\$?DISPLAY\b|X server|platform plugin|'headless' is currently running"),
}
_ABSENT_NAMES = (
    (re.compile(r"cannot import name '(\w+)' from (?:partially initialized module )?'([\w.]+)'"), r"\2.\1"),
    (re.compile(r"module '([\w.]+)' has no attribute '(\w+)'"), r"\1.\2"),
    (re.compile(r"`np\.(\w+)` was removed"), r"numpy.\1"),
)
_NUMPY_ABI = re.compile(
    r"numpy\.\S*multiarray\S* failed to import|numpy\.\w+ size changed|_ARRAY_API|using NumPy 1|Numpy is not available"
)
_CUDA_LIBRARY = re.compile(r"lib(?:cu|nv|nccl|torch|c10)")
_REFUSED_LIBRARY = re.compile(r"(/[^:\n]+): (?:invalid ELF header|file too short|cannot read file data|ELF )")
NOT_BUILT = "JitNotAllowed"
"""What the probe raises in place of a compile."""


class Frame(NamedTuple):
    file: str
    line: int
    importing: str
    """The module whose import this frame is. Empty within a function."""


@dataclass(frozen=True, kw_only=True)
class Cause:
    """One exception, or a crash."""

    kind: str
    message: str
    missing: str = ""
    """The module that was not found."""
    owner: str = ""
    """The file of the module that lacks a name or a submodule."""
    frames: Sequence[Frame] = ()
    """The outermost first."""
    statement: str = ""
    """The line that raised it."""

    @property
    def text(self) -> str:
        first = next(iter(self.message.strip().splitlines()), "")
        return f"{self.kind}: {re.sub(r' [(][^()]*[.]py[)]$', '', first)[:300]}".rstrip(": ")

    @property
    def absent(self) -> str:
        """The dotted name that does not exist, if that is the fault."""
        named = (match.expand(name) for pattern, name in _ABSENT_NAMES if (match := pattern.search(self.message)))
        return self.missing or next(named, "")

    @property
    def refused_library(self) -> str:
        """The file that the loader found, and could not read as a library."""
        match = _REFUSED_LIBRARY.search(self.message)
        return match[1] if match else ""

    @property
    def absent_library(self) -> str:
        """The name of the library that the loader did not find."""
        match = re.search(r"(lib[\w.+-]+): cannot open shared object file", self.message)
        return match[1] if match else ""

    @property
    def lacks_system_library(self) -> bool:
        return bool(self.absent_library) and not _CUDA_LIBRARY.match(self.absent_library)

    @property
    def quoted_files(self) -> list[str]:
        """The files that the message points into, as TorchScript's does. They are in no frame."""
        return re.findall(r'File "([^"\n]+)", line [0-9]', self.message)

    @property
    def needs_other_numpy(self) -> bool:
        return bool(_NUMPY_ABI.search(self.message))

    @property
    def lacks(self) -> str:
        """What this machine or this clone would need, where no package is at fault."""
        if self.missing:
            return ""
        others = {"FileNotFoundError": "data", "URLError": "the network", "ConnectionError": "the network"}
        others["OwnCodeNotAllowed"] = "a real run"
        if self.kind == "SystemExit" and any(frame.file.endswith("argparse.py") for frame in self.frames):
            return "its arguments"
        said = self.message[:2000] + (f" {self.statement}" if self.kind == "AssertionError" else "")
        found = next((what for what, pattern in _LACKS.items() if pattern.search(said)), "")
        # A missing library is no data, nor is a compiler's missing source or program.
        compiles = any(frame.file.endswith("cpp_extension.py") for frame in self.frames)
        is_code = compiles or re.search(r"\.(?:so|dll|pyd)\b", said)
        return found or ("a build" if self.kind == NOT_BUILT else "" if is_code else others.get(self.kind, ""))


@dataclass(frozen=True, kw_only=True)
class Fault:
    causes: Sequence[Cause]
    """The first exception, then each one that was raised while it was being handled."""
    traceback: str = ""

    @property
    def real(self) -> Cause:
        """The first exception, unless that only led to a fallback which is there, and is broken."""
        return next((each for each, then in pairwise(self.causes) if not _falls_back(each, then)), self.causes[-1])

    @property
    def lacks(self) -> str:
        return self.causes[-1].lacks or self.real.lacks


def _falls_back(cause: Cause, then: Cause) -> bool:
    files = [frame.file for frame in then.frames]
    handler = cause.frames[0].file if cause.frames else ""
    below = then.frames[files.index(handler) + 1 :] if handler in files else ()
    return bool(cause.missing and not then.missing and any(frame.importing for frame in below))
