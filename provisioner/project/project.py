"""Find a project, and read its manifest."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from provisioner import toml
from provisioner.errors import BadInput
from provisioner.pixi.text import DEFAULT_STACK, LOCK, read_text, refuse_merge_markers
from provisioner.portable.plan import toolkit_choice_file
from provisioner.project.stacks import feature_of, named_tables

FOLDER = ".provision"
MAX_MANIFEST_BYTES = 1_000_000


@dataclass(frozen=True)
class Project:
    """A project's files, and which of its stacks a command works on."""

    manifest: Path
    stack_name: str = DEFAULT_STACK

    @property
    def root(self) -> Path:
        return self.manifest.parent

    @property
    def lock(self) -> Path:
        return self.root / LOCK

    @property
    def prefix(self) -> Path:
        """Where pixi puts the stack's environment, unless its settings detach it."""
        return self.root / ".pixi" / "envs" / self.stack_name

    @property
    def state(self) -> Path:
        """What is particular to this machine. git ignores it."""
        return self.root / ".pixi" / "provision"

    @property
    def stack_state(self) -> Path:
        """The part of `state` that is this stack's alone."""
        return self.state if self.stack_name == DEFAULT_STACK else self.state / "stacks" / self.stack_name

    @property
    def toolkit_choice(self) -> str:
        """The file that names this machine's toolkit for the stack."""
        return toolkit_choice_file(str(self.root), self.stack_name)

    @property
    def stack_folder(self) -> str:
        """Where the generated files are that are this stack's alone."""
        return FOLDER if self.stack_name == DEFAULT_STACK else f"{FOLDER}/stacks/{self.stack_name}"

    def with_stack(self, name: str) -> "Project":
        return replace(self, stack_name=name)

    def stack_names(self, data: dict[str, Any] | None = None) -> list[str]:
        """List the stacks. The first is the main one, whose settings the others share."""
        data = self.read()[1] if data is None else data
        named = list(named_tables(subtable(data, "tool", "provision")))
        has_default = not named or feature_of(DEFAULT_STACK) in subtable(data, *self.pixi_keys, "feature")
        has_default = has_default or "platforms" in subtable(data, "tool", "provision")
        return [DEFAULT_STACK, *named] if has_default else named

    def read(self) -> tuple[str, dict[str, Any]]:
        """Return the manifest's text, with plain newlines, and its data. Both are empty where there is none yet."""
        if not self.manifest.exists():
            return "", {}
        text = read_text(self.manifest, MAX_MANIFEST_BYTES)
        try:
            return text, toml.loads(text)
        except (toml.TOMLDecodeError, RecursionError) as error:
            refuse_merge_markers(self.manifest, text, fix="settle the conflict, then run: provision update")
            raise BadInput(f"{self.manifest.name} is not valid TOML", evidence=str(error)) from None

    @property
    def pixi_keys(self) -> list[str]:
        """The keys that lead to pixi's part of the manifest."""
        return [] if self.manifest.name == "pixi.toml" else ["tool", "pixi"]


def project_in(folder: Path) -> Project:
    """Return the project whose manifest pixi would use in a folder, or whose pixi.toml is yet to be written."""
    root = Path(os.path.realpath(folder))
    if any(path.is_symlink() for path in (root, *root.parents)):
        raise BadInput(f"{folder} is behind a loop of links")
    if root.exists() and not root.is_dir():
        raise BadInput(f"{folder} is a file, not a folder")
    if re.search("[\ud800-\udfff]", str(root)):
        raise BadInput(f"the path {str(root)!a} is not UTF-8, which pixi requires", fix="rename the folder")
    return _project_at(root)


def _project_at(root: Path) -> Project:
    plain, embedded = Project(root / "pixi.toml"), Project(root / "pyproject.toml")
    if plain.manifest.exists() or not embedded.manifest.is_file():
        return plain
    # Without its NULs, UTF-16 shows the word too, and reading it then says how the file has to be saved.
    if b"pixi" in embedded.manifest.read_bytes().replace(b"\0", b"") and subtable(embedded.read()[1], "tool", "pixi"):
        return embedded
    return plain


def nearest_project(start: Path | None = None) -> Project | None:
    """Find the nearest project at or above a folder, by default the current one, and return its main stack."""
    here = Path(os.path.realpath(start or Path.cwd()))
    for folder in filter(Path.is_dir, (here, *here.parents)):
        if "provision" in subtable(data := _project_at(folder).read()[1], "tool"):
            project = project_in(folder)
            return project.with_stack(project.stack_names(data)[0])
    return None


def find_project(start: Path | None = None) -> Project:
    """Find the nearest project for a command that needs one. Raise BadInput if there is none."""
    if project := nearest_project(start):
        return project
    raise BadInput(
        f"there is no provision project in {os.path.realpath(start or Path.cwd())} or above it",
        cause="no-project",
        evidence="a project has [tool.provision] in its pixi.toml or pyproject.toml",
        fix="provision create",
    )


def subtable(data: Any, *keys: str) -> dict[str, Any]:
    """Return a nested table, or an empty one where it is absent."""
    for at, key in enumerate(keys):
        data = data.get(key, {})
        if not isinstance(data, dict):
            raise BadInput(f"in the manifest, {'.'.join(keys[: at + 1])} must be a table")
    return dict(data)
