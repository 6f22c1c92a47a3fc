"""Record how a repository's own requirements were locked, and check that its files still say the same."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from provisioner.errors import BadInput
from provisioner.findings import Finding
from provisioner.pixi.text import read_text
from provisioner.project.generated import read_record
from provisioner.project.locked import Locked
from provisioner.project.manifest import Manifest
from provisioner.project.project import Project
from provisioner.state import content_digest

if TYPE_CHECKING:
    from provisioner.project.settings import Settings
    from provisioner.scan.pip_file import Entry
    from provisioner.scan.requirements import Requirements

_MAX_BYTES = 10_000_000


@dataclass(frozen=True, kw_only=True)
class FittedRequirement:
    """One requirement on one platform."""

    name: str
    kind: Literal["pypi", "conda"]
    platform: str
    place: str
    asked: str = ""
    """The versions that the repository asks for."""
    version: str = ""
    """Those that the manifest asks for."""
    extras: Sequence[str] = ()
    source: Mapping[str, str] = field(default_factory=dict)
    """Where it is not from the index: pixi's keys git, rev, subdirectory, url or path."""
    hashes: Sequence[str] = ()
    """Of the files that the repository allows, each as ALGORITHM:DIGEST. Such a requirement is never relaxed."""
    status: Literal["locked", "left-out", "waiting"] = "locked"
    """"waiting" could be locked by a run that may install and use the network."""
    why: str = ""
    """Why it is not as asked."""


@dataclass(frozen=True, kw_only=True)
class RepositoryRecord:
    inputs: Mapping[str, str] = field(default_factory=dict)
    """A digest of what each file states, whatever its comments and layout."""
    found: Sequence[str] = ()
    """The extension folders that have been found. Remembered so that removed extensions are not added again."""
    fetched: Mapping[str, str] = field(default_factory=dict)
    """The name of the extension that each requirement has become."""
    fitted_to: str = ""
    """A digest of all that `requirements` was decided from."""
    requirements: Sequence[FittedRequirement] = ()
    channels: Sequence[str] = ()
    pypi_options: Mapping[str, Any] = field(default_factory=dict)
    computed: bool = False
    """Whether some requirements are known only once their package is built."""
    repaired: Sequence[str] = ()
    """The repairs that have been made. Remembered so that one which the user removes is not made again."""

    @property
    def waiting(self) -> list[str]:
        return list(dict.fromkeys(each.name for each in self.requirements if each.status == "waiting"))

    def text(self) -> str:
        """Format the record as JSON, with a line for each requirement."""
        rest = {key: value for key, value in asdict(self).items() if value and key != "requirements"}
        lines = [f"  {json.dumps(key)}: {json.dumps(value, sort_keys=True)}" for key, value in rest.items()]
        rows = [json.dumps({key: value for key, value in asdict(each).items() if value}) for each in self.requirements]
        listed = '  "taken": [' + ",".join(f"\n    {row}" for row in rows) + "\n  ]"
        return "{\n" + ",\n".join([*lines, listed]) + "\n}\n"


def repository_file(project: Project) -> str:
    return f"{project.stack_folder}/repository.json"


def read_repository_record(project: Project) -> RepositoryRecord:
    """Read the record. Return an empty one where it is missing or damaged."""
    try:
        stored = json.loads(read_text(project.root / repository_file(project), _MAX_BYTES))
        requirements = [FittedRequirement(**row) for row in stored.pop("taken")]
        record = RepositoryRecord(requirements=requirements, **stored)
        texts = [*record.inputs.values(), *record.found, *record.fetched.values(), *record.channels, *record.repaired]
        texts += [text for each in record.requirements for text in (each.name, each.version, *each.source.values())]
        return record if all(isinstance(text, str) for text in texts) else RepositoryRecord()
    except (OSError, ValueError, LookupError, TypeError, AttributeError, BadInput):
        return RepositoryRecord()


