"""provision build and provision wheel: choose the extensions, and the Python to build them for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from packaging.utils import canonicalize_name

from provisioner import process
from provisioner.errors import BadInput
from provisioner.extensions import fetch
from provisioner.extensions.named import count_compiled_files, with_known_settings
from provisioner.extensions.request import Built, Options, WheelDir, architectures, folder_of
from provisioner.extensions.targets import Source, describe, find_source, is_named, name_of, parse_target
from provisioner.folders import user_cache
from provisioner.install import installed
from provisioner.machine.environment import Environment
from provisioner.portable.common import architecture_variables
from provisioner.portable.plan import host_platform
from provisioner.project.locked import Locked, host_plan
from provisioner.project.manifest import Manifest
from provisioner.project.project import Project, find_project, nearest_project
from provisioner.rules.versions import version
from provisioner.scan.package import Package
from provisioner.scan.requirements import indexes_in_files
from provisioner.sources.extension import Archive, Extension, Folder, Git
from provisioner.sources.settings import link_urls
from provisioner.state import digest
from provisioner.workflows.context import Context
from provisioner.workflows.extensions import BuildPlan, project_options, recorded_plan
from provisioner.workflows.indexes import python_indexes
from provisioner.workflows.requirement_files import Listed, Sorted, read_files, sort_listed
from provisioner.workflows.stacks import choose_stack


@dataclass(frozen=True, kw_only=True)
class BuildRequest:
    """The arguments of `build` or `wheel`."""

    targets: Sequence[str]
    python: str | None
    gpus: Sequence[str]
    toolkit: str
    port: bool
    force: bool
    jobs: int | None
    settings: Sequence[str]
    command: Callable[..., str]
    """Returns the user's own command with more flags, for advice."""
    stack: str | None = None
    find_links: Sequence[str] = ()
    requirement_files: Sequence[Path] = ()
    editable: bool | None = None
    """By default a folder is editable in a project, and a copy in the user's own Python."""
    dependencies: bool = True
    imports_later: bool = False
    """Whether a package that does not import is left to the caller, which can repair it."""
    out: Path | None = None
    """The folder for wheels, which are then not installed."""

    def apply_to(self, options: Options) -> Options:
        flags = replace(options, force=self.force, jobs=self.jobs, dependencies=self.dependencies, command=self.command)
        return replace(flags, port=self.port or options.port, imports_later=self.imports_later)

    @property
    def compiles(self) -> bool:
        """Whether no prebuilt wheel will do."""
        return bool(self.force or self.settings or self.out)


@dataclass(frozen=True, kw_only=True)
class Preview:
    """What `build` would do for one target."""

    name: str
    source: str
    """A wheel's URL, or the sources at their version or commit."""
    files: int | None
    """How many would be compiled. None for a prebuilt wheel."""
    installed: bool = False
    unchecked: bool = False
    """Whether the wheel is too large for a dry run to download and examine."""


def plan_build(request: BuildRequest, context: Context) -> BuildPlan:
    """Choose the extensions and the environment. Bad input is refused before anything is downloaded."""
    sources = list(dict.fromkeys(map(parse_target, request.targets)))
    if bad := [setting for setting in request.settings if "=" not in setting]:
        raise BadInput(f"the setting {bad[0]!r} is not KEY=VALUE")
    if request.out and not (existing := next(filter(Path.exists, (request.out, *request.out.parents)))).is_dir():
        raise BadInput(f"--out needs a folder, and {existing} is a file")
    if project := project_of(request):
        project = choose_stack(project, request.stack, context.reporter)
    listed = read_files(request.requirement_files) if request.requirement_files else None
    plan = (
        _in_project(request, project, sources, context) if project else _for_python(request, sources, listed, context)
    )
    if listed and plan.by_name:
        plan = _with_listed(plan, sort_listed(listed, plan.by_name), request)
    if plan.by_name:
        plan.by_name.check(plan.extensions)
    if not request.out:
        return plan
    settings = Manifest.read(project).settings if project else None
    names_gpus = request.gpus or (settings and settings.request.gpus)
    activate = plan.activate if names_gpus else lambda extension: _with_ptx(plan.activate(extension))
    return replace(plan, activate=activate, prefix=None, to=WheelDir(request.out))


def _with_listed(plan: BuildPlan, listed: Sorted, request: BuildRequest) -> BuildPlan:
    extensions = list(plan.extensions)
    for stated in listed.targets:
        target = _as_target(stated.source, plan.options)
        settings = (*target.settings, *stated.settings, *request.settings)
        extensions.append(replace(target, editable=bool(request.editable), settings=settings))
    # A project's lock decides its ordinary packages.
    ordinary = listed.ordinary if request.dependencies and not plan.options.is_project else ()
    return replace(plan, extensions=extensions, ordinary=ordinary)


