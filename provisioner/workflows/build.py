"""provision build and provision wheel: choose the extensions, and the Python to build them for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from packaging.utils import canonicalize_name

from provisioner import process
from provisioner.errors import BadInput
from provisioner.extensions import fetch
from provisioner.extensions.request import Options, WheelDir, architectures, folder_of
from provisioner.extensions.targets import Source, describe, find_source, parse_target
from provisioner.folders import user_cache
from provisioner.install import installed
from provisioner.machine.environment import Environment
from provisioner.portable.common import architecture_variables
from provisioner.project.locked import Locked
from provisioner.project.manifest import Manifest
from provisioner.project.project import Project, nearest_project
from provisioner.rules.versions import version
from provisioner.scan.package import Package
from provisioner.sources.extension import Archive, Extension, Folder, Git
from provisioner.state import digest
from provisioner.workflows.context import Context
from provisioner.workflows.extensions import BuildPlan, project_options, recorded_plan
from provisioner.workflows.indexes import python_indexes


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
    editable: bool | None = None
    """By default a folder is editable in a project, and a copy in the user's own Python."""
    dependencies: bool = True
    out: Path | None = None
    """The folder for wheels, which are then not installed."""

    def apply_to(self, options: Options) -> Options:
        flags = replace(options, force=self.force, jobs=self.jobs, dependencies=self.dependencies, command=self.command)
        return replace(flags, port=self.port or options.port)


def plan_build(request: BuildRequest, context: Context) -> BuildPlan:
    """Choose the extensions and the environment. Bad input is refused before anything is downloaded."""
    sources = list(dict.fromkeys(map(parse_target, request.targets)))
    if bad := [setting for setting in request.settings if "=" not in setting]:
        raise BadInput(f"the setting {bad[0]!r} is not KEY=VALUE")
    if request.out and not (existing := next(filter(Path.exists, (request.out, *request.out.parents)))).is_dir():
        raise BadInput(f"--out needs a folder, and {existing} is a file")
    project = None if request.python is not None else _project_for(sources)
    plan = _in_project(request, project, sources, context) if project else _for_python(request, sources, context)
    if not request.out:
        return plan
    settings = Manifest.read(project).settings if project else None
    names_gpus = request.gpus or (settings and settings.request.gpus)
    activate = plan.activate if names_gpus else lambda: _with_ptx(plan.activate())
    return replace(plan, activate=activate, prefix=None, to=WheelDir(request.out))


def describe_targets(plan: BuildPlan) -> list[str]:
    """Return what a dry run would build, each at its version or commit."""
    # A dry run may not run a project's activation scripts.
    stack = plan.activate().expected if plan.options.prefix else None
    python = stack.python if stack else ()
    return [describe(fetch.pin(extension.source, plan.options.index, python=python)) for extension in plan.extensions]


def _project_for(sources: Sequence[Source]) -> Project | None:
    """Find the project around the current folder, or else the one around the sources."""
    folders = [Path(source.path) for source in sources if isinstance(source, Folder)]
    return next(filter(None, map(nearest_project, (None, *folders))), None)


def _in_project(request: BuildRequest, project: Project, sources: list[Source], context: Context) -> BuildPlan:
    for flag, value in (("--gpu", ";".join(request.gpus)), ("--toolkit", request.toolkit)):
        if value:
            raise BadInput(
                f"{flag} goes with --python; a project records its own",
                fix=process.quote(["provision", "update", flag, value]),
            )
    settings = Manifest.read(project).settings
    recorded = settings.extensions if settings else ()
    options = replace(project_options(project, offline=context.offline), port=bool(settings and settings.port))
    options = request.apply_to(options)
    if not sources and recorded and _means_all(project):
        chosen = list(recorded)
    else:
        sources = sources or [Folder(str(find_source(None, project.root)))]
        chosen = [_as_recorded(source, recorded, options) for source in sources]
    extensions = [
        replace(
            extension,
            editable=extension.editable if request.editable is None else request.editable,
            settings=(*extension.settings, *request.settings),
        )
        for extension in chosen
    ]
    activate = partial(installed.environment, project, offline=context.offline)
    if context.dry_run or not all(extension in recorded for extension in chosen):
        return BuildPlan(extensions=extensions, options=options, activate=activate)
    prefix = installed.active_conda_prefix(project) or installed.installed_prefix(project)
    return replace(recorded_plan(Locked.read(project), prefix, activate, options), extensions=extensions)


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
            same = isinstance(source, Archive) and canonicalize_name(source.requirement) in names
        if same:
            return extension
    return Extension(source=source)


def _for_python(request: BuildRequest, sources: list[Source], context: Context) -> BuildPlan:
    from provisioner.resolve.request import parse_gpus
    from provisioner.toolchain.needs import libraries_in
    from provisioner.workflows.toolchain import environment_for, offer_active_python

    python = offer_active_python(context.reporter, request.command) if request.python is None else request.python
    sources = sources or [Folder(str(find_source(None, python=python)))]
    folders = [Path(source.path) for source in sources if isinstance(source, Folder)]
    environment = environment_for(
        python,
        context,
        command=request.command,
        gpus=parse_gpus(request.gpus),
        toolkit=request.toolkit,
        libraries=libraries_in(folders),
        changes_python=not request.out,
    )
    beside = environment.python.parent
    prefix = beside.parent if beside.name in ("bin", "Scripts") else beside
    options = Options(
        root=Path.cwd(),
        logs=user_cache() / "logs" / digest(str(environment.python))[:8],
        offline=context.offline,
        prefix=prefix,
        # A dry run builds nothing, so the indexes that the sources' own files name are not asked.
        indexes=partial(python_indexes, prefix, [] if context.dry_run else folders),
    )
    editable = bool(request.editable)
    extensions = [Extension(source=source, editable=editable, settings=tuple(request.settings)) for source in sources]
    return BuildPlan(extensions=extensions, options=request.apply_to(options), activate=lambda: environment)


def _with_ptx(environment: Environment) -> Environment:
    """Add PTX to the newest architecture, so that a wheel also runs on later GPUs."""
    listed = sorted(architectures(environment.variables), key=version)
    if not listed or environment.variables.get("PROVISION_ARCHS"):
        return environment
    with_ptx = [*listed[:-1], listed[-1].removesuffix("+PTX") + "+PTX"]
    return replace(environment, variables={**environment.variables, **architecture_variables(with_ptx)})
