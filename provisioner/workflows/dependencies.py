"""provision add and provision remove: edit the manifest, then update with the same stack."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from provisioner import process
from provisioner.errors import BadInput, MachineLacks, NoStack
from provisioner.extensions.named import addresses_of, source_of, wanted_by_name, with_known_settings
from provisioner.extensions.targets import describe, is_named, name_of, parse_target
from provisioner.project.editing import Kind, spec_table, with_dependency, without_dependency
from provisioner.project.locked import Locked
from provisioner.project.manifest import Manifest
from provisioner.project.project import Project
from provisioner.project.requirements import FittedRequirement, read_repository_record
from provisioner.project.settings import Settings, extension_table, read_extensions, refuse_credential
from provisioner.project.stacks import for_stack
from provisioner.repairs import RecordedRepair
from provisioner.requirements.conda import CondaSolver, no_second_torch, spec_of
from provisioner.requirements.fetched import pin_extension
from provisioner.requirements.names import pypi_name
from provisioner.requirements.pypi import IndexFitter
from provisioner.resolve.catalog import CONDA_FORGE, ChannelCatalog
from provisioner.resolve.request import parse_channel, parse_each, parse_package
from provisioner.resolve.specs import Spec, parse_spec
from provisioner.rules.known_packages import ON_INDEX, KnownPackage
from provisioner.rules.requirement_syntax import name_in, parse_requirement
from provisioner.rules.stack import COMPANIONS
from provisioner.rules.versions import dotted, version
from provisioner.rules.wanted import Wanted
from provisioner.scan.documents import is_document
from provisioner.scan.package import Package
from provisioner.scan.repository import find_own_copies, folder_of
from provisioner.scan.tree import Tree
from provisioner.sources.client import url_hashes
from provisioner.sources.extension import Archive, Extension, Folder
from provisioner.sources.index import is_public
from provisioner.workflows.change import Changed, update_draft
from provisioner.workflows.command_line import Change
from provisioner.workflows.context import Context, working_in
from provisioner.workflows.planning import Draft, open_catalog

log = logging.getLogger(__name__)

_CONSENT_FIX = "run it again with --yes"
# By its command, the conda package of each of the toolkit's debugging tools.
_TOOLS = {"cuda-gdb": "cuda-gdb", "compute-sanitizer": "cuda-sanitizer-api", "ncu": "nsight-compute"}
_TOOLS |= {package: package for package in _TOOLS.values()}


def add(project: Project, specs: Sequence[str], kind: Kind | None, change: Change, context: Context) -> Changed:
    """Add packages. Extensions are built only if one of the packages turns out to be one."""
    with working_in(project, dry_run=context.dry_run):
        locked = Locked.read(project)
        draft = draft_with_packages(locked, specs, kind, context, change)
        build = change.build and (bool(draft.added) or draft.settings.extensions != locked.settings.extensions)
        return update_draft(draft, replace(change, build=build), context)


def draft_with_packages(
    locked: Locked, specs: Sequence[str], kind: Kind | None, context: Context, change: Change
) -> Draft:
    """Return a draft with more packages. With no kind, each comes from conda where conda has one that fits."""
    draft = Draft.edit(locked)
    catalog = open_catalog(draft, context, None, consent_fix=_CONSENT_FIX)
    adding = _Adding(locked=locked, manifest=locked.manifest, settings=locked.settings, catalog=catalog, change=change)
    for text in parse_each(specs, parse_package):
        adding.add(text, kind)
    settings = replace(adding.settings, sources=tuple(context.consent.agreed))
    return replace(
        draft, manifest=adding.manifest, settings=settings, unlimited=tuple(adding.unlimited), added=tuple(adding.added)
    )


def add_extensions(
    project: Project, targets: Sequence[str], settings: Sequence[str], change: Change, context: Context
) -> Changed:
    """Record extensions, each with the same settings for its build backend."""
    with working_in(project, dry_run=context.dry_run):
        locked = Locked.read(project)
        draft, stored, python = Draft.edit(locked), locked.settings, locked.stack(next(iter(locked.plans))).python
        catalog = open_catalog(draft, context, None, consent_fix=_CONSENT_FIX)
        for text in parse_each(targets, str):
            extension = _parse_extension(text, project, settings)
            if is_named(extension) and stored.known.special(name_of(extension)):
                extension = _known_source(extension, locked, catalog, context)
            extension = with_known_settings(extension, stored.known)
            refuse_credential(describe(extension.source))
            stored = _with_extension(stored, pin_extension(extension, catalog.index, python=python))
        stored = replace(stored, sources=tuple(context.consent.agreed))
        return update_draft(replace(draft, settings=stored), change, context)


def remove(project: Project, names: Sequence[str], kind: Kind | None, change: Change, context: Context) -> Changed:
    with working_in(project, dry_run=context.dry_run):
        locked = Locked.read(project)
        manifest, settings = locked.manifest, locked.settings
        for name in (_TOOLS.get(text.lower(), text) for text in parse_each(names, parse_package)):
            without = without_dependency(manifest, (kind,) if kind else ("conda", "pypi"), name)
            kept = tuple(
                text for text in settings.request.packages if kind == "pypi" or parse_spec(text).name != name.lower()
            )
            extensions = tuple(other for other in settings.extensions if kind or not _is_called(other, name, project))
            after = replace(settings, request=replace(settings.request, packages=kept), extensions=extensions)
            after = after if kind else _without_cuda_package(after, name)
            after = after if kind else _without_repaired(after, name, locked)
            if not without and after == settings:
                raise _not_removable(name, locked)
            manifest, settings = without or manifest, after
        return update_draft(replace(Draft.edit(locked), manifest=manifest, settings=settings), change, context)


@dataclass(kw_only=True)
class _Adding:
    """The manifest and the settings while packages are added to them."""

    locked: Locked
    manifest: Manifest
    settings: Settings
    catalog: ChannelCatalog
    change: Change
    added: list[str] = field(default_factory=list)
    unlimited: list[tuple[Kind, str]] = field(default_factory=list)

    def add(self, text: str, kind: Kind | None) -> None:
        if "://" in text or text.startswith((".", "git@")) or os.path.isabs(text):
            self._add_path_or_url(text)
            return
        if kind != "pypi" and (tool := _TOOLS.get(text.lower())):
            self._add_tool(tool)
            return
        on_pypi = parse_requirement(text) if kind != "conda" else None
        if kind == "pypi" and not on_pypi:
            raise BadInput(f"{text!r} is not a PyPI requirement", evidence='write it like tqdm or "tqdm>=4.66"')
        if on_pypi and not on_pypi.url and self._add_known(on_pypi, kind):
            return
        spec = spec_of(on_pypi.name.lower(), str(on_pypi.specifier)) if on_pypi else parse_spec(text)
        if spec.name in ("torch", "pytorch", "python"):
            flag = "--python" if spec.name == "python" else "--torch"
            number = spec.version.lstrip("=<>~").partition(",")[0].removesuffix(".*")
            fix = f"provision update {flag} {number if version(number) else 'any'}"
            raise BadInput(f"{spec.name} is part of the stack, which provision chooses", fix=fix)
        if spec.name in COMPANIONS:
            log.info("adding %s to the stack, since it has to match torch", spec.name)
            others = (other for other in self.settings.request.packages if parse_spec(other).name != spec.name)
            self.settings = replace(
                self.settings, request=replace(self.settings.request, packages=(*others, str(spec)))
            )
        elif on_pypi and (kind == "pypi" or on_pypi.extras or self._belongs_to_pypi(spec)):
            self._add_from_pypi(on_pypi)
        elif not (spec.channel or self._conda_has(spec)):
            raise self._not_in_conda(spec, tried_pypi=bool(on_pypi))
        else:
            self._put("conda", spec.name, spec_table(spec))
            request = self.settings.request
            if spec.channel and parse_channel(spec.channel) not in (*request.channels, CONDA_FORGE):
                channels = (*request.channels, parse_channel(spec.channel))
                self.settings = replace(self.settings, request=replace(request, channels=channels))

    def _add_tool(self, name: str) -> None:
        """Add one of NVIDIA's tools with no limit, since each stack's CUDA version decides its own."""
        platforms: set[str] = set()
        for locked in self.locked.every_stack():
            for solver in (each for each in self._solvers(name, locked) if each.builds(name)):
                stack, named = solver.stack, locked.project.stack_name if locked.manifest.other_stacks else ""
                if not solver.solve([Spec(name)]):
                    versions = f"CUDA {dotted(stack.cuda[:2])} and Python {dotted(stack.python[:2])}"
                    raise NoStack(
                        f"no {name} fits {versions} on {stack.platform}",
                        fix=for_stack(f"provision update --with {name}    # may move the stack", named),
                    )
                platforms.add(stack.platform)
        if not platforms:
            where = ", ".join(self.manifest.platforms)
            raise NoStack(f"the project's channels have no {name} for {where}", cause="package-not-found")
        log.info("adding %s, for the stack's CUDA on %s", name, ", ".join(sorted(platforms)))
        for target in [""] if platforms == set(self.manifest.platforms) else sorted(platforms):
            self.manifest = with_dependency(self.manifest, "conda", name, "*", target)

    def _add_known(self, requirement: Requirement, kind: Kind | None) -> bool:
        """Add a CUDA package, or the package that a module's name stands for. Return False for any other name."""
        known, index, name = self.settings.known, self.catalog.index, canonicalize_name(requirement.name)
        package = known.named(name)
        if not package and (provider := known.providing(requirement.name)):
            exists = index.has(name) or any(solver.builds(name) for solver in self._solvers(name))
            package = None if exists else provider
        if package and index.is_private(name):
            package = None
        if package and not package.is_special and package.name != name:
            log.info("%s means %s", requirement.name, package.name)
            self.add(package.name, kind)
            return True
        package = package if package and package.is_special else None
        if package and kind == "pypi" and package.on_index and not package.is_variant(name):
            log.warning("%s; `provision add %s` gets the CUDA package", ON_INDEX[package.on_index], package.name)
        if kind == "pypi" or not (package or self.change.find_links):
            self.settings = _without_cuda_package(self.settings, name)
            return False
        if package:
            self._refuse_unsupported(package, requirement)
        family = package.name if package else name
        if package and family != name and not package.is_variant(name):
            log.info("%s means %s", requirement.name, family)
        requirement.name = name if package and package.is_variant(name) else family
        self.manifest = without_dependency(self.manifest, ("conda", "pypi"), name) or self.manifest
        others = _without_cuda_package(self.settings, name)
        compiles = self.change.force and (not package or package.has_sources)
        if self.change.force and not compiles:
            log.warning("%s is never compiled, so --force does nothing for it", family)
        compiled = (*others.compile, family) if compiles else others.compile
        self.settings = replace(others, cuda_packages=(*others.cuda_packages, str(requirement)), compile=compiled)
        self.added.append(family)
        return True

    def _refuse_unsupported(self, package: KnownPackage, requirement: Requirement) -> None:
        """Raise if a package works on none of the platforms, so that the stack never moves for it."""
        stacks = map(self.locked.stack_for_named_gpus, self.locked.plans)
        everywhere = [Wanted.of(package, requirement, stack, keep_variant=True) for stack in stacks]
        if all(wanted.refusal() for wanted in everywhere):
            wanted, stack = everywhere[0], everywhere[0].stack
            limits = [need for need in wanted.needs("", 0) if need.subject != "package"]
            unmet = [need for need in limits if getattr(stack, need.subject) not in need.allowed]
            nearest = {need.subject: need.allowed.high or need.allowed.low for need in unmet}
            flags = [word for part, value in nearest.items() for word in (f"--{part}", dotted(value))]
            raise NoStack(
                f"{wanted} cannot work on this project's stack",
                cause="package-unsupported",
                evidence=wanted.refusal(),
                fix=process.quote(["provision", "update", *flags]) + "    # then add it again" if flags else "",
            )

    def _put(self, kind: Kind, name: str, table: Mapping[str, object]) -> None:
        value = str(table["version"]) if list(table) == ["version"] else table
        self.manifest = with_dependency(self.manifest, kind, name, value)
        if value == "*":
            self.unlimited.append((kind, name))
        place = "conda" if kind == "conda" else table.get("url") or table.get("path")
        log.info("adding %s from %s", name, place or self.catalog.index.origin_of(name))

    def _solvers(self, without: str, of: Locked | None = None) -> list[CondaSolver]:
        locked = of or self.locked
        manifest = replace(self.manifest, project=locked.project)
        return [
            CondaSolver(
                catalog=self.catalog,
                channels=manifest.channels,
                stack=locked.stack(platform),
                pins=[spec for spec in manifest.specs(platform) if spec.name != without],
                limits=no_second_torch(locked.lock.packages[platform]),
            )
            for platform in locked.plans
        ]

    def _belongs_to_pypi(self, spec: Spec) -> bool:
        """Return whether only PyPI has it, or it is private: conda's package of that name must not stand in."""
        index, name = self.catalog.index, canonicalize_name(spec.name)
        return (not is_public(name) and index.is_private(name)) or (not self._conda_has(spec) and index.has(name))

    def _not_in_conda(self, spec: Spec, *, tried_pypi: bool) -> NoStack:
        solvers = self._solvers(spec.name)
        builds = [[build for build in solver.builds(spec.name) if spec.is_met_by(build)] for solver in solvers]
        if not all(builds):
            where = ", ".join(solvers[0].channels) + (" or the Python index" if tried_pypi else "")
            platform = solvers[builds.index([])].stack.platform
            fix = "check its name and version" + ("" if tried_pypi else ", or leave --conda out")
            return NoStack(f"no package matches {spec} for {platform} on {where}", cause="package-not-found", fix=fix)
        if solvers[0].limits and any(needed.split()[0] == "pytorch" for needed in builds[0][-1].depends):
            fix = process.quote(["provision", "add", "--pypi", pypi_name(spec.name) or spec.name])
            return NoStack(f"conda's {spec.name} would bring a second torch beside this project's wheel", fix=fix)
        return NoStack(
            f"{spec} conflicts with the locked stack, or with another of the project's packages",
            fix=process.quote(["provision", "update", "--with", str(spec)]) + "    # may move the stack",
        )

    def _conda_has(self, spec: Spec) -> bool:
        return all(solver.builds(spec.name) and solver.solve([spec]) for solver in self._solvers(spec.name))

    def _add_from_pypi(self, requirement: Requirement) -> None:
        name, limits = canonicalize_name(requirement.name), str(requirement.specifier)
        platform = next(iter(self.locked.plans))
        if requirement.marker:
            raise BadInput(
                f"{requirement} has a marker", evidence="in the manifest, put it under [target.PLATFORM] instead"
            )
        in_conda = {pypi_name(conda): package for conda, package in self.locked.lock.packages[platform].items()}
        if (package := in_conda.get(name)) and not (spec := spec_of(package.name, limits)).allows(package.version):
            # pixi holds PyPI to what conda has chosen.
            if self._conda_has(spec):
                self._put("conda", package.name, {"version": spec.version})
                return
        elif not package:
            index = IndexFitter.of(self.manifest, self.catalog.index)
            if not self.catalog.index.has(name):
                raise NoStack(
                    f"the Python index has no package {name}", cause="package-not-found", fix="check its name"
                )
            fitted = FittedRequirement(name=name, kind="pypi", platform=platform, place="", version=limits)
            if isinstance(archive := index.fit(fitted, self.locked.stack(platform).python), Archive):
                log.info("%s has to be compiled, so it is recorded as an extension", name)
                self.settings = _with_extension(self.settings, Extension(name=name, source=archive))
                return
        self._put(
            "pypi",
            name,
            {"version": limits or "*"} | ({"extras": sorted(requirement.extras)} if requirement.extras else {}),
        )

    def _add_path_or_url(self, text: str) -> None:
        """Add a wheel as a dependency, and sources as an extension, whether or not they compile."""
        address = text.rpartition(" ")[2].strip()
        refuse_credential(address)
        if not address.partition("#")[0].endswith(".whl"):
            extension = _parse_extension(text, self.locked.project)
            self.settings = _with_extension(self.settings, pin_extension(extension, self.catalog.index))
            return
        name = canonicalize_name(address.replace("\\", "/").rpartition("/")[2].partition("-")[0])
        if "://" in address and (hashes := url_hashes(address)):
            self.catalog.index.transport.copy(address.partition("#")[0], hashes)
        where = {"url": address} if "://" in address else {"path": _relative(Path(address), self.locked.project)}
        self._put("pypi", name, where)


