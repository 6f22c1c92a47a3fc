"""Put installed packages back as they were."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from provisioner.extensions import editable
from provisioner.scan.tree import Tree
from provisioner.state import draft_folder, remove_tree


class Backup:
    """A package's installed files, and others that its install replaces. They are kept in `folder`."""

    def __init__(self, site: Path, folder: Path, name: str, others: Iterable[Path] = ()) -> None:
        self._site, self._name, self._others = site, canonicalize_name(name), list(others)
        installed = self._installed()
        self.has_package = bool(installed)
        own = folder / os.urandom(4).hex()
        own.mkdir()
        files = dict.fromkeys(filter(Path.is_file, [*installed, *self._others]))
        self._copies = {file: own / str(number) for number, file in enumerate(files)}
        self.folders = {site, *(parent for file in files for parent in file.parents if site in parent.parents)}
        self._stashes = self._find_stashes()
        self._linked = {file for file, copy in self._copies.items() if _link_or_copy(file, copy)}

    def restore(self) -> None:
        """It can be done once."""
        _remove([file for file in (*self._installed(), *self._others) if file not in self._copies], self._site)
        for file, copy in self._copies.items():
            if file not in self._linked and not editable.is_same_file(copy, file):
                editable.replace_file(copy, file)
            elif file in self._linked and not (file.exists() and file.samefile(copy)):
                file.parent.mkdir(parents=True, exist_ok=True)
                copy.replace(file)
        for stash in self._find_stashes() - self._stashes:
            remove_tree(stash)

    def _find_stashes(self) -> set[Path]:
        """pip renames a folder like this before it deletes it, and leaves it if it is interrupted."""
        return {stash for folder in self.folders for stash in folder.glob("~*")}

    def _installed(self) -> list[Path]:
        eggs = (egg for egg in self._site.glob("*.egg") if canonicalize_name(egg.name.split("-")[0]) == self._name)
        return [*_files_of(self._site, self._name), *(file for egg in eggs for file in (egg, *egg.rglob("*")))]


class Checkpoint:
    """The state of a site-packages. What is added later goes, and what was named to `keep` comes back."""

    def __init__(self, site: Path, folder: Path) -> None:
        self._site, self._folder, self._before = site, folder, _names_in(site)
        # `setup.py develop` and `setup.py install` keep their places in these.
        self._backups = {"": Backup(site, folder, "-", [*site.glob("easy-install.pth"), *site.glob("*.egg-link")])}
        self._entries = {site: set(site.iterdir())}
        self._binaries: dict[Path, set[Path]] = {}

    def keep(self, name: str, others: Iterable[Path] = ()) -> None:
        """Call it before a package is changed."""
        if name not in self._backups:
            self._backups[name] = Backup(self._site, self._folder, name, others)
            for folder in self._backups[name].folders - self._entries.keys():
                self._entries[folder] = set(folder.iterdir())

    def keep_binaries(self, sources: Path) -> None:
        """Call it before an editable build, which puts binaries among the user's sources."""
        self.keep(f"-{sources}", self._binaries.setdefault(sources, _binaries_in(sources)))

    def restore(self) -> None:
        for sources, before in self._binaries.items():
            for new in _binaries_in(sources) - before:
                new.unlink()
        # These go first, since they may have overwritten another package's files.
        for name in _names_in(self._site) - self._before:
            _remove(_files_of(self._site, name), self._site)
        for backup in self._backups.values():
            backup.restore()
        # An install that was interrupted has no record of its files yet.
        for folder, before in self._entries.items():
            for new in set(folder.glob("[!.]*")) - before - {folder / "__pycache__"}:
                remove_tree(new) if new.is_dir() and not new.is_symlink() else new.unlink()


@contextmanager
def undoing_on_failure(site: Path) -> Iterator[Checkpoint]:
    # On the same disk, so that a torch of several GB is linked and not copied.
    with draft_folder(site) as folder:
        checkpoint = Checkpoint(site, folder)
        try:
            yield checkpoint
        except BaseException:
            checkpoint.restore()
            raise


def _link_or_copy(file: Path, copy: Path) -> bool:
    """Return whether it is a link. pip replaces files, except for easy-install.pth, which it edits."""
    if file.suffix != ".pth":
        with suppress(OSError):
            os.link(file, copy)
            return True
    shutil.copy2(file, copy)
    return False


def _binaries_in(sources: Path) -> set[Path]:
    return {sources / path for path in Tree(sources, warn=False).files_ending((".so", ".pyd"))}


def _names_in(site: Path) -> set[str]:
    return {canonicalize_name(info.name.split("-")[0]) for info in site.glob("*.dist-info")}


def _files_of(site: Path, name: str) -> list[Path]:
    packages = metadata.distributions(name=name, path=[str(site)])
    return [Path(os.path.normpath(str(file.locate()))) for package in packages for file in package.files or ()]


def _remove(files: list[Path], site: Path) -> None:
    for file in (file for file in files if not file.is_dir()):
        file.unlink(missing_ok=True)
        for compiled in file.parent.glob(f"__pycache__/{file.stem}.*.pyc") if file.suffix == ".py" else ():
            compiled.unlink()
    # An empty folder would still import, as a namespace package.
    for folder in {file.parent for file in files if site in file.parent.parents}:
        for empty in (folder / "__pycache__", folder):
            with suppress(OSError):
                os.removedirs(empty)
