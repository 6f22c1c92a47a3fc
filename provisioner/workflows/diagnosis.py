"""Choose the repairs for what a probe found: restore a name, add a package, or hold one back."""

import os
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from importlib import metadata
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from provisioner import process
from provisioner.findings import Finding
from provisioner.install.downloads import site_folders
from provisioner.machine.faults import Cause, Fault
from provisioner.machine.probe import Start
from provisioner.portable.plan import host_platform
from provisioner.project.editing import user_names
from provisioner.project.requirements import FittedRequirement, read_repository_record
from provisioner.repairs import RecordedRepair
from provisioner.requirements.pypi import IndexFitter
from provisioner.requirements.repository import read_undeclared
from provisioner.requirements.stepping import Stepper
from provisioner.requirements.undeclared import Undeclared
from provisioner.rules.known_packages import is_ever_standard
from provisioner.rules.removed_python import RemovedName, removed_name, removed_names
from provisioner.rules.requirement_syntax import name_in
from provisioner.rules.stack import is_stack_package
from provisioner.rules.versions import dotted
from provisioner.scan.source import SourceFile
from provisioner.scan.uses import removed_uses
from provisioner.sources.index import choose_file
from provisioner.workflows.context import Context
from provisioner.workflows.planning import Draft, open_catalog
from provisioner.workflows.probing import Probed

_MOST_SUSPECTS = 2
_MOST_SHOWN = 5
# These keep up with what they depend on, and reading them would take most of the time.
_CURRENT = re.compile(
    r"/site-packages/(?:torch|torchvision|triton|numpy|scipy|sympy|pandas|matplotlib|PIL|setuptools)/"
)


