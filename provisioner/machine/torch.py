"""An installed torch: what its files say, and what it answered when it was imported."""

import ast
import mmap
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from provisioner.machine.probe import ImportResult
from provisioner.rules.stack import Gpu, TorchOrigin
from provisioner.rules.versions import Version, dotted, undotted, version

_BUILDER = "torch.utils.cpp_extension"
# The constructor of c10::Error takes a std::string, which each ABI mangles in its own way.
_ERROR_CONSTRUCTOR = rb"_ZN3c105ErrorC2ENS_14SourceLocationE(NSt7__cxx11|Ss)"
# The text that torch.cuda.get_arch_list() splits.
_ARCHITECTURE_FLAGS = rb"sm_[0-9]{2,3}[af]?(?: (?:sm|compute)_[0-9]{2,3}[af]?)+ ?\0"


@dataclass(frozen=True, kw_only=True)
class Builder:
    """What torch.utils.cpp_extension says. None or an empty value is a question that it did not answer."""

    error: str = ""
    """Why it does not import."""
    cuda_home: str | None = None
    include_paths: tuple[str, ...] | None = None
    gcc_bounds: Mapping[str, tuple[Version, Version]] | None = None
    """By CUDA release: the oldest gcc that setuptools builds take, and the first that they refuse."""
    build_root: str = ""
    architecture_flags: tuple[str, ...] = ()
    architecture_error: str = ""


@dataclass(frozen=True, kw_only=True)
class Torch:
    folder: Path
    release: str = ""
    """As torch spells it, such as 2.5.1+cu118. Empty where its version.py cannot be read."""
    cuda: Version = ()
    cpu_only: bool = False
    rocm: str = ""
    origin: TorchOrigin | None = None
    cxx11_abi: bool | None = None
    """None on Windows, and where it cannot be read."""
    architectures: tuple[Version, ...] = ()
    """What its own kernels were built for. Empty where that cannot be read."""
    imported: bool = False
    """What follows is known only after an import."""
    error: str = ""
    """The exception that its import raised."""
    sees_gpu: bool | None = None
    gpus: tuple[Gpu, ...] = ()
    """Asked only where the driver's list may be another: with CUDA_VISIBLE_DEVICES, or without nvidia-smi."""
    libstdcxx: str = ""
    """The C++ library that the process loads."""
    builder: Builder = Builder()

    @property
    def version(self) -> Version:
        return version(self.release)


def describe_torch(
    folder: Path, prefix: Path, answers: Mapping[str, Any], imports: Mapping[str, ImportResult]
) -> Torch:
    """Describe a torch from its files and from the probe's answers, which outrank them."""
    imported, builder = imports.get("torch"), imports.get(_BUILDER, ImportResult())
    facts = {**_read_version_file(folder), **answers}
    release = str(facts.get("__version__", ""))
    kernels = " ".join(map(str, facts.get("built_for") or facts.get("arch_list", ()))) or _built_for(folder)
    bounds, includes = facts.get("gcc_bounds"), facts.get("include_paths")
    return Torch(
        folder=folder,
        release=release,
        cuda=version(str(facts.get("cuda"))),
        cpu_only="cuda" in facts and not facts["cuda"] and not facts.get("hip"),
        rocm=str(facts.get("hip") or ""),
        origin=_find_origin(folder, release, prefix),
        cxx11_abi=facts["cxx11_abi"] if "cxx11_abi" in facts else _cxx11_abi(folder),
        architectures=tuple(sorted(set(map(undotted, re.findall(r"sm_([0-9]{2,3})", kernels))))),
        imported=bool(imported and not imported.error),
        error=imported.error if imported else "",
        sees_gpu=facts.get("sees_gpu"),
        gpus=tuple(Gpu(name=name, capability=tuple(capability)) for name, capability in facts.get("gpus", ())),
        libstdcxx=facts.get("libstdcxx", ""),
        builder=Builder(
            error="" if builder.missing in ("torch", "torch.utils", _BUILDER) else builder.error,
            cuda_home=facts.get("cuda_home"),
            include_paths=None if includes is None else tuple(includes),
            gcc_bounds=None if bounds is None else _bounds(bounds, version(release)),
            build_root=facts.get("build_root", ""),
            architecture_flags=tuple(facts.get("architecture_flags", ())),
            architecture_error=facts.get("architecture_error", ""),
        ),
    )


def _read_version_file(folder: Path) -> dict[str, object]:
    """Read version.py, which alone names the CUDA: a wheel's metadata says 2.11.0 for 2.11.0+cu130."""
    values: dict[str, object] = {}
    with suppress(OSError, SyntaxError, ValueError):
        for statement in ast.parse((folder / "version.py").read_bytes()).body:
            match statement:
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=value))
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.Constant(value=value))
                ):
                    values[name] = value
    return {name: values[name] for name in ("__version__", "cuda", "hip") if name in values}


def _cxx11_abi(folder: Path) -> bool | None:
    symbol = _search(folder / "lib" / "libc10.so", _ERROR_CONSTRUCTOR)
    return symbol.endswith("cxx11") if symbol else None


def _built_for(folder: Path) -> str:
    libraries = (folder / "lib" / name for name in ("libtorch_python.so", "torch_python.dll"))
    return "".join(_search(library, _ARCHITECTURE_FLAGS) for library in libraries)


def _search(binary: Path, pattern: bytes) -> str:
    with (
        suppress(OSError, ValueError),
        binary.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        match = re.search(pattern, content)
        return match[0].decode() if match else ""
    return ""


def _bounds(table: Mapping[str, Any], torch: Version) -> dict[str, tuple[Version, Version]]:
    # Before torch 2 the upper bound was the last version taken.
    return {
        cuda: (tuple(low), (*high[:-1], high[-1] + 1) if torch < (2,) else tuple(high))
        for cuda, (low, high) in table.items()
    }


def _find_origin(folder: Path, release: str, prefix: Path) -> TorchOrigin | None:
    """Return who built torch. A conda package's build string tells, and its record's name holds that."""
    if folder.is_relative_to(prefix) and "+" not in release:
        for record in prefix.glob(f"conda-meta/pytorch-{dotted(version(release))}-*.json"):
            build = record.stem.rpartition("-")[2]
            return "pytorch" if build.startswith("py") else "conda-forge" if re.match("cuda|cpu", build) else None
    return "wheel" if any(folder.parent.glob("torch-*.dist-info")) else None
