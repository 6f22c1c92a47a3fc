"""What a folder's setup.py, setup.cfg and pyproject.toml say of the package in it."""

import ast
import os
import posixpath
import re
from functools import cached_property
from importlib import metadata
from pathlib import Path

from provisioner.rules.requirement_syntax import name_in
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
        entries = read_folder(self.tree, self.folder, METADATA)
        is_computed = not entries or any(entry.kind == "unread" and not entry.extra for entry in entries)
        if is_computed and (built := self._built_metadata()):
            return [*built, *(entry for entry in entries if entry.kind == "build")]
        return entries

    @property
    def requirements(self) -> list[str]:
        return [entry.text for entry in self.entries if entry.kind == "pip" and not entry.extra]

    @property
    def wheel_info(self) -> Path | None:
        """Its .dist-info folder, where it is an unpacked wheel."""
        return next((path.parent for path in (self.tree.root / self.folder).glob("*.dist-info/WHEEL")), None)

    def _built_metadata(self) -> list[Entry]:
        """Read what a wheel or a source archive says that its build computed. A checkout has no such file."""
        top = self.tree.root / self.folder
        eggs = [*top.glob("*.egg-info"), *top.glob("*/*.egg-info")] if (top / "PKG-INFO").is_file() else []
        if not (info := self.wheel_info or next(iter(eggs), None)):
            return []
        built = metadata.Distribution.at(info)
        plain = [text for text in built.requires or () if not re.search(r"\bextra *==", text)]
        return [Entry("METADATA", 1, "name", built.name), *(Entry("METADATA", 1, "pip", text) for text in plain)]

    @property
    def name(self) -> str:
        """Its canonical name, or "" where only running setup.py would tell."""
        return package_name(self.entries)

    @property
    def is_buildable(self) -> bool:
        """Whether pip can build it. A pyproject.toml may hold nothing but tools' settings, pixi's among them."""
        packaged = any(table in self._pyproject for table in ("build-system", "[project", "[tool.poetry"))
        return packaged or bool(self.wheel_info) or os.path.isfile(self.tree.root / self.folder / "setup.py")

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
        declared = {
            name_in(entry.text).lower()
            for entry in self.entries
            if entry.kind == "build" and entry.path.endswith(".toml")
        }
        # pixi's isolated build has only what pyproject.toml declares, and a setuptools without pkg_resources.
        undeclared = {
            name for name in self.setup_imports & {"Cython", "numpy", "pkg_resources"} if name.lower() not in declared
        }
        return self.compiles or self.builds_with_torch or bool(undeclared)

    @property
    def starts_above(self) -> bool:
        """Whether its setup.py lies inside the package, and is written to be run from the folder above."""
        script, top = self.tree.setup_script(self.folder), (self.tree.root / self.folder).resolve()
        if not (script and script.module and (top / "__init__.py").is_file()) or (top / top.name).exists():
            return False
        values = (node.value for node in ast.walk(script.module) if isinstance(node, ast.Constant))
        paths = (posixpath.normpath(value) for value in values if isinstance(value, str) and value.isprintable())
        return any(path.startswith(f"{top.name}/") and os.path.exists(top.parent / path) for path in paths)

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
        listed = re.findall(r"""(?:py_modules|packages)=\[([^\]]*)\]""", self._setup_code)
        own |= {name for text in listed for name in re.findall(r"""['"](\w+)""", text)} - _COMMON_FOLDERS
        return {*_COMPILED_MODULE.findall(self._setup_code), *own, *(packages - _COMMON_FOLDERS)} - {"", "."}

    @property
    def _setup_code(self) -> str:
        script = self.tree.setup_script(self.folder)
        return script.code if script else ""

    @cached_property
    def _pyproject(self) -> str:
        source = self.tree.read(posixpath.normpath(posixpath.join(self.folder, "pyproject.toml")))
        return without_comments(source.text) if source else ""
