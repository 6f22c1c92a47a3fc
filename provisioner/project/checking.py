"""Check that a project's manifest, lock and generated files agree. Nothing is fetched or written."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from provisioner.findings import Finding, errors, errors_first
from provisioner.folders import project_settings
from provisioner.pixi.failures import failure
from provisioner.pixi.lock import MAX_LOCK_BYTES
from provisioner.pixi.runner import find_pixi, needed_pixi
from provisioner.pixi.text import LOCK, bom_findings, credential_findings, read_text
from provisioner.process import quote
from provisioner.project import generated
from provisioner.project.generated import PLAN_FILE
from provisioner.project.git_files import uncommitted_ignored
from provisioner.project.locked import Locked
from provisioner.project.project import FOLDER, Project, subtable
from provisioner.project.pypi import builds_from_source, has_local_packages, pypi_options
from provisioner.project.requirements import repository_findings
from provisioner.project.transaction import Transaction
from provisioner.rules.versions import dotted
from provisioner.sources.mirrors import pixi_config

_TOOLKIT_VARIABLES = {
    "CC",
    "CXX",
    "CUDA_HOME",
    "CUDA_PATH",
    "CUDACXX",
    "CUDAHOSTCXX",
    "CUDAToolkit_ROOT",
    "TORCH_CUDA_ARCH_LIST",
}
_UPDATE = "provision update"
_MISSING = "it is missing"
# The user's own dependencies bring these, so an update would lock them again.
_USERS_TO_MEND = ("binary-torch-mismatch",)


def check_project(stacks: Sequence[Locked]) -> list[Finding]:
    """Return all findings, errors first. Raise BadInput for a configuration that an install could not read."""
    pixi_config(stacks[0].project.root)
    found: dict[Finding, Finding] = {}
    for locked in stacks:
        for finding in (*lock_findings(locked), *_out_of_date(locked), *overrides(locked)):
            named = replace(finding, summary=f"stack {locked.project.stack_name}: {finding.summary}")
            found.setdefault(finding, finding if locked is stacks[0] else named)
    listed = [*found.values(), *_ignored(stacks[0])]
    if not any(finding.cause in ("stale-lock", "byte-order-mark") for finding in listed):
        listed += _ask_pixi(stacks[0])
    return errors_first(listed)


def interruption(project: Project) -> list[Finding]:
    """Report an unfinished change. Its files are half written, so other findings would mislead."""
    if not Transaction(project).unfinished:
        return []
    summary = "a create or update was interrupted, or is still running"
    return [Finding(cause="stale-file", summary=summary, fix="run the same command again")]


def drift(locked: Locked) -> list[Finding]:
    """Return as warnings the faults that fail `check` and do not stop an install."""
    return [replace(finding, severity="warning") for finding in _out_of_date(locked)]


def _out_of_date(locked: Locked) -> list[Finding]:
    lock = read_text(locked.project.lock, MAX_LOCK_BYTES)
    return [
        *credential_findings(LOCK, lock),
        *repository_findings(locked),
        *_stale_files(locked),
        *_repeated_platforms(locked),
    ]


def lock_findings(locked: Locked) -> list[Finding]:
    """Find what stands in the way of installing the lock."""
    found = bom_findings(locked.project.manifest)
    for platform, plan in locked.plans.items():
        if not locked.lock.packages.get(platform):
            found.append(_stale_lock(f"it has no packages for {platform}"))
            continue
        broken = [
            finding
            if finding.severity == "warning" or finding.cause in _USERS_TO_MEND
            else replace(finding, fix=_UPDATE)
            for finding in locked.findings(platform)
        ]
        found += [*broken, *_unmet_pins(locked, platform)]
        stack = locked.stack(platform)
        if (dotted(stack.cuda[:2]), dotted(stack.torch)) != (plan.cuda, plan.torch) and not errors(broken):
            found.append(_stale(PLAN_FILE, f"it is for torch {plan.torch} with CUDA {plan.cuda}, and {LOCK} is not"))
    return errors_first([*found, *_broken_activation(locked)])


def _broken_activation(locked: Locked) -> Iterator[Finding]:
    """Find missing or unusable activation files. pixi would skip them silently, and set no toolchain."""
    for name in generated.read_record(locked.project).files:
        path = locked.project.root / name
        if not name.startswith(f"{FOLDER}/"):
            continue
        if not path.is_file():
            yield _stale(name, _MISSING)
        elif name.endswith((".sh", ".fish")) and b"\r\n" in path.read_bytes():
            yield _stale(name, "it has CRLF line endings, which a shell cannot run; .gitattributes must be committed")


def _unmet_pins(locked: Locked, platform: str) -> Iterator[Finding]:
    packages = locked.lock.packages[platform]
    for spec in locked.manifest.specs(platform):
        package = packages.get(spec.name)
        if not (package and spec.is_met_by(package)):
            has = f"{package.version} {package.build}" if package else "none"
            yield _stale_lock(f'the manifest asks for "{spec}" on {platform}, and the lock has {has}')
            return


def _ask_pixi(locked: Locked) -> list[Finding]:
    """Have pixi compare the lock with the other environments and the PyPI requirements."""
    manifest = locked.project.manifest
    if risk := _more_than_reading(locked):
        return [_not_asked("pixi-skipped", risk)]
    if not (pixi := find_pixi(manifest)):
        needed = needed_pixi(manifest)
        return [_not_asked("pixi-missing", f"{needed} is not installed", needed.reason)]
    result = pixi.lock_is_current(locked.project.stack_name, next(iter(locked.plans)))
    return [] if result.ok else failure("list", result.output).findings


def _more_than_reading(locked: Locked) -> str:
    """Say what pixi's comparison would do besides reading, or return ""."""
    if builds_from_source(locked):
        return "it could run the build backend of a source dependency"
    if has_local_packages(locked):
        if any("url" in link for options in pypi_options(locked) for link in options.get("find-links", ())):
            return "it would contact the manifest's find-links"
        if "cache" in project_settings(locked.project.root):
            return "it would write to the cache folder that .pixi/config.toml names"
    return ""


