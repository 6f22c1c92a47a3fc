"""Examine what a build made: whether it loads, which GPUs it has code for, and whether kernels were left out."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from provisioner.extensions import wheels
from provisioner.extensions.backend import Observed
from provisioner.extensions.request import Binary, Loading
from provisioner.extensions.session import Session
from provisioner.findings import Finding
from provisioner.machine.binaries import read_binary
from provisioner.machine.environment import RunLog
from provisioner.rendering import template_path
from provisioner.rules.architectures import Architecture
from provisioner.rules.known_packages import KnownPackages
from provisioner.rules.stack import Gpu
from provisioner.rules.versions import dotted, version
from provisioner.scan.tree import LIBRARY, Tree

_TIMEOUT = 600
_KERNEL = re.compile(rb"__global__|<<<")
_NOT_BUILT = re.compile(rf"docs?|examples?|samples?|tests?|bench(?:marks?)?|{LIBRARY.pattern}", re.IGNORECASE)
_BUILDS_CUDA = re.compile(r"(?i)cuda|nvcc")
_COMPILES_LATER = re.compile(
    rb"cpp_extension\.load|cpp_extension import[^)\n]*load|load_inline|_jit_compile|(?i:nvrtc)|Raw(?:Kernel|Module)"
)
_CMAKE_SWITCH = re.compile(r"(?i)\boption\(\s*(\w*_CUDA|CUDA)\s[^\n]*\bOFF\s*\)")
_COMMENT = re.compile(rb"#[^\n]*")
_SHOWN = 3


def examine(
    session: Session, folder: Path, paths: Sequence[Path], modules: Sequence[str], libraries: Sequence[Path]
) -> list[tuple[Binary, str]]:
    """Load each binary of an unpacked wheel. Return it with the output of a failed load.

    `modules` holds the import names that the build announced, and `libraries` what $ORIGIN resolves to once installed.
    """
    named = [(path, module_name(path, modules)) for path in paths]
    inherited = os.environ.get("LD_LIBRARY_PATH", "")
    search = {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [*map(str, libraries), inherited]))} if libraries else {}
    runner, plan = (
        RunLog(session.log.path, session.python_variables() | search, session.scratch),
        session.scratch / "load.json",
    )
    loads: list[tuple[Loading, str]] = []
    while pending := named[len(loads) :]:
        # One process loads as many as it can, since importing torch is the slow part. A failure counts only for
        # the first in its process: two modules that bind the same C++ type cannot share one.
        details = {"binaries": pending, "folder": folder, "stubs": driver_stubs(session)}
        plan.write_text(json.dumps(details, default=str), encoding="utf-8")
        result = runner.run([session.environment.python, template_path("build/load.py"), plan], timeout=_TIMEOUT)
        answers = re.findall(r"(?m)^provision-loading ([\w-]+)", result.output)
        ending = "did not end" if result.timed_out else f"ended with code {result.code}"
        loads += [(loading, "") for loading in answers]
        if not answers:
            loads.append(("failed", result.output.strip() or f"Python {ending}"))
    return [
        (Binary(path=path, module=module, loading=loading, architectures=_architectures(session, path)), output)
        for (path, module), (loading, output) in zip(named, loads, strict=True)
    ]


def driver_stubs(session: Session) -> list[str]:
    folders = session.environment.variables.get("LIBRARY_PATH", "").split(os.pathsep)
    return list(filter(os.path.isfile, (os.path.join(folder, "libcuda.so") for folder in folders if folder)))[:1]


def module_name(path: Path, modules: Sequence[str]) -> str:
    parts = [*path.parent.parts, path.name.partition(".")[0]]
    announced = [name for name in modules if parts[-len(name.split(".")) :] == name.split(".")]
    if announced:
        return max(announced, key=len)
    depth = next((index for index, folder in enumerate(path.parents) if not (folder / "__init__.py").is_file()), 0)
    return ".".join(parts[-depth - 1 :])


def _architectures(session: Session, path: Path) -> tuple[str, ...]:
    architectures = tuple(read_binary(path, path).architectures)
    if architectures and (program := session.log.which("cuobjdump")):
        # nvcc makes an image for each architecture even of a file whose kernels are all under a false #ifdef.
        images, kernels = (
            session.log.run([program, each, path], timeout=_TIMEOUT) for each in ("--list-elf", "--list-text")
        )
        if "ELF file" in images.output and kernels.ok and "text section" not in kernels.output:
            return ()
    return architectures


def shared_architectures(binaries: Sequence[Binary]) -> list[str]:
    """Return the architectures that every binary with device code has."""
    lists = [binary.architectures for binary in binaries if binary.architectures]
    entries = sorted({entry for listed in lists for entry in listed}, key=lambda entry: (version(entry), entry))
    return [entry for entry in entries if all({entry, f"{entry}+PTX"} & set(listed) for listed in lists)]


def missing_gpu_findings(binaries: Sequence[Binary], gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """Warn of each GPU that a binary with device code cannot run on."""
    for gpu in dict.fromkeys(gpus):
        lacking = [
            binary
            for binary in binaries
            if binary.architectures and not any(Architecture.parse(entry).serves(gpu) for entry in binary.architectures)
        ]
        if lacking:
            yield Finding(
                cause="binary-missing-gpu-arch",
                severity="warning",
                summary=f"{lacking[0].module} has no code for {gpu}"
                + (f", nor have {len(lacking) - 1} more" if lacking[1:] else ""),
                evidence=f"it is built for {', '.join(lacking[0].architectures)}",
                fix=f"unset PROVISION_ARCHS, and remove any fixed -gencode or -arch from the build script\n"
                f"or give --gpu {dotted(gpu.capability)} to `provision update`, or to `provision build --python`",
            )


def missing_proof(name: str, binaries: Sequence[Binary], known: KnownPackages) -> list[Finding]:
    """Warn where a known package was compiled without the module that holds its kernels."""
    kernels = package.kernels if (package := known.named(name)) else ""
    if not (kernels and binaries) or any(fnmatchcase(binary.module, kernels) for binary in binaries):
        return []
    summary = f"this build of {name} lacks {kernels.replace('*', '')}, which usually has its kernels"
    return [Finding(cause="built-without-cuda", severity="warning", summary=summary)]


def missing_kernels(
    folder: Path, unpacked: Path, binaries: Sequence[Binary], observed: Observed, variables: Mapping[str, str]
) -> list[Finding]:
    """Return an error if kernels gave no device code, or a warning if they may be compiled on first use."""
    if any(binary.architectures for binary in binaries) or variables.get("FORCE_CUDA") == "0":
        return []
    tree = Tree(folder, warn=False)
    compiled = [Path(source) for module in observed.modules for source in module.sources if source.endswith(".cu")]
    scripts = (tree.read(name) for name in ("setup.py", "pyproject.toml", "CMakeLists.txt", "meson.build"))
    knows_cuda = any(script and _BUILDS_CUDA.search(script.text) for script in scripts)
    candidates = [*compiled, *(_cuda_sources(tree) if binaries or knows_cuda else ())]
    source = next((file for file in candidates if file.is_file() and _KERNEL.search(file.read_bytes())), None)
    if not source:
        return []
    shipped = wheels.members(unpacked)
    code = ((unpacked / member).read_bytes() for member in shipped if member.endswith(".py"))
    later = not compiled and any(_COMPILES_LATER.search(_COMMENT.sub(b"", text)) for text in code)
    what = (
        f"{', '.join(binary.module for binary in binaries[:_SHOWN])} has none" if binaries else "nothing was compiled"
    )
    return [
        Finding(
            cause="built-without-cuda",
            severity="warning" if later else "error",
            summary="the package has CUDA kernels, and the build made no device code",
            evidence=f"{source.name} has kernels, but {what}" + ("; it may compile them on first use" if later else ""),
            fix="" if later else _advice(tree, observed, variables),
        )
    ]


def _cuda_sources(tree: Tree) -> Iterator[Path]:
    """Yield the package's .cu files, vendored ones too, without those of other packages further down."""
    others = tuple(path.removesuffix("setup.py") for path in tree.by_name.get("setup.py", ()) if path != "setup.py")
    for path in tree.all_files():
        if path.endswith(".cu") and not path.startswith(others) and not any(map(_NOT_BUILT.fullmatch, path.split("/"))):
            yield tree.root / path