def _known_source(extension: Extension, locked: Locked, catalog: ChannelCatalog, context: Context) -> Extension:
    """Return the sources that a known package's name means: the repository's own copy, or else its makers'."""
    known, stack = locked.settings.known, locked.stack_for_named_gpus(next(iter(locked.plans)))
    wanted = wanted_by_name(Requirement(describe(extension.source)), stack, known, catalog.index, typed=True)
    if folder := find_own_copies(Tree(locked.project.root), known).get(wanted.package.name):
        return _parse_extension(str(locked.project.root / folder), locked.project, extension.settings)
    for address, what in addresses_of(wanted, known, compile_only=True):
        context.consent.ask_for_addresses([(address, what)])
        if not context.consent.use(address):
            summary = f"{what} are at {address}, and that needs your consent"
            raise MachineLacks(summary, cause="consent-needed", evidence=wanted.why_not_on_index, fix=_CONSENT_FIX)
    return replace(extension, name=wanted.name, source=source_of(wanted, catalog.index))


def _parse_extension(text: str, project: Project, settings: Sequence[str] = ()) -> Extension:
    """Return the extension that a target names. A folder gets its package's name, and a path within the project."""
    extension = Extension(source=parse_target(text), settings=tuple(settings))
    if not isinstance(extension.source, Folder):
        return extension
    path = _relative(Path(extension.source.path), project)
    return replace(extension, source=Folder(path), name=Package(Tree(project.root), path).name)