def preview_targets(plan: BuildPlan) -> Iterator[Preview]:
    """Say what each target would take. Nothing is installed, and no package's code or activation script runs."""
    by_name, index = plan.by_name, plan.options.index
    assert by_name
    for at, target in enumerate(plan.extensions):
        chosen = by_name.preview(target, plan.extensions[at + 1 :]) if is_named(target) else target
        if isinstance(chosen, str):
            yield Preview(name=name_of(target), source=f"{name_of(target)}=={chosen}", files=None, installed=True)
            continue
        if not isinstance(chosen, Extension):
            name = canonicalize_name(chosen.file.name.partition("-")[0])
            yield Preview(name=name, source=chosen.file.url, files=None, unchecked=not chosen.sha256)
            continue
        source = fetch.pin(chosen.source, index, python=by_name.stack.python)
        folder = folder_of(source, plan.options) if isinstance(source, Folder) else fetch.sources_of(source, index)
        if not plan.options.is_project:
            plan.activate(replace(chosen, source=source))  # It tells what the toolchain would take.
        yield Preview(name=name_of(chosen), source=describe(source), files=count_compiled_files(folder))


def project_of(request: BuildRequest) -> Project | None:
    """Find the project around the current folder, or else the one around the sources. --python means none."""
    if request.python is not None:
        return None
    folders = [Path(source.path) for source in map(parse_target, request.targets) if isinstance(source, Folder)]
    project = next(filter(None, map(nearest_project, (None, *folders))), None)
    return project or (None if request.stack is None else find_project())


def _in_project(request: BuildRequest, project: Project, sources: list[Source], context: Context) -> BuildPlan:
    for flag, value in (("--gpu", ";".join(request.gpus)), ("--toolkit", request.toolkit)):
        if value:
            raise BadInput(
                f"{flag} goes with --python; a project records its own",
                fix=process.quote(["provision", "update", flag, value]),
            )
    settings = Manifest.read(project).settings
    recorded = settings.extensions_for(host_platform()) if settings else ()
    options = project_options(project, offline=context.offline)
    options = request.apply_to(replace(options, port=settings.port, known=settings.known) if settings else options)
    if not (sources or request.requirement_files) and recorded and _means_all(project):
        chosen = list(recorded)
    else:
        sources = sources if sources or request.requirement_files else [Folder(str(find_source(None, project.root)))]
        chosen = [_as_recorded(source, recorded, options) for source in sources]
    extensions = [
        replace(
            extension,
            editable=extension.editable if request.editable is None else request.editable,
            settings=(*extension.settings, *request.settings),
        )
        for extension in chosen
    ]
    activate = cache(partial(installed.environment, project, offline=context.offline))
    prefix = None if context.dry_run else installed.active_conda_prefix(project) or installed.installed_prefix(project)
    locked = Locked.read(project)
    if not prefix or request.requirement_files or not all(extension in recorded for extension in chosen):
        from provisioner.workflows.named import ByName

        host_plan(locked)
        context.consent.recall(locked.settings.sources)
        by_name = ByName(
            stack=locked.stack_for_named_gpus(host_platform()),
            environment=activate,
            toolchain_at_hand=activate,
            options=options,
            context=context,
            links=[*link_urls(request.find_links, Path.cwd()), *link_urls(locked.settings.find_links, project.root)],
            compile_only=request.compiles,
            makes_wheels=bool(request.out),
        )
        return BuildPlan(extensions=extensions, options=options, activate=lambda _: activate(), by_name=by_name)
    return replace(recorded_plan(locked, prefix, activate, options), extensions=extensions)


def _means_all(project: Project) -> bool:
    """Return whether no TARGET means all the recorded ones. Inside a package below the top, it means that package."""
    here = Path.cwd().resolve()
    return not any(
        Package.at(folder).is_buildable for folder in (here, *here.parents) if project.root in folder.parents
    )


def _as_recorded(source: Source, recorded: Sequence[Extension], options: Options) -> Extension:
    """Return the recorded extension, with its patches and settings, that a folder, a URL or a name stands for."""
    for extension in recorded:
        if isinstance(source, Folder) and isinstance(extension.source, Folder):
            same = folder_of(source, options) == folder_of(extension.source, options)
        elif isinstance(source, Git) and isinstance(extension.source, Git):
            same = source in (extension.source, replace(extension.source, revision=""))
        else:
            names = {canonicalize_name(name) for name in (extension.name, describe(extension.source))}
            package = options.known.special(describe(source))
            same = isinstance(source, Archive) and canonicalize_name(source.requirement) in names
            same = same or (package is not None and package == options.known.special(extension.name))
        if same:
            return extension
    return _as_target(source, options)


