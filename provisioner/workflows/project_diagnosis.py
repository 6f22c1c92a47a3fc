"""Choose repairs within what a project allows, and say what a person can do where there is none."""

import re
from dataclasses import dataclass
from functools import cached_property

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from provisioner import process
from provisioner.findings import Finding
from provisioner.install.downloads import site_folders
from provisioner.machine.installation import Installation
from provisioner.portable.plan import host_platform
from provisioner.project.editing import user_names
from provisioner.project.requirements import FittedRequirement, read_repository_record
from provisioner.repairs import RecordedRepair
from provisioner.requirements.pypi import IndexFitter
from provisioner.requirements.repository import read_undeclared
from provisioner.requirements.undeclared import Undeclared
from provisioner.rules.known_packages import is_ever_standard
from provisioner.rules.removed_python import RemovedName, removed_name
from provisioner.rules.stack import Stack, is_stack_package
from provisioner.sources.index import choose_file
from provisioner.workflows.diagnosis import Diagnosis
from provisioner.workflows.planning import Draft, open_catalog
from provisioner.workflows.probing import Probed, ProjectProber

_MOST_SHOWN = 5


@dataclass(kw_only=True)
class ProjectDiagnosis(Diagnosis):
    probed: Probed[ProjectProber]

    def __post_init__(self) -> None:
        self._prober, self._locked = self.probed.prober, self.probed.prober.locked
        self._record = read_repository_record(self._locked.project)
        self._settings = self._locked.settings

    def offer_namesake(self) -> dict[RecordedRepair, str]:
        """Show a person the package that is named like an unknown module. Return its repair if they accept it."""
        context, stack = self.context, self._stack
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
            return port + process.quote(["provision", "explain", self._prober.log])
        if self._restorable(cause) and not self._settings.port:
            return "provision update --port --build"
        if row and row.last_python and not row.equivalent:
            return f"provision update --build --python {row.last_python}\nor: {row.advice}"
        if cause.owner and cause.absent.startswith("torch.") and not row:
            major, minor = self._stack.torch[:2]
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
        owners = [self._installed.owner_of(frame.file) for frame in reversed(cause.frames)]
        if pin := next((self._pins[name] for name in owners if name in self._pins), None):
            newer = process.quote(["provision", "add", "--pypi", f"{pin.name}>{self._installed.versions[pin.name]}"])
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
        return super()._is_new(repair) and repair.key not in self._record.repaired

    def _provide(self, module: str, why: str) -> RecordedRepair | None:
        repair = self._undeclared.repair_for(module, why)
        is_built = repair and repair.action == "record" and repair.target in self._settings.extension_folders
        return None if is_built else repair

    def _limits(self, name: str) -> str:
        rows = (each for each in self._record.requirements if (each.platform, each.name) == (host_platform(), name))
        return next((each.version for each in rows if each.kind == "pypi"), "")

    @property
    def _stack(self) -> Stack:
        return self._locked.stack(host_platform())

    @property
    def _may_restore(self) -> bool:
        return self._settings.port

    @cached_property
    def _installed(self) -> Installation:
        prefix = self._prober.prefix
        return Installation(prefix, [str(site.resolve()) for site in site_folders(prefix)], self._stack.python)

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
    def _pins(self) -> dict[str, FittedRequirement]:
        """The installed packages that the repository holds at one release."""
        rows = (each for each in self._record.requirements if each.name in self._installed.versions)
        return {each.name: each for each in rows if re.match(r"==|[0-9]", each.version)}

    @cached_property
    def _fixed(self) -> set[str]:
        """The stack, the extensions, and whatever the manifest or the repository pins."""
        host, manifest = host_platform(), self._locked.manifest
        pinned = {*self._pins, *(each.name for each in self._record.requirements if each.source)}
        special = {
            name
            for name in self._installed.versions
            if is_stack_package(name, "pypi") or self._settings.known.special(name)
        }
        built = {canonicalize_name(each.name) for each in self._settings.extensions}
        return {*pinned, *special, *built, *user_names(manifest, self._settings, host)}


def _in_words(name: str) -> str:
    return re.sub(r"\((\w+)=\)", r"'s argument \1", re.sub(r"\(-\w+\)|\.\*", "", name))
