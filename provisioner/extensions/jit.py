"""Port the sources that a repository compiles while it runs. portable/restoring.py hands the copies to torch."""

import posixpath
from collections.abc import Sequence
from pathlib import Path

from provisioner.port.cpp.includes import COMPILED
from provisioner.port.diff import numbered, origins_by_comparing
from provisioner.port.plan import plan_port
from provisioner.portable.restoring import PORTED
from provisioner.rules.stack import Stack
from provisioner.scan.imports import MAX_ENTRIES
from provisioner.scan.startup import compiles_when_run
from provisioner.scan.tree import Tree, own_code
from provisioner.state import file_digest, write_note

_NATIVE = (*COMPILED, ".h", ".hpp", ".cuh", ".inl")


def jit_folders(tree: Tree) -> list[str]:
    """Return the outermost folders, each with a final slash, in which a file asks torch to compile."""
    paths = (path for path in own_code(tree.files_ending((".py",), most=MAX_ENTRIES)) if not path.endswith("setup.py"))
    scripts = (source for source in map(tree.read, paths) if source and compiles_when_run(source))
    tops = {posixpath.join(posixpath.dirname(source.path), "") for source in scripts}
    return sorted(top for top in tops if not any(top.startswith(other) for other in tops - {top}))


def jit_sources(tree: Tree, folder: str) -> list[str]:
    return [path for path in tree.files_ending(_NATIVE, most=MAX_ENTRIES) if path.startswith(folder)]


def port_jit_sources(tree: Tree, folders: Sequence[str], prefix: Path, stack: Stack) -> None:
    """Write a ported copy of the C++ and CUDA in each folder that needs one."""
    index, copies = prefix.joinpath(*PORTED), []
    for folder in folders:
        files = plan_port(tree.root, stack, folder=folder).files
        ported = {path: file.data for path, file in files.items() if path.endswith(_NATIVE)}
        copies += [[_copy(tree, path, ported, index.parent) for path in jit_sources(tree, folder)]] if ported else []
    if copies or index.exists():
        write_note(index, copies)


def _copy(tree: Tree, path: str, ported: dict[str, bytes], into: Path) -> tuple[str, str, str]:
    original, copy = tree.root / path, into / path
    data = original.read_bytes()
    data = numbered(ported[path], origins_by_comparing(data, ported[path])) if path in ported else data
    # ninja would compile a file again for a new date.
    if not (copy.is_file() and copy.read_bytes() == data):
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(data)
    return str(original), file_digest(original), str(copy)
