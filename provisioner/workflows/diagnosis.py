"""Choose the repairs for what a probe found: restore a name, add a package, or hold one back."""

import os
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path

from packaging.requirements import Requirement

from provisioner import process
from provisioner.machine.faults import Cause, Fault
from provisioner.machine.installation import Installation
from provisioner.machine.probe import Start
from provisioner.repairs import RecordedRepair
from provisioner.requirements.pypi import IndexFitter
from provisioner.requirements.stepping import Stepper, Works
from provisioner.rules.removed_python import RemovedName, removed_name, removed_names
from provisioner.rules.requirement_syntax import name_in, parse_release, parse_requirements, select_for_platform
from provisioner.rules.stack import Stack
from provisioner.scan.source import SourceFile
from provisioner.scan.uses import removed_uses
from provisioner.workflows.context import Context
from provisioner.workflows.probing import Probed, Prober

_MOST_SUSPECTS = 2
# These keep up with what they depend on, and reading them would take most of the time.
_CURRENT = re.compile(
    r"/site-packages/(?:torch|torchvision|triton|numpy|scipy|sympy|pandas|matplotlib|PIL|setuptools)/"
)


@dataclass(kw_only=True)
class Diagnosis(ABC):
    """What is the same for a project and for a Python of the user's."""

    probed: Probed[Prober]
    context: Context
    tried: Collection[str] = ()
    """The keys of repairs that are not to be made again."""
    searched: set[tuple[str, str]] = field(default_factory=set)
    """The packages whose releases have been searched, each with the fault. A search adds to it."""

    @property
    @abstractmethod
    def _stack(self) -> Stack: ...

    @property
    @abstractmethod
    def _installed(self) -> Installation: ...

    @property
    @abstractmethod
    def _index(self) -> IndexFitter: ...

    @property
    @abstractmethod
    def _fixed(self) -> Collection[str]:
        """The packages that must not move."""

    @property
    @abstractmethod
    def _may_restore(self) -> bool: ...

    @abstractmethod
    def _provide(self, module: str, why: str) -> RecordedRepair | None:
        """Return the repair that brings a missing module."""

    def _limits(self, name: str) -> str:
        """Return the versions within which a package may be stepped back."""
        return ""

    def _is_new(self, repair: RecordedRepair) -> bool:
        return repair.key not in self.tried

    def repairs(self) -> dict[RecordedRepair, str]:
        """Return each repair with the text of the fault that it is for, if it is for one."""
        found: dict[str, tuple[RecordedRepair, str]] = {}
        for row, place in self._uses if self._may_restore else ():
            repair = RecordedRepair(
                action="restore", target=row.name, why=f"{place} uses it, and {row.since} changed that"
            )
            if row.equivalent and self._is_new(repair):
                found.setdefault(repair.key, (repair, ""))
        for _, fault in self.probed.faults():
            if direct := next(
                filter(None, map(self._direct_repair, fault.causes[fault.causes.index(fault.real) :])), None
            ):
                found.setdefault(direct.key, (direct, fault.real.text))
        holds: dict[str, tuple[RecordedRepair, str]] = {}
        for start, fault in self.probed.first_faults():
            is_settled = self._direct_repair(fault.real) or self._restorable(fault.real)
            for hold in () if is_settled else self._step(start, fault):
                holds.setdefault(name_in(hold.target), (hold, fault.real.text))
        found |= holds
        return dict(found.values())

    def _restorable(self, cause: Cause) -> list[RemovedName]:
        """Return the exact equivalents of an absent name, or of all names of an absent module."""
        inside = (row for name, row in removed_names().items() if cause.owner and name.startswith(f"{cause.absent}."))
        return [row for row in (removed_name(cause.absent), *inside) if row and row.equivalent]

    def _direct_repair(self, cause: Cause) -> RecordedRepair | None:
        place = self.probed.prober.place_of(cause)
        if rows := self._restorable(cause):
            wanted = [row for row in rows if row.name.rpartition(".")[2] in cause.statement] or rows
            why = f"{place} uses it, and {rows[0].since} changed that"
            repairs = (RecordedRepair(action="restore", target=row.name, why=why) for row in wanted)
            return next(filter(self._is_new, repairs), None) if self._may_restore else None
        if not cause.missing or cause.owner:
            return None
        repair = self._provide(cause.missing, f"{place or 'a dependency'} imports {cause.missing}")
        return repair if repair and self._is_new(repair) else None

    def _step(self, start: Start, fault: Fault) -> list[RecordedRepair]:
        cause = fault.real
        files = [cause.owner] if cause.absent else cause.quoted_files
        files += [] if cause.missing and not cause.owner else [frame.file for frame in reversed(cause.frames)]
        owners = list(dict.fromkeys(filter(None, map(self._installed.owner_of, files))))
        if cause.needs_other_numpy:
            owners = list(dict.fromkeys([*[name for name in owners if name != "numpy"][:1], "numpy", *owners]))
        suspects = [name for name in owners if name not in self._fixed][:_MOST_SUSPECTS]
        suspects = [name for name in suspects if (name, cause.text) not in self.searched]
        if not suspects or self.context.offline:
            return []
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            stepper = Stepper(
                index=self._index,
                stack=self._stack,
                installed=self._installed.versions,
                requirements_of=self.requirements_of,
                fixed=self._fixed,
                scratch=Path(scratch),
            )
            for name in suspects:
                users = owners[owners.index(name) + 1 :]
                date = (self._published(users[0]) if users else None) or self._last_commit()
                trial = self._narrowed(start, cause, name)
                repairs = self._search(stepper, name, cause, date, partial(self._works, trial, cause, name))
                place = self.probed.prober.place_of(cause) or "the probe"
                why = f"with {self._installed.versions[name]}, {place} raises {cause.text}"
                if repairs and self._is_new(repairs[0]):
                    return [replace(repairs[0], why=why[:240]), *repairs[1:]]
                self.searched.add((name, cause.text))
        return []

    def _search(
        self, stepper: Stepper, name: str, cause: Cause, date: datetime | None, works: Works
    ) -> list[RecordedRepair]:
        """Return the repair for one package. Locking moves the others that have to follow it."""
        moves = stepper.step_back(name, self._limits(name), date, works)
        return [RecordedRepair(action="hold", target=f"{name}<={moves[name].release}")] if moves else []

    def requirements_of(self, name: str, *, optional: bool = False) -> list[Requirement]:
        """With `optional`, those of all its extras count too."""
        package, stack = self._installed.distributions.get(name), self._stack
        stated = parse_requirements(package.requires or ()) if package else []
        extras = (package.metadata.get_all("Provides-Extra") or ()) if package and optional else ()
        return select_for_platform(stated, stack.platform, stack.python, extras)

    def _narrowed(self, start: Start, cause: Cause, suspect: str) -> Start:
        """Return the least that shows a fault: a name's import, a dependency's import, or else the entry point."""
        module, _, last = cause.absent.rpartition(".")
        outside = (
            frame.importing for frame in cause.frames if frame.importing and self._installed.owner_of(frame.file)
        )
        code = next((f"import {name}" for name in outside), "")
        code = f"from {module} import {last}" if module and self._installed.owner_of(cause.owner) == suspect else code
        steps = [{"code": code, "line": 0, "needed": True}] if code else start.steps
        return replace(start, steps=steps, hints=(), builders=(), file="<trial>" if code else start.file)

    def _works(self, trial: Start, cause: Cause, suspect: str, folders: Sequence[Path]) -> bool:
        """Tell whether the fault is gone. What fails next may be a fault of its own, if another repair is known."""
        started = self.probed.prober.run(replace(trial, path=[*map(str, folders), *trial.path]))
        tried = tuple(map(str, folders))
        # Another fault that comes first hides whether a name is there.
        name = cause.absent.rpartition(".")[2] if self._installed.owner_of(cause.owner) == suspect else ""
        return all(
            fault.lacks
            or (self._direct_repair(fault.real) and _mentions(folders[0], name))
            or (trial.file != "<trial>" and not _is_alike(fault.real, cause) and not _touches(fault.real, tried))
            for fault in started.faults
        )

    def _published(self, name: str) -> datetime | None:
        """Return the date of an installed package's release."""
        release = parse_release(self._installed.versions.get(name, "").partition("+")[0])
        return next((file.uploaded for file in self._index.client.files(name) if file.release == release), None)

    def _last_commit(self) -> datetime | None:
        result = process.run(["git", "log", "-1", "--format=%ct"], cwd=self.probed.prober.root, timeout=30)
        stamp = result.output.strip()
        return datetime.fromtimestamp(int(stamp)).astimezone() if stamp.isdigit() else None

    @cached_property
    def _uses(self) -> list[tuple[RemovedName, str]]:
        """The uses of names that this environment lacks: in the repository's imported files, then in dependencies'."""
        root, prefix = f"{self.probed.prober.root.as_posix()}/", f"{self._installed.prefix.as_posix()}/"
        runs = self.probed.runs.values()
        frames = (frame for _, fault in self.probed.faults() for frame in fault.real.frames)
        files = {*(file for start, done in runs for file in (start.file, *done.files)), *(each.file for each in frames)}
        paths = {Path(os.path.normpath(file)).as_posix() for file in files if file.endswith(".py")}
        paths |= {root + path for path in self.probed.prober.code.reached(list(self.probed.runs))} if runs else set()
        own = {
            path: path.removeprefix(root)
            for path in sorted(paths)
            if path.startswith(root) and not path.startswith(prefix)
        }
        installed = (path for path in sorted(paths) if "/site-packages/" in path and not _CURRENT.search(path))
        names = own | {path: path.rpartition("/site-packages/")[2] for path in installed if self._may_restore}
        uses = ((row, f"{name}:{line}") for path, name in names.items() for row, line in _uses_in(path))
        return [(row, place) for row, place in dict.fromkeys(uses) if row.is_gone(self._installed.versions)]


def _uses_in(path: str) -> Iterator[tuple[RemovedName, int]]:
    if os.path.isfile(path):
        yield from sorted(removed_uses(SourceFile.decode(path, Path(path).read_bytes())), key=lambda use: use[1])


def _is_alike(cause: Cause, other: Cause) -> bool:
    """TorchScript reports every fault from the same lines."""
    return cause.text == other.text or bool(other.quoted_files and cause.frames[-1:] == other.frames[-1:])


def _touches(cause: Cause, folders: tuple[str, ...]) -> bool:
    return any(file.startswith(folders) for file in (cause.owner, *(frame.file for frame in cause.frames)))


def _mentions(folder: Path, name: str) -> bool:
    texts = (file.relative_to(folder).as_posix().encode() + file.read_bytes() for file in folder.rglob("*.py"))
    return not name or any(name.encode() in text for text in texts)
