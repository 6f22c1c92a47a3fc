"""Choose the repairs for a Python of the user's."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from provisioner.checks.extensions import NAMESAKE
from provisioner.checks.python import torch_to_install
from provisioner.extensions.prebuilt_install import LOADER_ERROR
from provisioner.extensions.requirements import allows_installed
from provisioner.machine.binaries import host_glibc
from provisioner.machine.extensions import InstalledExtension
from provisioner.machine.faults import Cause
from provisioner.machine.installation import Installation
from provisioner.repairs import InstallTorch, RecordedRepair
from provisioner.requirements.pypi import IndexFitter
from provisioner.requirements.stepping import Stepper, Works
from provisioner.requirements.undeclared import Undeclared, undeclared_in
from provisioner.rules.known_packages import is_ever_standard, known_packages
from provisioner.rules.removed_python import RemovedName, removed_name
from provisioner.rules.requirement_syntax import parse_release
from provisioner.rules.stack import COMPANIONS, Stack, is_stack_package
from provisioner.rules.versions import dotted
from provisioner.scan.package import Package
from provisioner.sources.client import IndexClient
from provisioner.sources.index import File, local_path
from provisioner.workflows.diagnosis import Diagnosis
from provisioner.workflows.examining import HEADERS, Examined

_FOR_ANOTHER_TORCH = ("binary-torch-mismatch", "binary-cuda-runtime-mismatch", "cxx11-abi-mismatch")
_SAME_DAY = timedelta(days=1)
_OF_A_DESKTOP = re.compile(r"lib(?:GL|glib|gthread|xcb|X11|Xext|SM|ICE)\b")
# What Python no longer brings. "What's New in Python 3.13" names the packages that carry its modules on.
_ONCE_BROUGHT = {
    **{"pkg_resources": "setuptools<82", "distutils": "setuptools", "setuptools": "setuptools"},
    **{"audioop": "audioop-lts", "cgi": "legacy-cgi"},
    **{module: f"standard-{module}" for module in ("aifc", "imghdr", "pipes", "sndhdr", "sunau")},
}
_STALE_BINARY = re.compile(
    rf"{LOADER_ERROR.pattern}|operator \S+ does not exist|libcu\w+\.so\.[0-9]+|compiled with different"
)


@dataclass(kw_only=True)
class PythonDiagnosis(Diagnosis):
    examined: Examined
    client: IndexClient

    def repairs(self) -> dict[RecordedRepair, str]:
        """Take the plainest kind first. Stepping a package back is the last resort, and needs the others done."""
        examined = self.examined
        found = [self.rebuild(examined.extensions[name], misfit.reason) for name, misfit in examined.misfits.items()]
        if HEADERS in examined.broken:
            found.append(RecordedRepair(action="copy", target=HEADERS, why="Triton compiles against them"))
        for _, fault in self.probed.first_faults():
            found += self._plain_repairs(fault.real)
        plain = {each.key: each for each in reversed(found) if each and self._is_new(each)}
        return dict.fromkeys(reversed(plain.values()), "") or super().repairs()

    def earlier_torch(self) -> InstallTorch | None:
        """Return the torch that a broken package was written for: the last resort, where no release of it fits."""
        misfits, extensions = self.examined.misfits, self.examined.extensions
        names = [name for name in misfits if misfits[name].cause in _FOR_ANOTHER_TORCH and extensions[name].from_index]
        for cause in (fault.real for _, fault in self.probed.first_faults()):
            if _lacks_torchs_name(cause):
                names += [name for name in self._owners(cause) if not is_stack_package(name, "pypi")][:1]
        date = self._published(names[0]) if names and not self.context.offline else None
        if not date:
            return None
        limits = [
            needed
            for name in self._installed.distributions.keys() - {*COMPANIONS, *extensions} | {names[0]}
            for needed in self.requirements_of(name)
            if needed.name == "torch" and (name == names[0] or allows_installed(needed, dotted(self._stack.torch)))
        ]
        files = (file for file in self.client.files("torch") if file.uploaded and file.uploaded <= date + _SAME_DAY)
        allowed = (file.release for file in files if all(allows_installed(each, str(file.release)) for each in limits))
        release = max((each.release for each in allowed if not each.is_prerelease), default=())
        if not release or release[:2] >= self._stack.torch[:2]:
            return None
        torch = torch_to_install(self.examined.python, replace(self._stack, torch=release), release[:2])
        return torch if torch and torch.version == release else None

    def sources_of(self, extension: InstalledExtension) -> list[str]:
        """List the targets from which an extension could be had again, the nearest to what is installed first."""
        origin, name, row = extension.origin, extension.name, known_packages().special(extension.name)
        is_gone = bool(extension.folder and not extension.folder.is_dir()) or (
            origin.startswith("file:") and not local_path(origin).exists()
        )
        if origin and not is_gone and not origin.partition("#")[0].endswith(".whl"):
            return [origin]
        repairs = (self._undeclared.repair_for(module, "") for module in extension.modules)
        if folder := next((each.target for each in repairs if each and each.action == "record"), ""):
            return [str(self.probed.prober.root / folder)]
        release = parse_release(extension.version)
        if not release:
            return []
        exact, limits = f"{name}=={release.public}", self._asked_of(row.name if row else name)
        if row:
            is_other = name != row.name or getattr(self.examined.misfits.get(name), "cause", "") == NAMESAKE
            series = f"{name}<{release.major + 1}" if release.major else f"{name}<0.{release.minor + 1}"
            near = [] if is_other or row.on_index else [exact] * (not row.prebuilt) + [f"{series},{limits}".rstrip(",")]
            return [] if row.forks_of else [*near, row.name + limits]
        # The same release under the same name shows that the index has this package, and no namesake.
        offered = self._index.usable(name, self._stack.platform, self._stack.python) if extension.from_index else []
        files = [file for file in offered if file.release.public == release.public]
        known = known_packages().named(name)
        if not files or (any(not file.tags for file in files) and not (known and known.prebuilt)):
            return [exact] if files else []
        if self._is_left_behind(name, offered):
            return []
        # A release from before the package had binaries would import, and be another library.
        compiled = [file.release for file in offered if any(tag.platform != "any" for tag in file.tags)]
        first, last = min(compiled, default=release), max(compiled, default=release)
        return [f"{name}>={first.public},<={last.public},{limits}".rstrip(",")]

    def _is_left_behind(self, name: str, offered: Sequence[File]) -> bool:
        """Tell whether a package's last release is installed, and is for an earlier torch."""
        is_last = parse_release(self._installed.versions[name]) == max(file.release for file in offered)
        cause = getattr(self.examined.misfits.get(name), "cause", "")
        return cause in _FOR_ANOTHER_TORCH and is_last and self._is_older_than_torch(name)

    def _is_older_than_torch(self, name: str) -> bool:
        own, torch = self._published(name), self._published("torch")
        return bool(own and torch and own < torch)

    def _plain_repairs(self, cause: Cause) -> list[RecordedRepair | None]:
        owners = self._owners(cause)
        why = f"{self.probed.prober.place_of(cause) or 'its import'} raises {cause.text}"[:240]
        if mends := [
            each
            for each in (
                *self._unmet(owners, cause),
                *self._damaged(owners, cause),
                *self._namesake(cause),
                *self._without_kernels(cause, why),
                *self._empty_records(cause),
                *self._outdated(owners, cause, why),
                *self._optional(owners, cause),
                *self._headless(owners, cause),
                *self._unbuilt_folder(cause, why),
            )
            if self._is_new(each)
        ]:
            return list(mends)
        extensions = self.examined.extensions
        # An editable install is on record, but Python cannot find it.
        for each in (each for each in extensions.values() if each.editable and cause.missing in each.modules):
            return [self.rebuild(each, why)]
        stale = next((extensions[name] for name in owners if name in extensions), None)
        is_stale = cause.kind == "Crash" or _STALE_BINARY.search(cause.message) or cause.needs_other_numpy
        is_stale = is_stale and not cause.lacks_system_library
        lacks_own = stale and cause.absent.partition(".")[0] in stale.modules and not stale.binaries
        return [self.rebuild(stale, why)] if stale and (is_stale or lacks_own) else []

    def _owners(self, cause: Cause) -> list[str]:
        """List the packages that an exception came through, the innermost first."""
        extensions = self.examined.extensions.values()
        named = (each.name for each in extensions if any(str(path) in cause.message for path in each.binaries))
        files = [frame.file for frame in reversed(cause.frames)]
        editable = (
            each.name for file in files for each in extensions if each.editable and file.startswith(each.origin)
        )
        # Windows names only the module that did not load.
        by_module = (
            each.name
            for each in extensions
            for facts in each.binaries.values()
            if f"importing {facts.module.rpartition('.')[2]}:" in cause.message and not files
        )
        return list(dict.fromkeys(filter(None, [*named, *by_module, *map(self._installed.owner_of, files), *editable])))

    def rebuild(self, extension: InstalledExtension, why: str) -> RecordedRepair | None:
        if extension.name in COMPANIONS:
            return RecordedRepair(action="rebuild", target=extension.name, why=f"{why}; from where torch came")
        if not (sources := self.sources_of(extension)):
            return None
        origin = sources[0] if re.search(r"[/\\]", sources[0]) else "a wheel that fits, or else its sources"
        return RecordedRepair(action="rebuild", target=extension.name, why=f"{why}; from {origin}")

    def _unmet(self, owners: Sequence[str], cause: Cause) -> Iterator[RecordedRepair]:
        """Yield the requirements of these packages that another install has broken, or left out."""
        versions, providers = self._installed.versions, self._providers(cause)
        # Where a module lacks a name, anyone's requirement of the module's package may tell which release has it.
        for owner in dict.fromkeys([*owners, *(self._installed.distributions if providers else ())]):
            for needed in self.requirements_of(owner):
                name = canonicalize_name(needed.name)
                if owner not in owners and name not in providers:
                    continue
                has_it = name in versions or any(known_packages().rivals(name, list(versions)))
                is_met = allows_installed(needed, versions[name]) if name in versions else has_it
                # A program's own choice of version may work, so only what the exception concerns is moved.
                concerns = owner == "torch" or (
                    name in self._concerned(owners, cause) if has_it else bool(cause.missing)
                )
                if (
                    not is_met
                    and concerns
                    and not needed.url
                    and (name not in self._fixed or owner == "torch" or not has_it)
                ):
                    needed.marker = None
                    present = f"there is {versions[name]}" if has_it else "it is not installed"
                    yield RecordedRepair(action="add", target=str(needed), why=f"{owner} requires it, and {present}")

    def _optional(self, owners: Sequence[str], cause: Cause) -> Iterator[RecordedRepair]:
        """Yield a missing module's package where the package that imports it names that among its options."""
        wanted = "" if cause.owner else canonicalize_name(cause.missing)
        for owner in owners if wanted and not known_packages().providing(cause.missing) else ():
            for needed in self.requirements_of(owner, optional=True):
                if canonicalize_name(needed.name) == wanted and needed.marker and not needed.url:
                    needed.marker = None
                    yield RecordedRepair(action="add", target=str(needed), why=f"{owner} imports it, and names it")
                    return

    def _headless(self, owners: Sequence[str], cause: Cause) -> Iterator[RecordedRepair]:
        """Yield OpenCV's edition without windows, on a machine that lacks a desktop's libraries."""
        versions = self._installed.versions
        editions = [name for name in ("opencv-python", "opencv-contrib-python") if name in versions]
        if _OF_A_DESKTOP.match(cause.absent_library) and any(name.startswith("opencv-") for name in owners[:1]):
            for name in editions:
                yield RecordedRepair(action="remove", target=name, why=f"it needs {cause.absent_library}")
            for name in editions[-1:]:
                why = "it is the same without windows"
                yield RecordedRepair(action="reinstall", target=f"{name}-headless=={versions[name]}", why=why)

    def _unbuilt_folder(self, cause: Cause, why: str) -> Iterator[RecordedRepair]:
        """Yield the folder whose sources are imported where they lie, if their binary is absent or does not load."""
        root = self.probed.prober.root
        refused = re.search(r"(\S.*?\.(?:so|pyd)): undefined symbol", cause.message)
        file = refused[1] if refused else cause.owner
        if not file or Path(file).is_relative_to(self.examined.python.prefix) or self._installed.owner_of(file):
            return
        folders = (each for each in Path(file).parents if each.is_relative_to(root))
        folder = next((each for each in folders if Package.at(each).compiles), None)
        if not folder or any(each.editable and each.folder == folder for each in self.examined.extensions.values()):
            return
        script, module = Package.at(folder).tree.setup_script("."), cause.absent.rpartition(".")[2]
        if refused or (script and module and re.search(rf"\b{module}\b", script.code)):
            yield RecordedRepair(action="build", target=f"-e {folder}", why=why)

    def _providers(self, cause: Cause) -> list[str]:
        """List the packages that have the module which lacks something. Several share a namespace."""
        owner = self._installed.owner_of(cause.owner)
        return [owner] if owner else self._installed.having(cause.absent.partition(".")[0]) if cause.absent else []

    def _namesake(self, cause: Cause) -> Iterator[RecordedRepair]:
        """Replace a package that was installed by a module's name, where the catalogue gives that module another."""
        module = cause.absent.partition(".")[0]
        row, name = known_packages().providing(module), canonicalize_name(module)
        is_mistaken = (
            row
            and row.name != name
            and not (row.is_rival(name) or row.forks_of or name in (*row.other_names, *row.conda_names))
        )
        if row and is_mistaken and name in self._providers(cause):
            yield RecordedRepair(action="remove", target=name, why=f"it is not {row.name}, and has no {cause.absent}")
            yield RecordedRepair(action="add", target=row.name, why=f"it has the module {module}")

    def _without_kernels(self, cause: Cause, why: str) -> Iterator[RecordedRepair]:
        """Yield the real CUDA package where a name is missing from an edition with no binaries, such as mmcv-lite."""
        row = known_packages().providing(cause.absent) if cause.absent else None
        for name in self._providers(cause)[:1] if row and row.kernels and not row.forks_of else ():
            extension = self.examined.extensions.get(name)
            if row and not (extension and (extension.binaries or extension.ships_kernels or extension.origin)):
                newer = f">{self._installed.versions[name].partition('+')[0]}" if name == row.name else ""
                if not newer:
                    yield RecordedRepair(action="remove", target=name, why=f"it is {row.name} without its kernels")
                yield RecordedRepair(action="add", target=row.name + newer, why=why)

    def _empty_records(self, cause: Cause) -> Iterator[RecordedRepair]:
        """Yield the .dist-info folders that an uninstall left empty. Python may read a version from one of them."""
        concerned = self._concerned((), cause)
        for folder in sorted(Path(self.examined.python.site).glob("*.dist-info")):
            is_empty = not any((folder / name).exists() for name in ("METADATA", "RECORD"))
            if is_empty and canonicalize_name(folder.name.partition("-")[0]) in concerned:
                yield RecordedRepair(action="remove", target=folder.name, why="it is a package's record, and is empty")

    def _outdated(self, owners: Sequence[str], cause: Cause, why: str) -> Iterator[RecordedRepair]:
        """Yield a newer release of a package that is never stepped through, where it uses a name that is gone."""
        name = next(iter(owners), "")
        extension = self.examined.extensions.get(name)
        row, is_plain = removed_name(cause.absent), not extension or (extension.from_index and not extension.binaries)
        if not cause.absent or name in COMPANIONS or (row and row.equivalent):
            return
        if name == "setuptools" and is_ever_standard(cause.absent.partition(".")[0]):
            yield RecordedRepair(action="add", target="setuptools>=70.1,<82", why=why)
        elif is_plain and name and cause.absent.startswith("torch.") and self._lacks_wheels(name):
            # Those such as deepspeed publish no wheels, and only wheels are tried one by one.
            release = self._installed.versions[name].partition("+")[0]
            yield RecordedRepair(action="add", target=f"{name}>{release}", why=why)

    def _lacks_wheels(self, name: str) -> bool:
        files = [file for file in self.client.files(name) if not file.tags or file.runs_on(self._stack.platform)]
        newest = max((file.release for file in files), default=None)
        return bool(newest) and not any(file.tags for file in files if file.release == newest)

    def _concerned(self, owners: Sequence[str], cause: Cause) -> set[str]:
        words = map(canonicalize_name, re.findall(r"[\w.-]*\w", cause.message[:2000]))
        return {*owners, *self._providers(cause), *words, *(["numpy"] if cause.needs_other_numpy else [])}

    def _damaged(self, owners: Sequence[str], cause: Cause) -> Iterator[RecordedRepair]:
        """Yield the packages that have lost files, as when another that shared them was uninstalled."""
        needed = (canonicalize_name(each.name) for owner in owners for each in self.requirements_of(owner))
        tops = self._installed.having(cause.absent.partition(".")[0]) if cause.absent else []
        # torch requires some of NVIDIA's libraries only through another package.
        libraries = (name for name in self._installed.versions if "torch" in owners and name.startswith("nvidia-"))
        refused = cause.refused_library
        altered = self._installed.owner_of(refused) if refused and self._installed.is_altered(refused) else ""
        for name in dict.fromkeys([altered, *tops, *owners, *needed, *libraries]):
            why = (
                f"its {Path(refused).name} is damaged" if name and name == altered else self._installed.damage_to(name)
            )
            if why and name != "torch":
                extension = self.examined.extensions.get(name)
                if repair := self.rebuild(extension, why) if extension and not extension.from_index else None:
                    yield repair
                elif not (extension and not extension.from_index):
                    yield RecordedRepair(
                        action="reinstall", target=f"{name}=={self._installed.versions[name]}", why=why
                    )

    def _asked_of(self, name: str) -> str:
        """Return the limits that the other installed packages, and their options, set on one."""
        limits = SpecifierSet()
        for other, package in self._installed.distributions.items():
            if name.replace("-", "").lower() in re.sub(r"[-_.]", "", " ".join(package.requires or ())).lower():
                for needed in self.requirements_of(other, optional=True):
                    limits &= needed.specifier if canonicalize_name(needed.name) == name else SpecifierSet()
        return str(limits)

    def _search(
        self, stepper: Stepper, name: str, cause: Cause, date: datetime | None, works: Works
    ) -> list[RecordedRepair]:
        """Unlike a project's, its packages may also be too old, and no lock moves those that have to follow."""
        # Where torch has dropped a name, a still earlier release could only put off its use.
        is_too_old = _lacks_torchs_name(cause) and self._is_older_than_torch(name)
        moves = (
            stepper.step_forward(name, date, works, search=False)
            or (not is_too_old and stepper.step_back(name, "", date, works))
            or stepper.step_forward(name, date, works, search=True)
        )
        repairs = []
        for other, file in moves.items():
            why, present = f"it goes with {name} {moves[name].release}", self._installed.versions.get(other)
            if present and file.release > (parse_release(present) or file.release):
                repairs.append(RecordedRepair(action="upgrade", target=f"{other}=={file.release}", why=why))
            elif present:
                repairs.append(RecordedRepair(action="hold", target=f"{other}<={file.release}", why=why))
            elif other in COMPANIONS:
                repairs.append(RecordedRepair(action="add", target=other, why=why))
        return repairs

    def _provide(self, module: str, why: str) -> RecordedRepair | None:
        if module.partition(".")[0] in COMPANIONS:
            return RecordedRepair(action="add", target=module.partition(".")[0], why=why)
        if module in _ONCE_BROUGHT:
            return RecordedRepair(action="add", target=_ONCE_BROUGHT[module], why=why)
        repair = self._undeclared.repair_for(module, why)
        if repair and repair.action == "record":
            return RecordedRepair(action="build", target=str(self.probed.prober.root / repair.target), why=why)
        return (repair if repair.target != "torch" else None) if repair else self._listed(module, why)

    def _listed(self, module: str, why: str) -> RecordedRepair | None:
        """Find a module's package in the code's requirements, unless they name an index, which may be its true home."""
        stated, name = self._undeclared.repo.requirements, canonicalize_name(module)
        row = next((each for each in stated.packages if (each.kind, each.name) == ("pypi", name)), None)
        if not row or stated.places or known_packages().named(name):
            return None
        return RecordedRepair(action="add", target=name + row.version, why=f"{row.place} names it, and {why}")

    @property
    def _stack(self) -> Stack:
        return self.examined.stack

    @property
    def _installed(self) -> Installation:
        return self.examined.installed

    @property
    def _may_restore(self) -> bool:
        return True

    @cached_property
    def _index(self) -> IndexFitter:
        return IndexFitter(self.client, self.probed.prober.root, host_glibc())

    @cached_property
    def _fixed(self) -> Collection[str]:
        stack = (name for name in self._installed.versions if is_stack_package(name, "pypi"))
        extensions = self.examined.extensions.values()
        # A trial shows whether another wheel loads, but not whether the catalogue's rules allow it.
        tied = (each.name for each in extensions if not each.from_index or known_packages().special(each.name))
        return {*stack, *tied, *self.examined.misfits}

    @cached_property
    def _undeclared(self) -> Undeclared:
        return undeclared_in(self.probed.prober.root)

    @cached_property
    def _uses(self) -> list[tuple[RemovedName, str]]:
        """A Python that imports is left as it is."""
        return super()._uses if any(self.probed.first_faults()) else []


def _lacks_torchs_name(cause: Cause) -> bool:
    return bool(cause.owner) and cause.absent.partition(".")[0] in ("torch", *COMPANIONS)
