"""Judge whether a compiled package fits a stack: by the label in its version, and by what its binaries link to."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from provisioner.rules.architectures import Architecture
from provisioner.rules.known_packages import KnownPackage
from provisioner.rules.stack import Stack
from provisioner.rules.versions import Version, dotted, undotted, version

_OLDEST_GLIBC = (2, 17)
# A manylinux tag promises a libstdc++ too. The oldest tag for a GLIBCXX version, from auditwheel's policies.
_GLIBC_FOR_GLIBCXX = {(3, 4, 19): (2, 17), (3, 4, 22): (2, 24), (3, 4, 24): (2, 27), (3, 4, 28): (2, 31)}
_GLIBC_FOR_GLIBCXX |= {(3, 4, 29): (2, 34), (3, 4, 30): (2, 35), (3, 4, 33): (2, 39)}
_NEWEST_GLIBC = (2, 41)
# std::string in a mangled name, in the C++ library's old ABI. The new one spells it in the namespace __cxx11.
_OLD_STRING = re.compile(r"(?:RK|E)Ss")


@dataclass(frozen=True, kw_only=True)
class BinaryFacts:
    """What a shared library's file says of itself."""

    module: str
    """Its path below site-packages, with dots and without the suffix."""
    architectures: Sequence[str] = ()
    """Its device code, in torch's spelling."""
    glibc: Version = ()
    cuda: int = 0
    """The major version of the CUDA runtime that it links to, if it links to one by its usual name."""
    torch_symbols: Sequence[str] = ()
    """What it needs of torch's libraries."""


@dataclass(frozen=True, kw_only=True)
class Host:
    """What a binary has to run on. What is not known is not judged."""

    stack: Stack
    glibc: Version = ()
    cxx11_abi: bool | None = None
    numpy: str = ""
    torch_lacks: Callable[[Sequence[str]], str] = lambda symbols: ""
    """Returns the first of these symbols that the installed torch does not have."""


@dataclass(frozen=True)
class Misfit:
    cause: str
    reason: str


def label_misfit(label: str, host: Host) -> Misfit | None:
    """Judge a local version or a page's path, such as pt21cu118 or cu122torch2.3cxx11abiFALSE."""
    label, stack = label.lower(), host.stack
    torches, cuda = _torches_in(label), _cuda_in(label)
    abi = re.search(r"cxx11abi(true|false)", label)
    if re.search(r"(?<![a-z])(?:cpu|rocm)", label):
        return Misfit("built-without-cuda", "it is not a build for CUDA")
    fits = stack.torch[:2] in torches or ("andhigher" in label and any(each < stack.torch for each in torches))
    if torches and stack.torch and not fits:
        return Misfit("binary-torch-mismatch", f"it was made for torch {dotted(torches[0])}")
    if cuda and stack.torch_cuda and cuda[0] != stack.torch_cuda[0]:
        return Misfit("binary-cuda-runtime-mismatch", f"it was made for CUDA {cuda[0]}")
    if abi and host.cxx11_abi is not None and (abi[1] == "true") != host.cxx11_abi:
        return Misfit("cxx11-abi-mismatch", "it was made for the other C++ ABI")
    return None


def cuda_distance(label: str, stack: Stack) -> int:
    """Rank labels: the stack's own CUDA first, then earlier minors, then later ones."""
    own, cuda = stack.torch_cuda, _cuda_in(label.lower())
    if len(cuda) < 2 or len(own) < 2:
        return 0
    return own[1] - cuda[1] if cuda <= own else 100 + cuda[1]


def _torches_in(label: str) -> list[Version]:
    """Return the minors that a label may mean. torch210 is 2.1.0 to some makers, and 2.10 to others."""
    match = re.search(r"(torch|pyt|pt)[-_]?([12])(?:\.([0-9]+)|([0-9]{1,3}))", label)
    if not match:
        return []
    major, digits = int(match[2]), match[4] or ""
    minors = [match[3]] if match[3] else [digits[:-1]] if len(digits) == 3 else [digits]
    minors += [digits[0]] if len(digits) == 2 and match[1] != "pt" else []
    return [(major, int(minor)) for minor in minors]


