"""provision build and provision wheel: choose the extensions and the Python, and build."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from packaging.utils import canonicalize_name

from provisioner import process
from provisioner.errors import BadInput, ProvisionError
from provisioner.extensions import fetch
from provisioner.extensions.binaries import shared_architectures
from provisioner.extensions.builder import build_all
from provisioner.extensions.request import Options, WheelDir, architectures, folder_of, log_path
from provisioner.extensions.source_folder import find_source
from provisioner.extensions.targets import Source, describe, parse_target
from provisioner.extensions.wheels import LabelledWheel, label_wheel
from provisioner.folders import user_cache
from provisioner.install import installed
from provisioner.machine.environment import Environment
from provisioner.portable.common import architecture_variables
from provisioner.project.locked import Locked
from provisioner.project.manifest import Manifest
from provisioner.project.project import Project, find_project
from provisioner.rules.versions import version
from provisioner.scan.package import Package
from provisioner.sources.extension import Archive, Extension, Folder, Git
from provisioner.state import digest
from provisioner.workflows.context import Context
from provisioner.workflows.extensions import build_options, build_recorded
from provisioner.workflows.indexes import python_indexes, read_indexes
from provisioner.workflows.reporter import Reporter


@dataclass(frozen=True, kw_only=True)
class BuildRequest:
    """The command line. `options.root` and `options.logs` are filled in later."""

    targets: Sequence[str] = ()
    python: str | None = None
    gpus: Sequence[str] = ()
    toolkit: str = ""
    install_msvc: bool = False
    editable: bool | None = None
    """By default a folder is editable in a project, and a copy in the user's own Python."""
    settings: Sequence[str] = ()
    dry_run: bool = False
    options: Options


@dataclass(frozen=True, kw_only=True)
class Prepared:
    environment: Environment | None
    """None for a dry run in a project, which may not run the project's activation scripts."""
    extensions: list[Extension]
    options: Options
    names_gpus: bool
    """Whether the user chose the GPUs."""


def build_if_recorded(request: BuildRequest, reporter: Reporter) -> bool:
    """Do what `install` does for a project's recorded extensions, if this is a plain `provision build` there."""
    plain = BuildRequest(options=request.options, install_msvc=request.install_msvc)
    project = _project_for(()) if request == plain else None
    if not (project and _recorded(project) and _means_all(project)):
        return False
    build_recorded(Locked.read(project), reporter, request.options)
    return True


def prepare(request: BuildRequest, context: Context, *, changes_python: bool = True) -> Prepared:
    """Bad input is refused before anything is downloaded."""
    sources = list(dict.fromkeys(map(parse_target, request.targets)))
    if bad := [setting for setting in request.settings if "=" not in setting]:
        raise BadInput(f"the setting {bad[0]!r} is not KEY=VALUE")
    project = None if request.python is not None else _project_for(sources)
    if project:
        return _in_project(request, project, sources)
    return _for_python(request, sources, context, changes_python)


def build(prepared: Prepared, reporter: Reporter) -> list[ProvisionError]:
    """Each result is reported as it comes. Gives the failures."""
    assert prepared.environment
    failures = []
    for extension, outcome in build_all(prepared.environment, prepared.extensions, prepared.options, reporter.findings):
        reporter.built(extension, outcome, log_path(extension, prepared.options))
        if isinstance(outcome, ProvisionError):
            failures.append(outcome)
    return failures


def planned(prepared: Prepared) -> list[str]:
    """What a dry run would build, each at its version or commit."""
    stack = prepared.environment.expected if prepared.environment else None
    python, index = stack.python if stack else (), prepared.options.index
    return [describe(fetch.pin(extension.source, index, python=python)) for extension in prepared.extensions]


def _project_for(sources: Sequence[Source]) -> Project | None:
    """The one around the current folder, or else the one around the sources."""
    for start in (None, *(Path(source.path) for source in sources if isinstance(source, Folder))):
        try:
            return find_project(start)
        except BadInput as error:
            if error.findings[0].cause != "no-project":
                raise
    return None