def _not_asked(cause: str, why: str, more: str = "") -> Finding:
    checked = "the rules, the generated files and the default environment's conda pins were checked"
    return Finding(
        cause=cause,
        severity="warning",
        summary=f"pixi's own check of {LOCK} was skipped, since {why}",
        evidence=f"{more}\n{checked}".strip(),
    )


def _repeated_platforms(locked: Locked) -> Iterator[Finding]:
    for platform, name in locked.lock.chosen_entries.items():
        yield Finding(
            cause="repeated-platform",
            severity="warning",
            summary=f"{LOCK} has entries with different packages for {platform}; checks and exports use {name}",
            fix=f"list {platform} once in the manifest's platforms",
        )


def _stale_files(locked: Locked) -> Iterator[Finding]:
    project, record = locked.project, generated.read_record(locked.project)
    if not record.files:
        yield _stale(generated.RECORD, "it is missing or damaged")
        return
    name, digests, feature = project.manifest.name, record.of(project), locked.manifest.feature_name
    if digests.request != generated.request_digest(locked.settings) or set(record.stacks) != set(
        locked.manifest.stack_names
    ):
        yield _stale(name, "[tool.provision] has changed since the stack was resolved")
    if digests.feature != generated.feature_digest(locked.manifest):
        yield _stale(name, f"[feature.{feature}] has been edited; your own packages belong in [dependencies]")
    if feature not in locked.manifest.environment().get("features", ()):
        yield _stale(name, f"the {project.stack_name} environment does not have the feature {feature}")
    lock_moved = digests.lock != generated.lock_digest(locked.lock)
    own_exports = "" if locked.manifest.is_main else project.stack_folder
    # With PyPI packages the name map has to follow too. A bare `add` keeps the stack, which `update` may move.
    follow_lock = "provision add" if locked.manifest.has_pypi else "provision export conda"
    for name, digest in record.files.items():
        path = project.root / name
        if not path.is_file():
            yield _stale(name, _MISSING)
        elif generated.in_conflict(path.read_bytes()):
            yield _stale(name, "it has merge conflict markers")
        elif generated.text_digest(path.read_bytes()) != digest:
            yield _stale(name, "it has been edited since provision wrote it; an update keeps a copy as .bak")
        elif lock_moved and name.endswith(".yml") and name.rpartition("/")[0] == own_exports:
            yield _stale(name, f"{LOCK} has changed since it was written", follow_lock)


def _ignored(locked: Locked) -> Iterator[Finding]:
    project = locked.project
    names = uncommitted_ignored(project, [*generated.read_record(project).files, generated.RECORD])
    if present := [name for name in names if (project.root / name).exists()]:
        yield Finding(
            cause="ignored-file",
            summary="git ignores some of the project's files, so a clone will lack them",
            evidence=", ".join(present),
            fix=quote(["git", "add", "--force", *(os.path.relpath(project.root / name) for name in present)]),
        )


def overrides(locked: Locked) -> Iterator[Finding]:
    """Warn of variables in [activation.env] that override the stack's."""
    for platform in locked.plans:
        for table in locked.manifest.user_tables(platform):
            for name in sorted(_TOOLKIT_VARIABLES & set(subtable(table, "activation", "env"))):
                yield Finding(
                    cause="activation-override",
                    severity="warning",
                    summary=f"[activation.env] sets {name}, which overrides the stack's own",
                    fix="remove it; provision update --gpu changes the architectures",
                )


def _stale(name: str, why: str, fix: str = _UPDATE) -> Finding:
    return Finding(cause="stale-file", summary=f"{name} is out of date", evidence=why, fix=fix)


def _stale_lock(why: str) -> Finding:
    return Finding(cause="stale-lock", summary=f"{LOCK} does not match the manifest", evidence=why, fix=_UPDATE)
