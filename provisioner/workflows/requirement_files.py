"""provision build -r: sort a requirements file into the targets to build and the packages for pip."""

import logging
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from provisioner.errors import BadInput
from provisioner.extensions import pip
from provisioner.extensions.requirements import sort_requirements
from provisioner.extensions.session import Session, open_session
from provisioner.extensions.targets import parse_target
from provisioner.machine.binaries import host_glibc
from provisioner.machine.python import read_python
from provisioner.requirements.pypi import IndexFitter
from provisioner.rules.binary_fit import Host, label_misfit
from provisioner.rules.requirement_syntax import marker_environment, marker_holds, parse_limits
from provisioner.rules.stack import is_stack_package
from provisioner.scan.package import Package
from provisioner.scan.pip_file import Entry, PipFiles
from provisioner.scan.requirements import Requirement, classify
from provisioner.scan.tree import Tree
from provisioner.sources.extension import Archive, Extension
from provisioner.sources.index import choose_file
from provisioner.workflows.context import Reporter

if TYPE_CHECKING:
    from provisioner.workflows.named import ByName

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Listed:
    root: Path
    """What the requirements' paths are relative to."""
    packages: Sequence[Requirement] = ()
    places: Sequence[Entry] = ()


@dataclass(frozen=True, kw_only=True)
class Sorted:
    targets: list[Extension] = field(default_factory=list)
    ordinary: list[str] = field(default_factory=list)


def read_files(files: Sequence[Path]) -> Listed:
    """Read requirements files as pip would from the current folder."""
    root = Path(Path.cwd().anchor)
    paths = [Path(os.path.abspath(file.expanduser())) for file in files]
    for path in (path for path in paths if not (path.is_file() and path.is_relative_to(root))):
        raise BadInput(f"-r {path} is not a file" + " on this drive" * path.is_file())
    tree = Tree(root, warn=False)
    reader = PipFiles(tree)
    entries = [entry for path in paths for entry in reader.file(path.relative_to(root).as_posix())]
    found = classify(tree, {Path.cwd().relative_to(root).as_posix(): entries})
    problems = [f"{root / each.place}: {each.text}" for each in found.unread]
    if problems := problems or [f"{root / path}: {why}" for path, why in tree.unread.items()]:
        raise BadInput("a requirements file cannot be read whole", evidence="\n".join(problems[:5]))
    return Listed(root=root, packages=[each for each in found.packages if each.kind != "conda"], places=found.places)


def sort_listed(listed: Listed, by_name: "ByName") -> Sorted:
    stack, options, result = by_name.stack, by_name.options, Sorted()
    markers = marker_environment(stack.platform, stack.python)
    for each in (each for each in listed.packages if marker_holds(each.marker, markers)):
        text = each.name + (f"[{','.join(each.extras)}]" if each.extras else "") + each.version
        row, location = options.known.special(each.name), each.location
        place = location if "://" in location else str(listed.root / location)
        is_wheel = location.partition("#")[0].endswith(".whl")
        if each.kind == "folder" or (each.kind == "url" and not is_wheel):
            result.targets.append(Extension(source=parse_target(place), settings=each.settings))
        elif is_wheel and not (row and label_misfit(unquote(location).rpartition("+")[2], Host(stack=stack))):
            result.ordinary.append(f"{each.name} @ {place if '://' in place else Path(place).as_uri()}")
        elif (row and (stack.windows or row.name != "triton")) or _compiles(each, by_name):
            result.targets.append(Extension(source=Archive(text), settings=each.settings))
        else:
            result.ordinary.append(text)
    return result


def _compiles(wanted: Requirement, by_name: "ByName") -> bool:
    """Tell whether pip would compile a package against torch."""
    index, stack = by_name.options.index, by_name.stack
    if index.offline or is_stack_package(wanted.name, "pypi"):
        return False
    usable = IndexFitter(index, Path.cwd(), host_glibc()).usable(wanted.name, stack.platform, stack.python)
    limits = parse_limits(wanted.version)
    if choose_file([file for file in usable if file.tags], limits) or not choose_file(usable, limits):
        return False
    folder = by_name.sources(Extension(source=Archive(wanted.name + wanted.version)))
    return bool(folder and Package.at(folder).builds_with_torch)


def preview_ordinary(texts: Sequence[str], by_name: "ByName", reporter: Reporter) -> list[str]:
    """Return those that the Python lacks, and warn of those that it has in another version."""
    with _session(by_name) as session:
        wanted = sort_requirements(texts, session.installed())
    reporter.findings(wanted.warnings)
    return list(wanted.for_pip)


def install_ordinary(texts: Sequence[str], by_name: "ByName", reporter: Reporter) -> None:
    """Install those that the Python lacks. No installed package changes."""
    with _session(by_name) as session:
        lacking, warnings = pip.plan_requirements(session, texts, "", by_name.options)
        pip.install_lacking(session, lacking, "the file", by_name.options.index)
    reporter.findings(warnings)


def _session(by_name: "ByName") -> AbstractContextManager[Session]:
    environment = by_name.environment()
    python = read_python(environment.python, {**environment.variables, "PYTHONDONTWRITEBYTECODE": "1"})
    return open_session(environment, python, by_name.options.logs / "pip.log")