def _relative(path: Path, project: Project) -> str:
    if not path.resolve().is_relative_to(project.root):
        raise BadInput(
            f"{path} is outside the project, so a teammate's clone would not have it",
            fix=f"record its git URL, or build it here alone: {process.quote(['provision', 'build', path])}",
        )
    return path.resolve().relative_to(project.root).as_posix()


def _with_extension(settings: Settings, new: Extension) -> Settings:
    """Add an extension. It replaces one of the same name or source, and keeps that one's other keys."""
    extensions = list(settings.extensions)
    for at, old in enumerate(extensions):
        if old.source == new.source or (new.name and canonicalize_name(old.name) == new.name):
            extensions[at] = replace(old, name=new.name, source=new.source, settings=new.settings or old.settings)
            break
    else:
        extensions.append(new)
    # What the manifest could not be read back with is refused now.
    return replace(settings, extensions=read_extensions(list(map(extension_table, extensions))))


def _without_cuda_package(settings: Settings, name: str) -> Settings:
    def family(text: str) -> str:
        package = settings.known.special(name_in(text))
        return package.name if package else canonicalize_name(name_in(text))

    kept = tuple(text for text in settings.cuda_packages if family(text) != family(name))
    return replace(
        settings, cuda_packages=kept, compile=tuple(each for each in settings.compile if each != family(name))
    )


