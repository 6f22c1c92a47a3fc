"""The packages of one Python, from their records. None of their code runs."""

import base64
import os
from collections.abc import Sequence
from functools import cached_property
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from provisioner.machine.binaries import is_binary
from provisioner.machine.python import Python
from provisioner.rules.versions import Version, dotted
from provisioner.state import file_digest


class Installation:
    """Names are canonical. Of two packages with one name, the one that Python imports counts."""

    def __init__(self, prefix: Path, path: Sequence[str], python: Version) -> None:
        self.prefix, self._path, self._python = prefix, list(dict.fromkeys(path)), python

    @classmethod
    def of(cls, python: Python) -> "Installation":
        return cls(Path(python.prefix), python.path, python.version)

    @cached_property
    def distributions(self) -> dict[str, metadata.Distribution]:
        found: dict[str, metadata.Distribution] = {}
        for each in metadata.distributions(path=self._path):
            stated = each.metadata
            if "Name" in stated and "Version" in stated:
                found.setdefault(canonicalize_name(stated["Name"]), each)
        return found

    @cached_property
    def versions(self) -> dict[str, str]:
        """With Python's own, under "python"."""
        return {name: each.version for name, each in self.distributions.items()} | {"python": dotted(self._python)}

    def owner_of(self, file: str) -> str:
        return self._owners.get(os.path.normpath(file), "")

    def is_stray(self, file: Path) -> bool:
        """Tell whether no package lists a file that lies in a package's folder."""
        return not self.owner_of(str(file)) and bool(self.owner_of(str(file.with_name("__init__.py"))))

    def having(self, module: str) -> list[str]:
        """List the packages whose records have a top-level module."""
        starts = (f"{module}/", f"{module}.")
        return [name for name, paths in self._records.items() if any(path.startswith(starts) for path in paths)]

    def damage_to(self, name: str) -> str:
        """Say which of a package's files of code is gone or is now another package's, or return ""."""
        code = (path for path in self._records.get(name, ()) if path.endswith(".py") or is_binary(path))
        own = (path for path in code if not path.startswith(("..", "test")))
        lost = next((path for path in own if not os.path.exists(str(self.distributions[name].locate_file(path)))), "")
        other = "" if lost else self.overwriter_of(name)
        return f"it has lost {lost}" if lost else other and f"{other} has overwritten its binaries"

    def is_altered(self, file: str) -> bool:
        """Tell whether a file no longer has the hash that its package's record states."""
        package = self.distributions.get(self.owner_of(file))
        listed = (each for each in (package and package.files) or () if each.name == os.path.basename(file))
        stated = [each.hash.value for each in listed if each.hash and each.hash.mode == "sha256"]
        if not (stated and os.path.isfile(file)):
            return False
        return base64.urlsafe_b64encode(bytes.fromhex(file_digest(Path(file)))).decode().rstrip("=") not in stated

    def overwriter_of(self, name: str) -> str:
        """Return the package that has put one of its binaries in the place of this one's, or ""."""
        site = Path(str(self.distributions[name].locate_file(""))) if name in self.distributions else Path()
        binaries = (path for path in self._records.get(name, ()) if is_binary(path) and os.path.isfile(site / path))
        sizes = {path: str(os.path.getsize(site / path)) for path in binaries}
        changed = {path: size for path, size in sizes.items() if size != self._records[name][path]}
        return (
            next((other for other, files in self._records.items() if changed.items() & files.items()), "")
            if changed
            else ""
        )

    @cached_property
    def _records(self) -> dict[str, dict[str, str]]:
        """Each package's files, with their sizes."""
        lines = {name: (each.read_text("RECORD") or "").splitlines() for name, each in self.distributions.items()}
        return {name: {line.partition(",")[0]: line.rpartition(",")[2] for line in lines[name]} for name in lines}

    @cached_property
    def _owners(self) -> dict[str, str]:
        sites = {name: str(each.locate_file("")) for name, each in self.distributions.items()}
        return {
            os.path.normpath(os.path.join(sites[name], path)): name
            for name, paths in self._records.items()
            for path in paths
        }
