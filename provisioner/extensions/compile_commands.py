"""Write compile_commands.json, in clang's terms, so that an editor resolves torch and CUDA as the build did."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from provisioner import process
from provisioner.extensions.cache.record import WheelRecord
from provisioner.extensions.cache.snapshot import Snapshot
from provisioner.extensions.request import Options
from provisioner.extensions.session import Session
from provisioner.extensions.targets import repository_of
from provisioner.portable.plan import WINDOWS, write_if_changed
from provisioner.state import digest, read_note, write_note

if TYPE_CHECKING:
    from provisioner.extensions.backend import Command
    from provisioner.extensions.cache.inputs import Places

NAME = "compile_commands.json"
_MARK = "written-by-provision"
_SOURCE = re.compile(r"(?:[-/]T[cp])?([^-].*\.(?:cu|c|cc|cpp|cxx))")
_FLAG = re.compile(r"(-isystem|-include|-std[=:]|/std:|[-/][IDU])=?(.*)")
_PATH_FLAGS = ("-I", "-isystem", "-include")


def portable_flags(commands: Sequence["Command"], places: "Places") -> dict[str, list[tuple[str, str]]]:
    """Return, for each of the user's files that was compiled, the flags that decide how it is read."""
    found = {}
    for command in (each for each in commands if {"-c", "/c"} & set(each.words)):
        sources = (os.path.join(command.folder, match[1]) for match in map(_SOURCE.fullmatch, command.words) if match)
        for name in places.own(sources):
            found[name] = list(_flags_in(command, places))
    return found


def _flags_in(command: "Command", places: "Places") -> Iterator[tuple[str, str]]:
    words = iter(command.words[1:])
    for flag in filter(None, (_FLAG.fullmatch(word) for word in words if WINDOWS or word.startswith("-"))):
        option, value = "-" + flag[1][1:].replace(":", "="), flag[2] or next(words, "")
        if option in _PATH_FLAGS:
            yield from ((option, name) for name in places.names(os.path.join(command.folder, value))[:1])
        else:
            yield option, value


def save(session: Session, record: WheelRecord, snapshot: Snapshot, options: Options) -> None:
    """Keep one extension's commands, with this machine's paths, for `publish`."""
    folder, variables = snapshot.folder, session.environment.variables
    if not (folder and record.compiles):
        return
    system, entries = _system_flags(variables), []
    for name, flags in record.compiles.items():
        file = os.path.normpath(snapshot.path(name))
        own = [
            option + (os.path.normpath(snapshot.path(value)) if option in _PATH_FLAGS else value)
            for option, value in flags
        ]
        language = _cuda_flags(variables) if file.endswith(".cu") else ["-xc" if file.endswith(".c") else "-xc++"]
        arguments = ["clang++", *language, *own, *system, "-c", file]
        entries.append({"directory": str(folder), "file": file, "arguments": arguments, "output": _MARK})
    top = options.root if options.is_project and folder.is_relative_to(options.root) else repository_of(folder)
    write_note(_parts(options) / f"{digest(str(folder))}.json", {"top": str(top), "entries": entries})


def _cuda_flags(variables: Mapping[str, str]) -> list[str]:
    toolkit = variables.get("CUDA_HOME", "")
    # Only the host's side is parsed, so no GPU has to be named, which an older clang might not know.
    return [
        "-xcuda",
        "--cuda-host-only",
        f"--cuda-path={toolkit}",
        "--no-cuda-version-check",
        "-nocudalib",
        "-Wno-unknown-cuda-version",
    ]


def _system_flags(variables: Mapping[str, str]) -> list[str]:
    """Name the folders that the compiler searches unasked, those in its variables included."""
    if WINDOWS:
        return [f"-isystem{folder}" for folder in variables.get("INCLUDE", "").split(os.pathsep) if folder]
    from provisioner.machine.compilers import probe_cxx

    folders = [os.path.normpath(folder) for folder in probe_cxx(variables).includes]
    # clang's own headers go before the C library's, and its wrappers for CUDA before the C++ library's.
    builtin = [folder for folder in folders if re.search(r"/gcc/[^/]+/[^/]+/include(-fixed)?$", folder)]
    if not builtin:
        return []
    before, after = folders[: folders.index(builtin[0])], folders[folders.index(builtin[0]) :]
    return [
        "-nostdlibinc",
        *(f"-stdlib++-isystem{folder}" if "/c++" in folder else f"-isystem{folder}" for folder in before),
        # A header that only gcc has, such as omp.h, is looked for last.
        *(f"-idirafter{folder}" for folder in sorted(after, key=builtin.__contains__)),
    ]


def publish(options: Options) -> None:
    """Join the saved commands into a file at the top of each repository, where clangd looks and git does not."""
    by_top: dict[str, list[dict[str, str]]] = {}
    for part in filter(None, map(read_note, sorted(_parts(options).glob("*.json")))):
        by_top.setdefault(part["top"], []).extend(each for each in part["entries"] if os.path.exists(each["file"]))
    for top, entries in by_top.items():
        path, text = Path(top, NAME), json.dumps(entries, indent=1) + "\n"
        with suppress(OSError):
            old = path.read_text(encoding="utf-8", errors="replace") if os.path.lexists(path) else _MARK
            is_ours = _MARK in old and not path.is_symlink()
            if entries and is_ours and old != text and (_ignore(Path(top)) or options.is_project):
                write_if_changed(str(path), text)


def _ignore(top: Path) -> bool:
    """Have git ignore the file in this checkout, by a list that is not committed. Return False outside a repository."""
    ignored = process.run(["git", "check-ignore", "--quiet", NAME], cwd=top)
    if ignored.code == 1 and (found := process.run(["git", "rev-parse", "--git-path", "info/exclude"], cwd=top)).ok:
        (exclude := top / found.output.strip()).parent.mkdir(exist_ok=True)
        with exclude.open("a", encoding="utf-8") as file:
            file.write(f"\n{NAME}\n")
    return ignored.code in (0, 1)


def _parts(options: Options) -> Path:
    return options.logs / "compile-commands"
