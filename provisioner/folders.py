"""Find the folders and settings outside a project: caches, pixi's configuration and PATH."""

import os
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from provisioner import toml

CacheKind = Literal["conda-packages", "repodata", "pypi-wheels", "pypi-mapping", "detached-environments"]
"""As in the [cache] table of pixi's configuration."""

_SUBFOLDERS: dict[CacheKind, str] = {
    "conda-packages": "pkgs",
    "repodata": "repodata",
    "pypi-wheels": "uv-cache",
    "pypi-mapping": "conda-pypi-mapping",
    "detached-environments": "envs",
}
# The settings by which a request for one URL can get its answer from elsewhere.
_REDIRECTING = ("mirrors", "proxy-config", "s3-options", "tls-no-verify")
_TOP_FILES = (".git", "pixi.toml")


def user_cache() -> Path:
    """Return provision's own cache folder."""
    return Path(os.environ.get("PROVISION_CACHE_DIR") or _system_cache() / "provision").absolute()


def pixi_cache(kind: CacheKind, project: Path | None = None) -> Path:
    """Find one of pixi's caches the way that pixi does when it works in a project's folder."""
    if (private := private_cache(project)) and kind != "detached-environments":
        return private / _SUBFOLDERS[kind]
    # Whatever its manual says, pixi (0.69 to 0.77) keeps these two under the top folder that the user has set.
    if kind in ("conda-packages", "repodata"):
        return package_cache() / _SUBFOLDERS[kind]
    settings = _cache_settings(project)
    if named := os.environ.get(_variable(kind)) or settings.get(kind):
        return Path(named).expanduser().absolute()
    return _cache_root(settings) / _SUBFOLDERS[kind]


def package_cache() -> Path:
    """Return the top folder of pixi's caches."""
    return _cache_root(_cache_settings(None))


def private_cache(project: Path | None) -> Path | None:
    """Return a separate cache for a project whose own configuration redirects downloads, else None.

    pixi files what it downloads under the URL that it asked for, so a shared cache would pass one project's mirror
    off as the channel itself to every other project.
    """
    own = project_settings(project)
    if not (redirecting := {key: own[key] for key in _REDIRECTING if own.get(key)}):
        return None
    from hashlib import sha256

    return user_cache() / "mirrored" / sha256(ascii(redirecting).encode()).hexdigest()[:20]


def private_cache_variables(project: Path) -> dict[str, str]:
    """Return the variables that make pixi use `private_cache`, and leave detached environments where they are."""
    if not (private := private_cache(project)):
        return {}
    return {"PIXI_CACHE_DIR": str(private)} | {_variable(kind): str(pixi_cache(kind, project)) for kind in _SUBFOLDERS}


def project_settings(project: Path | None) -> dict[str, Any]:
    """Read a project's own pixi configuration, which may have come with a clone."""
    return read_pixi_settings(project / ".pixi" / "config.toml") if project else {}


def pixi_home() -> Path:
    return Path(os.environ.get("PIXI_HOME") or Path.home() / ".pixi")


def on_path(name: str) -> str | None:
    """Find a program on PATH. On Windows `shutil.which` would try the current folder first, perhaps a clone."""
    endings = (".exe", ".cmd", ".bat") if os.name == "nt" and not Path(name).suffix else ("",)
    folders = filter(os.path.isabs, (folder.strip('"') for folder in os.get_exec_path()))
    found = (shutil.which(os.path.join(folder, name + ending)) for folder in folders for ending in endings)
    return next(filter(None, found), None)


def environments_are_detached(project: Path) -> bool:
    """Return whether pixi keeps this project's environments outside it."""
    chosen = [layer["detached-environments"] for layer in pixi_settings(project) if "detached-environments" in layer]
    return bool(chosen and chosen[-1])


def pixi_settings(project: Path | None) -> list[dict[str, Any]]:
    """Read pixi's configuration files, each overriding those before it."""
    import rattler

    return [
        *(read_pixi_settings(path) for path, _ in rattler.Config.config_search_paths("pixi")),
        project_settings(project),
    ]


def _cache_settings(project: Path | None) -> dict[str, str]:
    tables = [layer["cache"] for layer in pixi_settings(project) if isinstance(layer.get("cache"), dict)]
    return {key: value for table in tables for key, value in table.items() if isinstance(value, str)}


def _cache_root(settings: Mapping[str, str]) -> Path:
    if named := os.environ.get("PIXI_CACHE_DIR") or os.environ.get("RATTLER_CACHE_DIR") or settings.get("root"):
        return Path(named).expanduser().absolute()
    own = _system_cache() / "pixi"
    return own if own.is_dir() else _system_cache() / "rattler" / "cache"


def read_pixi_settings(path: Path) -> dict[str, Any]:
    """Read one configuration file. One that cannot be read counts as empty: pixi and rattler report it."""
    try:
        data = toml.loads(path.read_text(encoding="utf-8-sig")) if path.is_file() else {}
    except (OSError, ValueError, RecursionError):
        return {}
    return {key.replace("_", "-"): value for key, value in data.items()}


def _variable(kind: CacheKind) -> str:
    return f"PIXI_CACHE_{kind.upper().replace('-', '_')}_DIR"


def _system_cache() -> Path:
    # `provision run` comes here, and importing platformdirs would add a fifth to its overhead.
    home = os.environ.get("HOME", "")
    if sys.platform == "linux" and os.path.isabs(home) and "XDG_CACHE_HOME" not in os.environ:
        return Path(home, ".cache")
    from platformdirs import user_cache_path

    return user_cache_path()


def outside_clone(entries: Iterable[str]) -> list[str]:
    """Return the entries of a module search path that do not lead into the repository around the current folder.

    An environment that the user made there stays, since naming its site-packages is their choice.
    """
    try:
        here = Path.cwd()
    except OSError:
        return [entry for entry in entries if os.path.isabs(entry)]
    tops = (folder for folder in (here, *here.parents) if any(os.path.lexists(folder / name) for name in _TOP_FILES))
    top = next(tops, here)
    # A home folder holds more than one repository.
    is_repository = not Path(os.path.realpath(os.path.expanduser("~"))).is_relative_to(top)

    def in_clone(entry: Path) -> bool:
        installed = not {"site-packages", "dist-packages"}.isdisjoint(entry.parts)
        return not installed and (entry == here or (is_repository and entry.is_relative_to(top)))

    return [entry for entry in entries if os.path.isabs(entry) and not in_clone(Path(os.path.realpath(entry)))]
