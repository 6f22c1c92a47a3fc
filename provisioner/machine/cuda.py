"""Find every nvcc on this machine, the one that torch will use, and cuDNN."""

import glob
import os
import re
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from provisioner import process
from provisioner.machine.programs import TIMEOUT, Program, locate, probe_program, split_words, text_of
from provisioner.machine.python import Python
from provisioner.portable.plan import WINDOWS, Problem
from provisioner.portable.toolkits import NVCC, Toolkit, candidates, inspect, layout
from provisioner.rules.stack import NvccLimits
from provisioner.rules.versions import Span, Version, dotted, undotted

CUDNN_VARIABLES = ("CUDNN_HOME", "CUDNN_PATH")
"""torch reads the first of these that is set."""
_DEFAULT = "C:/Program Files/NVIDIA GPU Computing Toolkit/CUDA/v*.*" if WINDOWS else "/usr/local/cuda"
_VERSION = r"release ([0-9]+\.[0-9]+)(?:, V([0-9]+(?:\.[0-9]+)+))?"


def read_limits(nvcc: str, include: str) -> NvccLimits:
    """Read the compilers and GPUs that an nvcc accepts. `include` is the toolkit's header folder, or empty."""
    header = text_of(Path(include, "crt", "host_config.h")) if include else ""
    listing = process.run([nvcc, "--list-gpu-arch"], timeout=TIMEOUT)
    return parse_limits(header, listing.output if listing.ok else "")


def parse_limits(header: str, listing: str) -> NvccLimits:
    architectures = re.findall(r"^\s*compute_([0-9]{2,3})[a-z]?\s*$", listing, re.M)
    return NvccLimits(
        gcc_max=_newest_gcc(header),
        msvc=_toolsets(header),
        architectures=tuple(sorted(set(map(undotted, architectures)))),
    )


def _newest_gcc(header: str) -> Version:
    match = re.search(r"^[ \t]*#[ \t]*if[ \t(]+__GNUC__ *>(=?) *([0-9]{1,3})\b", header, re.M)
    return (int(match[2]) - bool(match[1]),) if match else ()


def _toolsets(header: str) -> Span | None:
    match = re.search(r"^[ \t]*#[ \t]*if[ \t(]+_MSC_VER *< *([0-9]{4})[ |()]+_MSC_VER *>(=?) *([0-9]{4})", header, re.M)
    if not match:
        return None
    # _MSC_VER 19NN is toolset 14.NN.
    return Span((14, max(int(match[1]) - 1900, 0)), (14, int(match[3]) - bool(match[2]) - 1900))


@dataclass(frozen=True, kw_only=True)
class Cudnn:
    include: Path
    library: Path | None
    """None where only the headers are installed."""
    from_wheel: bool = False


def find_cudnn(python: Python, toolkit: str) -> Cudnn | None:
    """Return the first whole cuDNN, or else the first headers. `toolkit` is CUDA's folder, or empty."""
    # NVIDIA's wheels have libcudnn.so.9 and no libcudnn.so.
    pattern = "cudnn.lib" if sys.platform == "win32" else "libcudnn.so*"
    found = [
        Cudnn(
            include=include,
            library=next((file for folder in folders for file in sorted(folder.glob(pattern))), None),
            from_wheel=include.parent in python.nvidia_wheels,
        )
        for include, folders in _cudnn_places(python, toolkit)
        if os.path.isfile(include / "cudnn.h")
    ]
    return min(found, key=lambda cudnn: not cudnn.library, default=None)


def _cudnn_places(python: Python, toolkit: str) -> Iterator[tuple[Path, list[Path]]]:
    named = [python.environ.get(name, "") for name in CUDNN_VARIABLES]
    own = [python.prefix, os.path.join(python.prefix, "Library")] if python.prefix else []
    # The wheel's is first, since torch has loaded that one by the time that an extension asks for any.
    for root in (*python.nvidia_wheels, *map(Path, filter(None, (*named, *own, toolkit)))):
        yield root / "include", [root / "lib64", root / "lib" / "x64", root / "lib"]
    if sys.platform == "linux":
        triple = f"{os.uname().machine}-linux-gnu"
        for include in (Path("/usr/include", triple), Path("/usr/include")):
            yield include, [Path("/usr/lib", triple), Path("/usr/lib64")]


@dataclass(frozen=True, kw_only=True)
class Root:
    """The folder that torch takes for the toolkit."""

    path: str = ""
    source: str = ""
    """A variable's name, "PATH", "default" or "torch"; empty where torch finds no toolkit."""
    exists: bool = False
    meant: str = ""
    """A toolkit that a wrong value names or lies in."""


@dataclass(frozen=True, kw_only=True)
class Nvcc(Program):
    found_by: str = ""
    toolkit: Toolkit | None = None
    """Where it really lives, behind links and wrappers."""
    home: str = ""
    """What to set CUDA_HOME to for it."""
    has_profile: bool = False
    """Whether it was traced to NVIDIA's own files."""
    stray_link: bool = False
    """nvcc looks for its parts beside the path that it is called by, so a link from elsewhere compiles nothing."""


@dataclass(frozen=True, kw_only=True)
class Cuda:
    root: Root = Root()
    at_root: Nvcc | None = None
    """The nvcc whose version torch checks."""
    used: Nvcc | None = None
    """The nvcc that compiles: the same, unless PYTORCH_NVCC names another."""
    on_path: Nvcc | None = None
    found: tuple[Nvcc, ...] = ()
    """One for each toolkit."""
    limits: NvccLimits = field(default_factory=NvccLimits)