def _in_project(request: BuildRequest, project: Project, sources: list[Source]) -> Prepared:
    for flag, value in (("--gpu", ";".join(request.gpus)), ("--toolkit", request.toolkit)):
        if value:
            raise BadInput(
                f"{flag} goes with --python; a project records its own",
                fix=process.quote(["provision", "update", flag, value]),
            )
    options = replace(request.options, root=project.root, logs=project.state, indexes=partial(read_indexes, project))
    recorded = _recorded(project)
    if not sources and recorded and _means_all(project):
        extensions = list(recorded)
    else:
        sources = sources or [Folder(str(find_source(None, project.root)))]
        extensions = [_as_recorded(source, recorded, options) for source in sources]
    environment = None if request.dry_run else installed.environment(project, offline=options.offline)
    if settings := Manifest.read(project).settings:
        options = replace(options, port=options.port or settings.port)
    if all(extension in recorded for extension in extensions):
        options = build_options(Locked.read(project), options)
    extensions = [
        replace(
            extension,
            editable=extension.editable if request.editable is None else request.editable,
            settings=(*extension.settings, *request.settings),
        )
        for extension in extensions
    ]
    names_gpus = bool(settings and settings.request.gpus)
    return Prepared(environment=environment, extensions=extensions, options=options, names_gpus=names_gpus)


def _recorded(project: Project) -> Sequence[Extension]:
    settings = Manifest.read(project).settings
    return settings.extensions if settings else ()


def _means_all(project: Project) -> bool:
    """With no TARGET: everywhere but inside a package below the project's top."""
    here = Path.cwd().resolve()
    return not any(
        Package.at(folder).is_buildable for folder in (here, *here.parents) if project.root in folder.parents
    )


def _as_recorded(source: Source, recorded: Sequence[Extension], options: Options) -> Extension:
    """A recorded extension keeps its patches and settings, whether it is named by its folder, its URL or its name."""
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


def _for_python(request: BuildRequest, sources: list[Source], context: Context, changes_python: bool) -> Prepared:
    from provisioner.resolve.request import parse_gpus
    from provisioner.toolchain.needs import libraries_in
    from provisioner.workflows.toolchain import environment_for, offer_active_python

    options = request.options
    command = options.command or (lambda *more: process.quote(["provision", "build", *request.targets, *more]))
    python = offer_active_python(context.reporter, command) if request.python is None else request.python
    sources = sources or [Folder(str(find_source(None, python=python)))]
    environment = environment_for(
        python,
        context,
        command=command,
        gpus=parse_gpus(request.gpus),
        toolkit=request.toolkit,
        libraries=libraries_in(Path(source.path) for source in sources if isinstance(source, Folder)),
        changes_python=changes_python,
    )
    logs = user_cache() / "logs" / digest(str(environment.python))[:8]
    editable = bool(request.editable)
    extensions = [Extension(source=source, editable=editable, settings=tuple(request.settings)) for source in sources]
    # A dry run builds nothing, so the indexes that the sources' own files name are not asked.
    built = [Path(source.path) for source in sources if isinstance(source, Folder) and not request.dry_run]
    beside = environment.python.parent
    prefix = beside.parent if beside.name in ("bin", "Scripts") else beside
    options = replace(
        options, root=Path.cwd(), logs=logs, prefix=prefix, indexes=partial(python_indexes, prefix, built)
    )
    return Prepared(environment=environment, extensions=extensions, options=options, names_gpus=bool(request.gpus))


def check_out_folder(out: Path) -> None:
    """Before the build, which takes minutes."""
    existing = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise BadInput(f"--out needs a folder, and {existing} is a file")


def make_wheels(
    prepared: Prepared, out: Path, reporter: Reporter
) -> Iterator[tuple[Extension, LabelledWheel | ProvisionError]]:
    """Build each wheel and label it. One that fails does not stop the others."""
    environment = prepared.environment
    assert environment and environment.expected
    stack = environment.expected
    if not (prepared.names_gpus or environment.variables.get("PROVISION_ARCHS")):
        environment = replace(environment, variables=_with_ptx(environment.variables))
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="pv") as scratch:
        to = WheelDir(Path(scratch))
        for extension, built in build_all(environment, prepared.extensions, prepared.options, reporter.findings, to):
            try:
                if isinstance(built, ProvisionError):
                    raise built
                assert built.wheel
                yield extension, label_wheel(built.wheel, stack, out, shared_architectures(built.binaries))
            except ProvisionError as error:
                yield extension, error


def _with_ptx(variables: Mapping[str, str]) -> dict[str, str]:
    """Add PTX to the newest architecture, so that the wheel also runs on later GPUs."""
    listed = sorted(architectures(variables), key=version)
    newest = [entry.removesuffix("+PTX") + "+PTX" for entry in listed[-1:]]
    return {**variables, **(architecture_variables([*listed[:-1], *newest]) if listed else {})}
