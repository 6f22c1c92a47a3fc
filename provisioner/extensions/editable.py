"""Make an editable install from an ordinary wheel, so that a stored or a ported build can have one too.

The wheel's Python files are left out, and a finder points at the sources. What the build made inside a package, such
as a compiled module, goes among the sources as with `pip install -e`. Where several stacks share the sources, binaries
stay in each one's environment.
"""

import filecmp
import os
import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from zipfile import ZipFile

from provisioner.errors import CheckFailed
from provisioner.extensions import rpath, wheels
from provisioner.extensions.cache.record import Layout
from provisioner.machine.binaries import is_binary
from provisioner.rendering import render

_BY_PATH = re.compile(rb"load_library|CDLL|LoadLibrary|FileFinder|PathFinder|spec_from_file_location")


def find_layout(
    unpacked: Path,
    folder: Path,
    used: Collection[str],
    written: Collection[str],
    links: Mapping[str, str],
    modules: Collection[str] = (),
) -> Layout | None:
    """Find where a wheel's files lie among the sources. None if the build rearranged them.

    `used` and `written` name the files of `folder` that the build read and wrote, and `modules` what it compiled.
    """
    by_name: dict[str, list[str]] = {}
    for source in sorted(set(used) - set(written)):
        by_name.setdefault(source.rpartition("/")[2], []).append(source)

    def origins(member: str) -> list[str]:
        namesakes = by_name.get(member.rpartition("/")[2], [])
        return [source for source in namesakes if is_same_file(unpacked / member, folder / source)]

    tops: dict[str, list[str]] = {}
    for member in wheels.members(unpacked):
        tops.setdefault(member.partition("/")[0], []).append(member)
    packages, placed = {}, {}
    for top, members in tops.items():
        scripts = [member for member in members if member.endswith(".py")]
        place = _place(top, {member: origins(member) for member in scripts})
        if not place:
            # Python files that the build only generated can stay in site-packages. Patched ones are not editable.
            if any(member.rpartition("/")[2] in by_name and (folder / member).is_file() for member in scripts):
                return None
            continue
        packages[top.removesuffix(".py")] = place
        for member in members:
            source = Path(place + member.removeprefix(top)).as_posix()
            if f"{source}/".startswith(tuple(f"{link}/" for link in links)):
                continue
            # A library that the package brings is the user's file, like its sources.
            is_compiled = member.partition(".")[0].replace("/", ".") in modules or source not in origins(member)
            if (
                (is_binary(member) and is_compiled)
                or source in written
                or (not (folder / source).exists() and not (member in scripts and origins(member)))
            ):
                placed[member] = source
            elif not is_same_file(unpacked / member, folder / source):
                return None
    return Layout(packages=packages, placed=placed, links=links)


def _place(top: str, origins: Mapping[str, Sequence[str]]) -> str:
    """Return the folder from which most of a package's files came. In a tie, the one with the package's name."""
    votes: dict[str, int] = {}
    for member, sources in origins.items():
        below = member.removeprefix(top)
        for source in sources:
            if f"/{source}".endswith(below):
                place = f"/{source}".removesuffix(below)[1:] or "."
                votes[place] = votes.get(place, 0) + 1
    return max(votes, key=lambda place: (votes[place], Path(place).name == top, -len(place)), default="")


def is_same_file(one: Path, other: Path) -> bool:
    return other.is_file() and filecmp.cmp(one, other, shallow=False)


def loads_by_path(wheel: Path) -> bool:
    """Tell whether a package looks for its binaries beside its Python files, where no finder can step in."""
    with ZipFile(wheel) as archive:
        names = archive.namelist()
        return any(map(is_binary, names)) and any(_BY_PATH.search(archive.read(n)) for n in names if n.endswith(".py"))


def targets(unpacked: Path, folder: Path, layout: Layout, *, shared: bool) -> dict[str, Path]:
    """Return the place among the sources of each file of the wheel that `place_files` writes there."""
    places = {member: folder / source for member, source in layout.placed.items()}
    if shared:
        return {member: place for member, place in places.items() if not is_binary(member)}
    for member in filter(wheels.is_module, wheels.members(unpacked)):
        # Left by an earlier `pip install -e`, it would be found first.
        if member.partition("/")[0] not in layout.packages and (folder / member).is_file():
            places[member] = folder / member
    return places


def place_files(unpacked: Path, folder: Path, site: Path, layout: Layout, *, shared: bool) -> dict[str, Path]:
    """Move what the build made among the sources, and take the packages out of the wheel. Return each file's place."""
    places = targets(unpacked, folder, layout, shared=shared)
    staying = {member for member in layout.placed if member not in places}
    parts = (member.partition("/") for member in wheels.members(unpacked) if member not in staying)
    in_place = {
        f"{top}/{rest}": folder / layout.packages[top] / rest for top, _, rest in parts if top in layout.packages
    }
    for member, place in places.items():
        draft = unpacked.with_name("placing")
        shutil.copy(unpacked / member, draft)
        if is_binary(member):
            rpath.keep_reach(draft, (site / member).parent, site / member.partition("/")[0])
        if not is_same_file(draft, place):
            replace_file(draft, place)
    for link, target in layout.links.items():
        _link(folder / link, folder / target)
    for member in set(wheels.members(unpacked)) - staying:
        if member.partition("/")[0].removesuffix(".py") in layout.packages:
            (unpacked / member).unlink()
    return {member: places[member] for member in layout.placed if member not in staying} | in_place


def _link(link: Path, target: Path) -> None:
    if not os.path.lexists(link):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(target, link.parent), target_is_directory=target.is_dir())


def replace_file(file: Path, place: Path) -> None:
    """Copy a file into place in one step, and as a new file, since a running program may have the old one mapped."""
    draft = place.with_name(f".{place.name}.{os.getpid()}")
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, draft)
        draft.replace(place)
    except PermissionError as error:
        draft.unlink(missing_ok=True)
        raise CheckFailed(
            f"{place} cannot be replaced",
            cause="install-failed",
            evidence=str(error.strerror),
            fix="close every program that has it loaded, or install a copy with --no-editable",
        ) from None


def add_finder(unpacked: Path, name: str, locations: Mapping[str, Path], first: Collection[str] = ()) -> None:
    """The modules in `first` are taken from their locations even where Python would find others."""
    module = "_locate_" + re.sub(r"\W", "_", name.lower())
    table = ascii({module: str(location) for module, location in locations.items()})
    text = render("build/finder.py.j2", name=module[8:], locations=table, first=ascii(sorted(first)))
    (unpacked / f"{module}.py").write_text(text, "utf-8")
    (unpacked / f"{module}.pth").write_text(f"import {module}\n", encoding="utf-8")
