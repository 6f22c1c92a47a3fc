"""Notice a build that left a package's CUDA kernels out."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from provisioner.extensions import wheels
from provisioner.extensions.backend import Observed
from provisioner.extensions.request import Binary
from provisioner.findings import Finding
from provisioner.scan.tree import LIBRARY, Tree

_KERNEL = re.compile(rb"__global__|<<<")
_NOT_BUILT = re.compile(rf"docs?|examples?|samples?|tests?|bench(?:marks?)?|{LIBRARY.pattern}", re.IGNORECASE)
_BUILDS_CUDA = re.compile(r"(?i)cuda|nvcc")
_COMPILES_LATER = re.compile(
    rb"cpp_extension\.load|cpp_extension import[^)\n]*load|load_inline|_jit_compile|(?i:nvrtc)|Raw(?:Kernel|Module)"
)
_CMAKE_SWITCH = re.compile(r"(?i)\boption\(\s*(\w*_CUDA|CUDA)\s[^\n]*\bOFF\s*\)")
_COMMENT = re.compile(rb"#[^\n]*")
_SHOWN = 3


def missing_kernels(
    folder: Path, unpacked: Path, binaries: Sequence[Binary], observed: Observed, variables: Mapping[str, str]
) -> list[Finding]:
    """Return an error if kernels gave no device code, or a warning if they may be compiled on first use."""
    if any(binary.architectures != () for binary in binaries) or variables.get("FORCE_CUDA") == "0":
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