def _cuda_in(label: str) -> Version:
    match = re.search(r"(?<![a-z])cu(?:da)?(1[0-9])(?:\.?([0-9]))?(?![0-9])", label)
    return () if not match else undotted(match[1] + match[2]) if match[2] else (int(match[1]),)


def binaries_misfit(binaries: Sequence[BinaryFacts], host: Host, package: KnownPackage) -> Misfit | None:
    """Judge a package's binaries, with what the catalogue knows of it."""
    kernels = package.kernels
    proof = [binary for binary in binaries if fnmatchcase(binary.module, kernels)]
    if kernels and not proof:
        return Misfit("built-without-cuda", f"it lacks the compiled module {kernels.replace('*', '')}")
    if misfit := next(filter(None, (_link_misfit(binary, host) for binary in binaries)), None):
        return misfit
    # A package may keep kernels for one generation of GPU in a module of their own.
    code = device_code(proof) or device_code(binaries)
    if package.any_gpu or (package.prebuilt and not kernels):
        return None
    if not code:
        return Misfit("built-without-cuda", "it has no device code") if kernels else None
    for gpu in host.stack.gpus:
        if not any(Architecture.parse(entry).serves(gpu) for entry in code):
            return Misfit("binary-missing-gpu-arch", f"it has no code for {gpu}, only for {', '.join(code)}")
    return None


def _link_misfit(binary: BinaryFacts, host: Host) -> Misfit | None:
    symbols, cuda = binary.torch_symbols, host.stack.torch_cuda
    if host.glibc and binary.glibc > host.glibc:
        return Misfit("glibc-too-old", f"it needs glibc {dotted(binary.glibc)}, and there is {dotted(host.glibc)}")
    if not symbols:
        return None
    if binary.cuda and cuda and binary.cuda != cuda[0]:
        return Misfit("binary-cuda-runtime-mismatch", f"it was made for CUDA {binary.cuda}")
    new_abi = any("__cxx11" in symbol for symbol in symbols)
    if host.cxx11_abi is (not new_abi) and (new_abi or any(map(_OLD_STRING.search, symbols))):
        return Misfit("cxx11-abi-mismatch", "it was made for the other C++ ABI")
    if lacking := host.torch_lacks(symbols):
        return Misfit("binary-torch-mismatch", f"it was made for another torch: this one has no {lacking[:80]}")
    return None


def uses_stable_abi(binaries: Sequence[BinaryFacts], *, is_abi3: bool) -> bool:
    """Tell whether binaries need only torch's C functions, which later releases keep."""
    symbols = [symbol for binary in binaries for symbol in binary.torch_symbols]
    return bool(symbols or (is_abi3 and binaries)) and all(
        each.startswith(("aoti_torch_", "torch_")) for each in symbols
    )


def device_code(binaries: Iterable[BinaryFacts]) -> tuple[str, ...]:
    return in_order(entry for binary in binaries for entry in binary.architectures)


def in_order(architectures: Iterable[str]) -> tuple[str, ...]:
    """Sort architectures, and drop one that is also there with PTX."""
    found = set(architectures)
    return tuple(sorted((each for each in found if f"{each}+PTX" not in found), key=lambda each: (version(each), each)))


def glibc_floor(symbol_versions: Iterable[str]) -> Version:
    """Return the oldest glibc that has these symbol versions, such as GLIBC_2.14 and GLIBCXX_3.4.21."""
    floors: list[Version] = []
    for text in symbol_versions:
        library, _, number = text.partition("_")
        floors.append(_OLDEST_GLIBC)
        if library == "GLIBC":
            floors.append(version(number)[:2])
        elif library == "GLIBCXX":
            fitting = (glibc for newest, glibc in _GLIBC_FOR_GLIBCXX.items() if version(number) <= newest)
            floors.append(next(fitting, _NEWEST_GLIBC))
    return max(floors, default=())


def uses_cxx11_abi(stack: Stack) -> bool | None:
    """Tell which C++ ABI a torch has that is not installed yet. Windows has only one."""
    if stack.windows or not stack.torch_origin:
        return None
    if stack.torch_origin == "wheel":
        return stack.torch >= (2, 7) or (stack.torch >= (2, 6) and stack.torch_cuda >= (12, 6))
    return stack.torch_origin == "conda-forge"