def _without_repaired(settings: Settings, name: str, locked: Locked) -> Settings:
    """Drop the repairs that add or hold a package. One that only the instructions name is recorded as left out."""
    plain = canonicalize_name(name)
    kept = [
        each
        for each in settings.repairs
        if each.action == "leave-out" or canonicalize_name(name_in(each.target)) != plain
    ]
    rows = read_repository_record(locked.project).requirements
    if len(kept) == len(settings.repairs) and any(
        each.name == plain and is_document(each.place.rpartition(":")[0]) for each in rows
    ):
        kept.append(RecordedRepair(action="leave-out", target=plain, why="you removed it"))
    return replace(settings, repairs=tuple(kept))


def _is_called(extension: Extension, name: str, project: Project) -> bool:
    folder = folder_of(extension)
    by_path = bool(folder) and (project.root / folder).resolve() in (Path(name).resolve(), project.root / name)
    return by_path or canonicalize_name(name) == canonicalize_name(name_of(extension))


def _not_removable(name: str, locked: Locked) -> BadInput:
    if name.lower() in locked.manifest.stack_names[1:]:
        fix = (
            f"delete [tool.provision.stacks.{name.lower()}] from {locked.project.manifest.name}, then: provision update"
        )
        return BadInput(f"{name} is a stack, and not a package", fix=fix)
    plain = canonicalize_name(name)
    for fitted in read_repository_record(locked.project).requirements:
        package = locked.settings.known.special(fitted.name)
        if canonicalize_name(fitted.name) == plain or (package and package == locked.settings.known.special(name)):
            return BadInput(
                f"{name} comes from {fitted.place}", fix="take it out of that file, then run: provision update"
            )
    packages = [name for some in (*locked.lock.packages.values(), *locked.lock.wheels.values()) for name in some]
    there = plain in map(canonicalize_name, packages)
    return BadInput(
        f"{name} is not one of this project's own dependencies or extensions",
        evidence="it is part of the stack, or another package needs it" if there else "",
    )
