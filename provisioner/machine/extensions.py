"""Find the extensions that a Python has installed, and where each came from. None of their code runs."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path, PurePath

from provisioner.machine.binaries import is_binary, links_to_torch, read_binary
from provisioner.machine.installation import Installation
from provisioner.machine.python import Python
from provisioner.rules.binary_fit import BinaryFacts
from provisioner.rules.known_packages import known_packages
from provisioner.rules.stack import COMPANIONS, is_stack_package
from provisioner.rules.versions import Version, undotted
from provisioner.sources.index import local_path

_PYTHON_TAG = re.compile(r"\.(?:cpython-|cp)3([0-9]+t?)-")

_FOR_ONE_TORCH = re.compile(r"pytorch_([0-9]+\.[0-9]+\.[0-9]+)\.")
_FOR_ONE_CUDA = re.compile(r"libbitsandbytes_cuda([0-9]{3})\.")


@dataclass(frozen=True, kw_only=True)
class InstalledExtension:
    """A package that links to torch, is a known CUDA package, or came from a folder."""

    name: str
    version: str
    modules: Sequence[str] = ()
    """Its top-level names."""
    binaries: Mapping[Path, BinaryFacts]
    other_python: str = ""
    """The Python that its compiled modules are for, where none is for this one."""
    origin: str = ""
    """A folder, a git URL with its commit, or a file's URL. Empty where none is recorded."""
    editable: bool = False
    from_index: bool = False
    """Whether pip or uv installed it by its name."""
    names_torch: bool = False
    """Whether its requirements do."""
    ships_kernels: bool = False
    """Whether it has .cu files, which it may compile on first use."""
    cudas: Sequence[Version] = ()
    """Those that it has a library for, where it has one for each, as bitsandbytes does."""
    overwritten_by: str = ""
    """A rival that was installed over it."""

    @property
    def folder(self) -> Path | None:
        return Path(self.origin) if self.origin and "://" not in self.origin else None


def find_extensions(python: Python, installed: Installation) -> list[InstalledExtension]:
    found = (describe_extension(name, installed, python) for name in sorted(installed.distributions))
    return list(filter(None, found))


def describe_extension(name: str, installed: Installation, python: Python) -> InstalledExtension | None:
    """Return None for an ordinary package."""
    package = installed.distributions[name]
    row, (origin, editable) = known_packages().named(name), origin_of(package)
    is_known = name in (*COMPANIONS, "bitsandbytes") or bool(row and row.is_special)
    is_known = is_known or bool(re.search(r"\+.*(?:torch|pt)[0-9]", package.version))
    names_torch = any("torch" in text for text in package.requires or ())
    # Ordinary packages have most of an environment's binaries.
    if not is_known and (is_stack_package(name, "pypi") or (row and row.prebuilt and not names_torch)):
        return None
    listed = [line.partition(",")[0] for line in (package.read_text("RECORD") or "").splitlines()]
    modules = (package.read_text("top_level.txt") or "").split() or _top_names(listed)
    site = Path(str(package.locate_file("")))
    members = {site / path: PurePath(path) for path in listed if is_binary(path)}
    for top in (Path(origin), Path(origin, "src")) if editable else () if listed else (site,):
        members |= {path: path.relative_to(top) for path in _binaries_below(top, modules)}
    tags = {path: match[1] for path in members if (match := _PYTHON_TAG.search(path.name))}
    own = "".join(_PYTHON_TAG.findall(python.extension_suffix)[:1])
    fitting = [path for path in members if path.is_file() and tags.get(path, own) == own]
    # DGL has a library for each torch, and loads only that one.
    torches = {path: match[1] for path in fitting if (match := _FOR_ONE_TORCH.search(path.name))}
    if python.torch and (torch := python.torch.release.partition("+")[0]) in torches.values():
        fitting = [path for path in fitting if torches.get(path, torch) == torch]
    is_linked = any(links_to_torch(path) for path in members if path.is_file())
    if not (is_known or is_linked or (origin and "://" not in origin)):
        return None
    # A wheel for every Python may also hold an optional module for one of them.
    is_for_all = "-abi3-" in (package.read_text("WHEEL") or "")
    is_read = is_linked or bool(row and row.kernels)
    return InstalledExtension(
        name=name,
        version=package.version,
        modules=[module for module in modules if module.isidentifier()],
        binaries={path: read_binary(path, members[path]) for path in fitting if is_read},
        other_python=f"3.{max(tags.values())}" if tags and own and own not in tags.values() and not is_for_all else "",
        origin=origin,
        editable=editable,
        from_index=not origin and (package.read_text("INSTALLER") or "").strip() in ("pip", "uv"),
        names_torch=names_torch,
        ships_kernels=any(path.endswith(".cu") for path in listed),
        cudas=[undotted(match[1]) for path in members if (match := _FOR_ONE_CUDA.match(path.name))],
        overwritten_by=installed.overwriter_of(name) if row and row.kernels and row.rivals else "",
    )


def origin_of(package: metadata.Distribution) -> tuple[str, bool]:
    """Return where a package came from (PEP 610), and whether it is imported from there."""
    with suppress(ValueError, KeyError, TypeError):
        stated = json.loads(package.read_text("direct_url.json") or "")
        url, below = stated["url"], stated.get("subdirectory", "")
        if "dir_info" in stated:
            return str(local_path(url) / below), bool(stated["dir_info"].get("editable"))
        if "vcs_info" in stated:
            url = f"{stated['vcs_info']['vcs']}+{url}@{stated['vcs_info']['commit_id']}"
        return url + (f"#subdirectory={below}" if below else ""), False
    # `setup.py develop` leaves its record among the sources.
    beside = Path(str(package.locate_file("")))
    folders = () if package.read_text("RECORD") else (beside, beside.parent)
    folder = next((folder for folder in folders if (folder / "setup.py").is_file()), None)
    return (str(folder), True) if folder and not beside.name.endswith(("-packages", ".egg")) else ("", False)


def _top_names(paths: Sequence[str]) -> list[str]:
    code = (path for path in paths if path.endswith((".py", ".so", ".pyd")))
    return list(dict.fromkeys(re.split(r"[/.]", path)[0] for path in code))


def _binaries_below(folder: Path, modules: Sequence[str]) -> Iterator[Path]:
    for module in filter(str.isidentifier, modules):
        for ending in (".so", ".pyd"):
            yield from folder.glob(f"{module}.*{ending[1:]}")
            yield from (
                path for path in (folder / module).rglob(f"*{ending}") if "build" not in path.parts[len(folder.parts) :]
            )
