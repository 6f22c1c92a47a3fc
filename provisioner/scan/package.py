"""What a folder's setup.py, setup.cfg and pyproject.toml say of the package in it."""

import os
import posixpath
import re
from functools import cached_property
from pathlib import Path

from provisioner.scan.metadata import METADATA, package_name, read_folder
from provisioner.scan.pip_file import Entry
from provisioner.scan.source import without_comments
from provisioner.scan.tree import Tree

_WITH_TORCH = re.compile(r"cpp_extension|torch\.utils\.ffi|^(?:import torch\b|from torch[ .])", re.M)
_COMPILES = re.compile(r"cpp_extension|torch\.utils\.ffi|\bext_modules\b|\bskbuild\b|\brust_extensions\b")
_COMPILING_BACKEND = re.compile(r"build-backend\s*=\s*.(?:scikit_build_core|mesonpy|maturin)|\bext-modules\b")
_COMPILED_MODULE = re.compile(r"""Extension\(\s*(?:name\s*=\s*)?f?["']([A-Za-z_]\w*)""")
_SETUP_REQUIRES = re.compile(r"setup[_-]requires|fetch_build_eggs|setup\(.*\*\*")
_COMMON_FOLDERS = {"utils", "tests", "test", "tools", "models"}


class Package:
    """One folder of a tree. Its files are read when first asked about, and comments decide nothing."""

    def __init__(self, tree: Tree, folder: str = ".") -> None:
        self.tree, self.folder = tree, folder

    @classmethod
    def at(cls, root: Path) -> "Package":
        return cls(Tree(root))

    @cached_property
    def entries(self) -> list[Entry]:
        """All that its metadata states, extras included."""
        return read_folder(self.tree, self.folder, METADATA)

    @property
    def name(self) -> str:
        """Its canonical name, or "" where only running setup.py would tell."""
        return package_name(self.entries)

    @property
    def is_buildable(self) -> bool:
        """Whether pip can build it. A pyproject.toml may hold nothing but tools' settings, pixi's among them."""
        packaged = any(table in self._pyproject for table in ("build-system", "[project", "[tool.poetry"))
        return packaged or os.path.isfile(self.tree.root / self.folder / "setup.py")

    @property
    def has_project_table(self) -> bool:
        return "[project]" in self._pyproject

    @property
    def compiles(self) -> bool:
        return bool(_COMPILES.search(self._setup_code) or _COMPILING_BACKEND.search(self._pyproject))

    @property
    def builds_with_torch(self) -> bool:
        """Whether building it needs the very torch that it will run with."""
        return bool(_WITH_TORCH.search(self._setup_code)) or any(
            entry.kind == "build" and re.match(r"torch(?![\w.-])", entry.text, re.I) for entry in self.entries
        )

    @property
    def is_extension(self) -> bool:
        """Whether provision has to build it, and cannot leave that to pixi."""
        return self.compiles or self.builds_with_torch

    @property
    def setup_imports(self) -> set[str]:
        """The top-level modules that its setup.py imports anywhere."""
        script = self.tree.setup_script(self.folder)
        return script.imports if script else set()

    @property
    def has_setup_requires(self) -> bool:
        """Whether setuptools may be given build requirements: by name, or among arguments that are computed."""
        config = self.tree.read(posixpath.normpath(posixpath.join(self.folder, "setup.cfg")))
        return bool(_SETUP_REQUIRES.search(self._setup_code + (config.text if config else "")))

    @property
    def modules(self) -> set[str]:
        """The top-level names that it may be imported by."""
        packages = {
            name
            for parent in (self.folder, f"{self.folder}/src")
            for name in self.tree.names_in(parent)
            if os.path.isfile(self.tree.root / parent / name / "__init__.py")
        }
        own = {self.name.replace("-", "_"), posixpath.basename(self.folder).replace("-", "_")}
        return {*_COMPILED_MODULE.findall(self._setup_code), *own, *(packages - _COMMON_FOLDERS)} - {"", "."}

    @property
    def _setup_code(self) -> str:
        script = self.tree.setup_script(self.folder)
        return script.code if script else ""

    @cached_property
    def _pyproject(self) -> str:
        source = self.tree.read(posixpath.normpath(posixpath.join(self.folder, "pyproject.toml")))
        return without_comments(source.text) if source else ""