def _as_target(source: Source, options: Options) -> Extension:
    """Return the extension for a target. The repository's own copy of a known package wins over its bare name."""
    from provisioner.workflows.named import own_copy

    folder = own_copy(source.requirement, options) if isinstance(source, Archive) else None
    extension = Extension(source=Folder(str(find_source(folder))) if folder else source)
    return extension if is_named(extension) else with_known_settings(extension, options.known)


def _for_python(request: BuildRequest, sources: list[Source], listed: Listed | None, context: Context) -> BuildPlan:
    from provisioner.checks.extensions import triton_findings
    from provisioner.port.needs import library_needs
    from provisioner.resolve.request import parse_gpus
    from provisioner.toolchain.needs import libraries_in
    from provisioner.workflows.named import ByName
    from provisioner.workflows.toolchain import ExistingPython, offer_active_python
    from provisioner.workflows.uv_project import record_in_uv

    python = offer_active_python(context.reporter, request.command) if request.python is None else request.python
    sources = sources if sources or listed else [_package_here(python, installs=not request.out)]
    folders = [Path(source.path) for source in sources if isinstance(source, Folder)]
    existing = ExistingPython.read(
        python,
        context,
        command=request.command,
        gpus=parse_gpus(request.gpus),
        toolkit=request.toolkit,
        changes_python=not request.out,
    )
    beside = existing.found.executable.parent
    prefix = beside.parent if beside.name in ("bin", "Scripts") else beside
    options = Options(
        root=Path.cwd(),
        logs=logs_of(existing.found.executable),
        offline=context.offline,
        prefix=prefix,
        # A dry run builds nothing, so the indexes that the sources' own files name are not asked.
        indexes=partial(
            python_indexes,
            prefix,
            [] if context.dry_run else folders,
            indexes_in_files(listed.root, listed.places) if listed else None,
        ),
    )
    options = request.apply_to(options)
    by_name = ByName(
        stack=existing.own,
        environment=existing.as_it_is,
        toolchain_at_hand=existing.with_cached_toolchain,
        options=options,
        context=context,
        links=link_urls(request.find_links, Path.cwd()),
        compile_only=request.compiles,
        makes_wheels=bool(request.out),
    )
    with_toolchain = cache(existing.with_toolchain)

    def activate(extension: Extension) -> Environment:
        folder, package = by_name.sources(extension), options.known.named(name_of(extension))
        needs = library_needs(folder) if folder else []
        headers = {need.package for need in needs if need.applies_to(host_platform())}
        headers |= set(package.headers if package else ())
        return with_toolchain(frozenset(libraries_in([*folders, *filter(None, [folder])])), frozenset(headers))

    extensions = [
        replace(target, editable=bool(request.editable), settings=(*target.settings, *request.settings))
        for target in (_as_target(source, options) for source in sources)
    ]

    def finish(plan: BuildPlan, done: Sequence[tuple[Extension, Built]]) -> None:
        context.reporter.findings(triton_findings(existing.found))
        record_in_uv(plan, done, context)

    # `fix` records nothing that it may yet undo, and `wheel` installs nothing.
    last = None if request.out or request.imports_later else finish
    return BuildPlan(extensions=extensions, options=options, activate=activate, by_name=by_name, finish=last)


def _package_here(python: str, *, installs: bool) -> Folder:
    """Return the current folder's package. An application's own pyproject.toml is not meant to be installed."""
    folder = find_source(None, python=python)
    if installs and not Package.at(folder).is_extension:
        commands = [["build", "-r", "requirements.txt"]] if (folder / "requirements.txt").is_file() else []
        commands += [["fix"], ["build", "."]]
        raise BadInput(
            f"the package in {folder} compiles nothing, and no TARGET was given",
            fix="\nor: ".join(
                process.quote(["provision", verb, "--python", python, *rest]) for verb, *rest in commands
            ),
        )
    return Folder(str(folder))


def logs_of(python: Path) -> Path:
    return user_cache() / "logs" / digest(str(python))[:8]


def _with_ptx(environment: Environment) -> Environment:
    """Add PTX to the newest architecture, so that a wheel also runs on later GPUs."""
    listed = sorted(architectures(environment.variables), key=version)
    if not listed or environment.variables.get("PROVISION_ARCHS"):
        return environment
    with_ptx = [*listed[:-1], listed[-1].removesuffix("+PTX") + "+PTX"]
    return replace(environment, variables={**environment.variables, **architecture_variables(with_ptx)})