def record_to_start_from(manifest: Manifest, settings: "Settings") -> RepositoryRecord:
    """Read a stack's record, with what the main stack's says of the settings that came from there."""
    own = read_repository_record(manifest.project)
    if not manifest.other_stacks or (manifest.is_main and manifest.settings):
        return own
    main = read_repository_record(manifest.project.with_stack(manifest.other_stacks[0]))
    listed = {extension.name for extension in settings.extensions}
    fetched = {key: name for key, name in main.fetched.items() if name in listed or not manifest.settings}
    # A repair of the main stack's that this one never had is not one that the user removed.
    repaired = own.repaired if manifest.settings else main.repaired
    found = list(dict.fromkeys([*own.found, *main.found]))
    return replace(own, found=found, fetched=fetched | dict(own.fetched), repaired=repaired)


def prebuilt_packages(requirements: Iterable[FittedRequirement], settings: "Settings") -> list[FittedRequirement]:
    """Return the requirements that are locked to one build of a known package with kernels."""
    exact = (each for each in requirements if each.status == "locked" and each.version.startswith("=="))
    chosen = (each for each in exact if each.hashes or each.source or each.kind == "conda")
    return [each for each in chosen if (package := settings.known.special(each.name)) and package.kernels]


def input_digests(entries: Iterable["Entry"], *, complete: bool = True) -> dict[str, str]:
    """Return a digest of what each file states. Projects of release 0.2 hold digests without --hash and --no-index."""
    stated: dict[str, set[object]] = defaultdict(set)
    for entry in entries:
        # That a pyproject.toml's requirements are dynamic says nothing of which they are.
        is_dynamic = entry.kind == "unread" and entry.path.endswith(".toml") and "computed" in entry.text
        if not is_dynamic and (complete or entry.kind != "no-index"):
            hashes = entry.hashes if complete else ()
            stated[entry.path].add((entry.kind, "".join(entry.text.split()), entry.settings, *hashes))
    return {path: digest_of(sorted(map(repr, some))) for path, some in stated.items()}


def digest_of(value: object) -> str:
    return content_digest(json.dumps(value, sort_keys=True, default=repr), 16)


def stated_requirements(project: Project, settings: "Settings") -> "Requirements":
    """Read what a project's requirement files, and its instructions if it follows them, say now."""
    from provisioner.scan.declarations import read_declarations
    from provisioner.scan.requirements import read_requirements
    from provisioner.scan.tree import Tree

    tree = Tree(project.root, read_record(project).files)
    more = read_declarations(tree) if settings.instructions else None
    return read_requirements(tree, settings.extension_folders, project.manifest.name, more)


def repository_findings(locked: Locked) -> list[Finding]:
    """Find requirement files that have changed since the lock, and recorded extensions that are missing."""
    root, settings = locked.project.root, locked.settings
    folders = settings.extension_folders
    patches = [patch for extension in settings.extensions for patch in extension.patches]
    found = [
        Finding(
            cause="stale-file",
            summary=f"{path} is missing, and the extensions in {locked.project.manifest.name} name it",
            fix="provision update" if path in folders else "",
        )
        for path in (*folders, *patches)
        if not (root / path).exists()
    ]
    if not settings.requirements:
        return found
    record = read_repository_record(locked.project)
    entries = stated_requirements(locked.project, settings).entries
    now = input_digests(entries, complete=input_digests(entries, complete=False) != record.inputs)
    unfetched = tuple(f"{path}/" for path in folders if not (root / path).is_dir() or not os.listdir(root / path))
    found += [
        Finding(
            cause="stale-lock",
            summary=f"the requirements in {path} have changed since they were locked",
            fix="provision update",
        )
        for path in sorted({*now, *record.inputs})
        if now.get(path) != record.inputs.get(path) and not path.startswith(unfetched)
    ]
    if record.waiting:
        summary = f"these requirements are not locked yet: {', '.join(record.waiting)}"
        found.append(Finding(cause="requirement-left-out", severity="warning", summary=summary, fix="provision update"))
    return found