@dataclass(kw_only=True)
class Diagnosis:
    probed: Probed
    context: Context
    tried: Collection[str] = ()
    """The keys of repairs that are not to be made again."""
    searched: set[tuple[str, str]] = field(default_factory=set)
    """The packages whose releases have been searched, each with the fault. A search adds to it."""

    def __post_init__(self) -> None:
        self._prober, self._locked = self.probed.prober, self.probed.prober.locked
        self._record = read_repository_record(self._locked.project)
        self._settings = self._locked.settings

    def repairs(self) -> dict[RecordedRepair, str]:
        """Return each repair with the text of the fault that it is for, if it is for one."""
        found: dict[str, tuple[RecordedRepair, str]] = {}
        for row, place in self._uses if self._settings.port else ():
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
            if not is_settled and (hold := self._hold(start, fault)):
                holds.setdefault(name_in(hold.target), (hold, fault.real.text))
        found |= holds
        return dict(found.values())

    def offer_namesake(self) -> dict[RecordedRepair, str]:
        """Show a person the package that is named like an unknown module. Return its repair if they accept it."""
        context, stack = self.context, self._locked.stack(host_platform())
        cause = next((fault.real for _, fault in self.probed.faults()), None)
        may_ask = context.reporter.can_ask() and not (context.yes or context.dry_run or context.offline)
        if not (may_ask and cause and cause.missing) or cause.owner or self._settings.known.providing(cause.missing):
            return {}
        name, place = canonicalize_name(cause.missing), self._prober.place_of(cause) or "a dependency"
        repair = RecordedRepair(action="add", target=name, why=f"{place} imports {cause.missing}, and you accepted it")
        if not self._is_new(repair) or is_ever_standard(cause.missing):
            return {}
        client = self._index.client
        if not (file := choose_file(self._index.usable(name, stack.platform, stack.python), SpecifierSet())):
            return {}
        summary = (client.summary(file)[:200] if file.tags else "") or "it has no summary"
        question = (
            f"{place} imports {cause.missing}, and nothing says which package that is.\n"
            f"{client.origin_of(name)} has {name} {file.release}: {summary}\nIt may be a stranger's. Add it?"
        )
        return {repair: cause.text} if context.reporter.confirm(question) else {}

    def next_step(self) -> str:
        """Say what a person can do about the first fault, for which there is no repair."""
        cause = next((fault.real for _, fault in self.probed.faults()), None)
        row = removed_name(cause.absent) if cause else None
        if not cause:
            return "provision build"
        if any(frame.file.endswith("cpp_extension.py") for frame in cause.frames):
            port = "provision update --port --build\nor: " * (not self._settings.port)
            return port + process.quote(["provision", "explain", self._locked.project.state / "probe.log"])
        if self._restorable(cause) and not self._settings.port:
            return "provision update --port --build"
        if row and row.gone.name == "python" and not row.equivalent:
            major, minor = map(int, row.since.split()[1].split("."))
            return f"provision update --build --python {major}.{minor - 1}\nor: {row.advice}"
        if cause.owner and cause.absent.startswith("torch.") and not row:
            major, minor = self._locked.stack(host_platform()).torch[:2]
            older = f"{major}.{minor - 1}" if minor else "1.13"
            return f"provision update --build --torch {older}    # or an older one that still has {cause.absent}"
        if cause.missing and not cause.owner:
            rows = [each for each in self._record.requirements if each.status != "locked"]
            package = self._settings.known.providing(cause.missing)
            name = package.name if package else canonicalize_name(cause.missing)
            if why := next((each.why for each in rows if each.name == name), ""):
                return "provision fix --yes" if "consent" in why else f"{name} is left out, since {why}"
            if package and not package.forks_of:
                return self._settings.known.to_add([package]).command
            return (
                f"see the repository's instructions for {cause.missing}: a package of that name may be a stranger's\n"
                "then give `provision add` the right one"
            )
        owners = [self._owner_of(frame.file) for frame in reversed(cause.frames)]
        if pin := next((self._pins[name] for name in owners if name in self._pins), None):
            newer = process.quote(["provision", "add", "--pypi", f"{pin.name}>{self._versions[pin.name]}"])
            return f"{newer}    # {pin.place} pins a release that does not work on this stack"
        return f"edit {self._prober.place_of(cause) or 'the code'}" + (f": {row.advice}" if row and row.advice else "")

    def warnings(self) -> list[Finding]:
        """List the repository's own uses of removed names that are not restored."""
        places: dict[RemovedName, list[str]] = {}
        restored = self._settings.targets("restore") if self._settings.port else ()
        for row, place in self._uses:
            if row.name not in restored and (self._locked.project.root / place.rpartition(":")[0]).exists():
                places.setdefault(row, []).append(place)
        return [
            Finding(
                cause="python-name-removed",
                severity="warning",
                summary=f"{some[0]}: {_in_words(row.name)} is not as it was before {row.since}",
                evidence="\n".join(f"also {place}" for place in some[1 : 1 + _MOST_SHOWN]),
                fix=row.advice or ("" if self._settings.port else "provision update --port --build"),
            )
            for row, some in places.items()
        ]

    def _is_new(self, repair: RecordedRepair) -> bool:
        return repair.key not in (*self.tried, *self._record.repaired)

    def _restorable(self, cause: Cause) -> list[RemovedName]:
        """Return the exact equivalents of an absent name, or of all names of an absent module."""
        inside = (row for name, row in removed_names().items() if cause.owner and name.startswith(f"{cause.absent}."))
        return [row for row in (removed_name(cause.absent), *inside) if row and row.equivalent]

    def _direct_repair(self, cause: Cause) -> RecordedRepair | None:
        place = self._prober.place_of(cause)
        if rows := self._restorable(cause):
            wanted = [row for row in rows if row.name.rpartition(".")[2] in cause.statement] or rows
            why = f"{place} uses it, and {rows[0].since} changed that"
            repairs = (RecordedRepair(action="restore", target=row.name, why=why) for row in wanted)
            return next(filter(self._is_new, repairs), None) if self._settings.port else None
        if not cause.missing or cause.owner:
            return None
        repair = self._undeclared.repair_for(cause.missing, f"{place or 'a dependency'} imports {cause.missing}")
        is_built = repair and repair.action == "record" and repair.target in self._settings.extension_folders
        return repair if repair and self._is_new(repair) and not is_built else None

    def _hold(self, start: Start, fault: Fault) -> RecordedRepair | None:
        cause, host = fault.real, host_platform()
        files = [cause.owner] if cause.absent else []
        files += [] if cause.missing and not cause.owner else [frame.file for frame in reversed(cause.frames)]
        owners = list(dict.fromkeys(filter(None, map(self._owner_of, files))))
        suspects = [name for name in owners if name not in self._fixed][:_MOST_SUSPECTS]
        suspects = [name for name in suspects if (name, cause.text) not in self.searched]
        if not suspects or self.context.offline:
            return None
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            stepper = Stepper(
                index=self._index,
                stack=self._locked.stack(host),
                installed=self._versions,
                fixed=self._fixed,
                scratch=Path(scratch),
            )
            for name in suspects:
                rows = (each for each in self._record.requirements if (each.platform, each.name) == (host, name))
                limits = next((each.version for each in rows if each.kind == "pypi"), "")
                users = owners[owners.index(name) + 1 :]
                date = (stepper.uploaded(users[0]) if users else None) or self._last_commit()
                trial = self._narrowed(start, cause, name)
                release = stepper.step_back(name, limits, date, lambda folders: self._works(trial, cause, folders))  # noqa: B023
                why = f"with {self._versions[name]}, {self._prober.place_of(cause)} raises {cause.text}"
                repair = RecordedRepair(action="hold", target=f"{name}<={release}", why=why[:240])
                if release and self._is_new(repair):
                    return repair
                self.searched.add((name, cause.text))
        return None

    def _narrowed(self, start: Start, cause: Cause, suspect: str) -> Start:
        """Return the least that shows a fault: a name's import, a dependency's import, or else the entry point."""
        module, _, last = cause.absent.rpartition(".")
        outside = (frame.importing for frame in cause.frames if frame.importing and self._owner_of(frame.file))
        code = next((f"import {name}" for name in outside), "")
        code = f"from {module} import {last}" if module and self._owner_of(cause.owner) == suspect else code
        steps = [{"code": code, "line": 0, "needed": True}] if code else start.steps
        return replace(start, steps=steps, hints=(), builders=(), file="<trial>" if code else start.file)

    def _works(self, trial: Start, cause: Cause, folders: Sequence[Path]) -> bool:
        """Tell whether the fault is gone. What fails next may be a fault of its own, if another repair is known."""
        started = self._prober.run(replace(trial, path=[*map(str, folders), *trial.path]))
        tried = tuple(map(str, folders))
        return all(
            fault.lacks
            or self._direct_repair(fault.real)
            or (trial.file != "<trial>" and fault.real.text != cause.text and not _touches(fault.real, tried))
            for fault in started.faults
        )

    def _last_commit(self) -> datetime | None:
        result = process.run(["git", "log", "-1", "--format=%ct"], cwd=self._locked.project.root, timeout=30)
        stamp = result.output.strip()
        return datetime.fromtimestamp(int(stamp)).astimezone() if stamp.isdigit() else None

    def _owner_of(self, file: str) -> str:
        return self._owners.get(os.path.normpath(file), "")

    @cached_property
    def _index(self) -> IndexFitter:
        draft = Draft.edit(self._locked)
        return IndexFitter.of(
            draft.manifest, open_catalog(draft, self.context, None, consent_fix="provision fix --yes").index
        )

    @cached_property
    def _undeclared(self) -> Undeclared:
        return read_undeclared(self._locked.manifest, self._settings)

    @cached_property
    def _distributions(self) -> dict[str, metadata.Distribution]:
        sites = dict.fromkeys(str(site.resolve()) for site in site_folders(self._prober.prefix))
        return {canonicalize_name(each.name): each for each in metadata.distributions(path=list(sites)) if each.name}

    @cached_property
    def _versions(self) -> dict[str, str]:
        python = dotted(self._locked.stack(host_platform()).python)
        return {name: each.version for name, each in self._distributions.items()} | {"python": python}

    @cached_property
    def _owners(self) -> dict[str, str]:
        return {
            os.path.normpath(str(each.locate_file(line.partition(",")[0]))): name
            for name, each in self._distributions.items()
            for line in (each.read_text("RECORD") or "").splitlines()
        }

    @cached_property
    def _pins(self) -> dict[str, FittedRequirement]:
        """The installed packages that the repository holds at one release."""
        rows = (each for each in self._record.requirements if each.name in self._versions)
        return {each.name: each for each in rows if re.match(r"==|[0-9]", each.version)}

    @cached_property
    def _fixed(self) -> set[str]:
        """The stack, the extensions, and whatever the manifest or the repository pins."""
        host, manifest = host_platform(), self._locked.manifest
        pinned = {*self._pins, *(each.name for each in self._record.requirements if each.source)}
        special = {
            name for name in self._versions if is_stack_package(name, "pypi") or self._settings.known.special(name)
        }
        built = {canonicalize_name(each.name) for each in self._settings.extensions}
        return {*pinned, *special, *built, *user_names(manifest, self._settings, host)}

    @cached_property
    def _uses(self) -> list[tuple[RemovedName, str]]:
        """The uses of names that this environment lacks: in the repository's imported files, then in dependencies'."""
        root, prefix = f"{self._locked.project.root.as_posix()}/", f"{self._prober.prefix.as_posix()}/"
        runs = self.probed.runs.values()
        frames = (frame for _, fault in self.probed.faults() for frame in fault.real.frames)
        files = {*(file for start, done in runs for file in (start.file, *done.files)), *(each.file for each in frames)}
        paths = {Path(os.path.normpath(file)).as_posix() for file in files if file.endswith(".py")}
        paths |= {root + path for path in self._prober.code.reached(self._settings.entry_points)} if runs else set()
        own = {
            path: path.removeprefix(root)
            for path in sorted(paths)
            if path.startswith(root) and not path.startswith(prefix)
        }
        installed = (path for path in sorted(paths) if "/site-packages/" in path and not _CURRENT.search(path))
        names = own | {path: path.rpartition("/site-packages/")[2] for path in installed if self._settings.port}
        uses = ((row, f"{name}:{line}") for path, name in names.items() for row, line in _uses_in(path))
        return [(row, place) for row, place in dict.fromkeys(uses) if row.is_gone(self._versions)]


def _uses_in(path: str) -> Iterator[tuple[RemovedName, int]]:
    if os.path.isfile(path):
        yield from sorted(removed_uses(SourceFile.decode(path, Path(path).read_bytes())), key=lambda use: use[1])


def _touches(cause: Cause, folders: tuple[str, ...]) -> bool:
    return any(file.startswith(folders) for file in (cause.owner, *(frame.file for frame in cause.frames)))


def _in_words(name: str) -> str:
    return re.sub(r"\((\w+)=\)", r"'s argument \1", re.sub(r"\(-\w+\)|\.\*", "", name))