def choose_root(environ: Mapping[str, str]) -> Root:
    """Search for the toolkit as torch does, for when torch cannot be asked or has not answered yet."""
    for name in ("CUDA_HOME", "CUDA_PATH"):
        if environ.get(name):
            return root_at(environ[name], name)
    if nvcc := locate("nvcc", environ):
        return root_at(os.path.dirname(os.path.dirname(nvcc)), "PATH")
    usual = glob.glob(_DEFAULT)
    return root_at(usual[0], "default") if usual and os.path.exists(usual[0]) else Root()


def root_at(path: str, source: str) -> Root:
    parts = [os.path.expandvars(os.path.expanduser(part.strip().strip("\"'"))) for part in path.split(os.pathsep)]
    near = [os.path.normpath(os.path.join(part, up)) for part in parts if part for up in (".", "..", "../..")]
    meant = next((folder for folder in near if os.path.isfile(os.path.join(folder, "bin", NVCC))), "")
    return Root(path=path, source=source, exists=os.path.exists(path), meant=meant)


def probe_cuda(root: Root, prefix: str, environ: Mapping[str, str], *, overridable: bool = True) -> Cuda:
    """Find and describe every nvcc. `overridable` says whether this torch reads PYTORCH_NVCC."""
    own = _nvcc_in(root.path, environ) if root.path else ""
    named = _read_pytorch_nvcc(environ) if overridable else ""
    override, first = locate(named, environ) if named else "", locate("nvcc", environ)
    places = [(own, root.source), (override, "PYTORCH_NVCC"), (first, "PATH")]
    places += [
        (_nvcc_in(os.path.join(prefix, folder), environ), "the environment") for folder in ("", "Library") if prefix
    ]
    places += [(place if os.path.isfile(place) else _nvcc_in(place, environ), by) for place, by in candidates(environ)]
    places.append((_nvcc_in(root.meant, environ) if root.meant else "", root.source))
    sources = {_normal_path(path): (path, by) for path, by in reversed(places) if os.path.basename(path)}
    with ThreadPoolExecutor(8) as pool:
        probes = {key: pool.submit(_probe_nvcc, path, by, environ) for key, (path, by) in sources.items()}
    asked = {key: probe.result() for key, probe in probes.items()}
    at_root = asked[_normal_path(own)] if own else None
    used = Nvcc(name=named, found_by="PYTORCH_NVCC") if named else at_root
    if override:
        used = asked[_normal_path(override)]
    distinct: dict[str, Nvcc] = {}
    for nvcc in (used, *(asked[_normal_path(path)] for path, _ in places if os.path.basename(path))):
        if nvcc and nvcc.path:
            distinct.setdefault(identity(nvcc), nvcc)
    limits = read_limits(used.path, used.toolkit.include) if used and used.toolkit else NvccLimits()
    flags = " ".join(environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"))
    return Cuda(
        root=root,
        at_root=at_root,
        used=used,
        on_path=asked[_normal_path(first)] if first else None,
        found=tuple(distinct.values()),
        limits=replace(limits, any_compiler="-allow-unsupported-compiler" in flags),
    )


def identity(nvcc: Nvcc) -> str:
    """Return a key that is the same for every link to one nvcc, and every wrapper of it."""
    return _normal_path(os.path.realpath(nvcc.toolkit.nvcc if nvcc.toolkit else nvcc.path))


def _normal_path(path: str) -> str:
    return os.path.normcase(os.path.abspath(path))


def _nvcc_in(root: str, environ: Mapping[str, str]) -> str:
    folder = os.path.join(root, "bin")
    path = os.path.join(folder, NVCC)
    return path if os.path.isfile(path) else locate("nvcc", {"PATH": folder}) if os.path.isdir(folder) else ""


def _read_pytorch_nvcc(environ: Mapping[str, str]) -> str:
    """Return the nvcc in PYTORCH_NVCC, which may stand behind a launcher such as ccache."""
    text = environ.get("PYTORCH_NVCC", "").strip()
    if not text or os.path.isfile(text):
        return text
    command = split_words(text)
    if len(command) > 1 and locate(command[0], environ):
        return next((word for word in command if os.path.basename(word).lower().startswith("nvcc")), command[0])
    return command[0]


def _probe_nvcc(path: str, found_by: str, environ: Mapping[str, str]) -> Nvcc:
    program = probe_program(path, environ, _VERSION)
    if not program.path:
        program = replace(program, path=path, problem="is not executable")
    if not program.version:
        return Nvcc(**vars(program), found_by=found_by)
    try:
        toolkit = inspect(path)
    except Problem:
        root = os.path.dirname(os.path.dirname(path))
        toolkit = Toolkit(root, path, dotted(program.version), *layout(root))
    called, real, traced = (_has_profile(file) for file in (path, os.path.realpath(path), toolkit.nvcc))
    stray, above = real and not called, os.path.dirname(os.path.dirname(path))
    home = above if not stray and layout(above)[0] else toolkit.root
    return Nvcc(**vars(program), found_by=found_by, toolkit=toolkit, home=home, has_profile=traced, stray_link=stray)


def _has_profile(nvcc: str) -> bool:
    return os.path.exists(os.path.join(os.path.dirname(nvcc), "nvcc.profile"))
