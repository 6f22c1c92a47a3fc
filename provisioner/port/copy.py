"""Make a patched and ported copy of an extension's sources, to build in place of the user's."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from provisioner import process
from provisioner.errors import BadInput, MachineLacks
from provisioner.findings import Finding
from provisioner.port import diff
from provisioner.port.cpp.includes import SUFFIXES
from provisioner.port.plan import Edit, plan_port
from provisioner.rules.stack import Stack
from provisioner.scan.package import Package
from provisioner.scan.tree import Tree, is_product
from provisioner.state import any_length, content_digest
from provisioner.text import to_utf8

_HEADER = re.compile(rb'(?m)^(?:---|\+\+\+) "?([^\t\r\n"]+)')
_DEEPEST = 8
_BUILD_FILES = ("setup.py", "CMakeLists.txt", "pyproject.toml")
_UPWARD_PATH = re.compile(r"""["'<]((?:\.\./){1,8})([\w.-]{1,100})""")
_UPWARD_CODE = re.compile(r"""["'/]\.\.["'/]|pardir|\.parent\.parent|\.parents\[[1-9]|dirname\([\w.]{0,20}dirname\(""")
# Far above any source that a build may write again, which would reach the user's file through a link.
_LARGEST_COPY = 100_000_000
_DATA = (".jpg", ".jpeg", ".png", ".exr", ".mp4", ".npy", ".npz", ".ply", ".pt", ".pth", ".ckpt", ".safetensors")


def apply_patch(patch: Path, folder: Path, top: Path) -> None:
    """Apply a patch in the copy `top`. Its paths may start at the extension's `folder`, or at any folder above."""
    try:
        data = to_utf8(patch.read_bytes())  # PowerShell 5.1 writes `git diff > FILE` as UTF-16.
    except OSError as error:
        raise BadInput(f"the patch {patch} cannot be read: {error.strerror}", cause="patch-failed") from None
    names = [Path(os.fsdecode(name)) for name in _HEADER.findall(data) if name != b"/dev/null"]
    start, strip = _locate_patch(names, folder, top)
    # Where git finds a repository above the copy, it skips the files that it takes to be outside the folder.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    variables |= {"GIT_DIR": str(top / "no-repository"), "LC_ALL": "C"}
    command = ["git", "-c", "core.autocrlf=false", "apply", f"-p{strip}", "--ignore-whitespace", "--whitespace=nowarn"]
    readable = top / ".provision.patch"
    readable.write_bytes(data)
    result = process.run([*command, readable], cwd=start, env=variables, timeout=120)
    readable.unlink()
    if result.code == process.NOT_STARTED:
        raise MachineLacks(f"git is needed to apply {patch.name}, and is not installed", fix="install git")
    if not result.ok:
        raise BadInput(
            f"the patch {patch} does not apply",
            cause="patch-failed",
            evidence="\n".join(result.output.splitlines()[-5:]),
            fix="write it again with git diff, against the sources as they are before porting",
        )


def _locate_patch(names: list[Path], folder: Path, top: Path) -> tuple[Path, int]:
    """Choose the folder, and the number of leading parts to drop, with which most of a patch's files are found."""
    starts = [start for start in (folder, *folder.parents) if start.is_relative_to(top)]

    def found(choice: tuple[Path, int]) -> tuple[int, int]:
        paths = [choice[0].joinpath(*name.parts[choice[1] :]) for name in names if len(name.parts) > choice[1]]
        return sum(path.is_file() for path in paths), sum(path.parent.is_dir() for path in paths)

    return max(((start, strip) for strip in (1, 0, *range(2, _DEEPEST)) for start in starts), key=found)


@dataclass(frozen=True, kw_only=True)
class PortedCopy:
    top: Path
    """The user's folder that the copy mirrors."""
    folder: Path
    """Where to build."""
    edits: Sequence[Edit] = ()
    findings: Sequence[Finding] = ()
    """What has no safe edit. An error is in a file that the build surely compiles."""


def ported_copy(
    folder: Path, into: Path, stack: Stack, *, port: bool, patches: Sequence[Path] = (), root: Path
) -> PortedCopy:
    """Copy `folder` into the empty folder `into`, patch it, then port it. Lines keep their numbers for the compiler."""
    top, parts = _choose_what_to_copy(folder, root)
    inside = folder.relative_to(top)
    for part in (part for part in parts if not set(part.parents) & set(parts)):
        _copy_part(any_length(part), any_length(top), any_length(into))
    for patch in patches:
        apply_patch(patch, into / inside, into)
    building = f"{inside.as_posix()}/" if inside.parts else ""
    plan = plan_port(into, *([stack] if port else []), building=building)
    for path in {*plan.files, *(_patched_sources(top, into) if patches else ())}:
        patched = (into / path).read_bytes()
        changes = plan.files[path].changes if path in plan.files else []
        data = diff.apply(patched, changes)
        if path.lower().endswith(SUFFIXES):
            origins = diff.origins_of_blocks(patched, list(diff.blocks(patched, changes)))
            if (top / path).is_file() and (original := (top / path).read_bytes()) != patched:
                earlier = diff.origins_by_comparing(original, patched)
                origins = [earlier[line - 1] for line in origins]
            data = diff.numbered(data, origins)
        (into / path).write_bytes(data)
    _link_git_folder(folder, top, into)
    return PortedCopy(top=top, folder=into / inside, edits=plan.edits, findings=plan.findings)