def _advice(tree: Tree, observed: Observed, variables: Mapping[str, str]) -> str:
    """Name the switches that the build itself looked at."""
    asked = [event.subject for event in observed.events if event.kind == "variable" and event.asker == "script"]
    names = [name for name in dict.fromkeys(asked) if re.search("CUDA|GPU|CPU|EXT|OPS|BUILD", name)]
    unset = [name for name in names if name not in variables and not re.search("SKIP|NO_|DISABLE|ONLY_CPU|HOME", name)]
    skipping = [name for name in names if name in variables and re.search("SKIP|NO_|DISABLE|ONLY_CPU", name)]
    lists = (tree.read(path) for path in tree.by_name.get("CMakeLists.txt", ()))
    options = [name for file in lists if file for name in _CMAKE_SWITCH.findall(file.text)]
    lines = [f"unset {name}, which the build script reads" for name in skipping]
    lines += [f"set CMAKE_ARGS=-D{name}=ON" for name in options[:1]]
    if unset:
        lines.append(f"set the one that turns CUDA on, of those that the build script reads: {', '.join(unset[:10])}")
    return "\n".join(lines) or (
        "find the test in setup.py or the #ifdef that leaves CUDA out\n"
        "a test of torch.cuda.is_available() alone fails wherever no GPU is visible"
    )