def top_of(folder: Path, root: Path) -> Path:
    """Return `folder`, or the one above it from which its build takes files. `root` is the project's."""
    return _choose_what_to_copy(folder, root)[0]


def _choose_what_to_copy(folder: Path, root: Path) -> tuple[Path, list[Path]]:
    """Return the highest folder that the build reaches, and the paths within it to copy."""
    tree = Tree(folder)
    repositories = [above for above in folder.parents if _is_repository(above, root)]
    tops, named = [folder], [folder]
    for path in tree.own_files():
        if (path in _BUILD_FILES or path.lower().endswith(SUFFIXES)) and (source := tree.read(path)):
            for ups, name in set(_UPWARD_PATH.findall(source.text)):
                above = Path(os.path.normpath((folder / path).parent / ups))
                if name.strip(".") and not above.is_relative_to(folder) and os.path.exists(above / name):
                    tops.append(above)
                    named.append(above / name)
            if path in _BUILD_FILES and _UPWARD_CODE.search(source.text) and not (folder / ".git").is_dir():
                # Code computes the path, so all of the repository goes along.
                tops += repositories[:1]
    tops += repositories[:1] if Package(tree).starts_above else []
    top = min(tops, key=lambda top: len(top.parts))
    # A folder that is in no repository may be a person's whole home.
    return top, [top] if any(map(top.is_relative_to, repositories)) else list(dict.fromkeys(named))


def _is_repository(folder: Path, root: Path) -> bool:
    marks = (".git", "pixi.toml", "PKG-INFO", "README.md", "LICENSE") if folder == root else (".git",)
    return folder != Path.home() and any(os.path.exists(folder / mark) for mark in marks)


def rules_digest() -> str:
    """Return a hash that changes whenever the same sources might be ported differently."""
    package = Path(__file__).parent.parent
    files = sorted(file for name in ("port", "scan") for file in (package / name).rglob("*.*") if file.suffix != ".pyc")
    return content_digest(b"".join(file.read_bytes() for file in files), 16)


def _copy_part(part: Path, top: Path, into: Path) -> None:
    if part.is_file():
        (into / part.relative_to(top)).parent.mkdir(parents=True, exist_ok=True)
        _copy_file(part, into / part.relative_to(top))
    for folder, folders, files in os.walk(part):
        source, target = Path(folder), into / os.path.relpath(folder, top)
        target.mkdir(parents=True, exist_ok=True)
        folders[:] = [name for name in folders if source / name != into and not is_product(source / name)]
        for name in folders:
            if (source / name).is_symlink():
                real = (source / name).resolve()
                own = real.is_relative_to(top.resolve())
                _link_folder(into / real.relative_to(top.resolve()) if own else real, real, target / name)
        for name in files:
            if name != ".git" and (source / name).is_file():
                _copy_file(source / name, target / name)


def _link_folder(wanted: Path, real: Path, link: Path) -> None:
    try:
        link.symlink_to(wanted, target_is_directory=True)
    except OSError:
        # Windows allows links only in developer mode.
        shutil.copytree(real, link)


def _copy_file(source: Path, target: Path) -> None:
    """Copy a file, but link data sets and weights: no build writes to them, and they can be huge."""
    if source.suffix.lower() in _DATA or source.stat().st_size > _LARGEST_COPY:
        for link in (os.link, os.symlink):
            with suppress(OSError):
                link(source.resolve(), target)
                return
    shutil.copy2(source, target)
    target.chmod(target.stat().st_mode | 0o200)


def _patched_sources(top: Path, into: Path) -> Iterator[str]:
    for path in Tree(into).all_files():
        is_source = path.lower().endswith(SUFFIXES) and (top / path).is_file()
        if is_source and (top / path).read_bytes() != (into / path).read_bytes():
            yield path


def _link_git_folder(folder: Path, top: Path, into: Path) -> None:
    """Point the copy at the user's .git if its build asks git for a version, and would not update submodules."""
    texts = " ".join(source.text for name in _BUILD_FILES if (source := Tree(folder).read(name)))
    repository = next((above for above in (top, *top.parents) if os.path.exists(above / ".git")), None)
    if repository and re.search(r"setuptools.scm|versioneer|rev-parse|describe", texts) and "submodule" not in texts:
        history = repository / ".git"
        if history.is_file():
            history = repository / history.read_text(encoding="utf-8").removeprefix("gitdir:").strip()
        (into / ".git").write_text(f"gitdir: {history.as_posix()}\n", encoding="utf-8")
