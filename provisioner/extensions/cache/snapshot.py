"""Ask a build's questions again: what a file holds, what a folder lists, what a program prints.

A build can be reused while each of its questions has the answer that it had. A question names a path relative to the
extension's folder, under a root such as {site}, or in full, so that it means the same in another checkout.
"""

import fnmatch
import os
import re
import shutil
import stat
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from provisioner import process
from provisioner.extensions.cache.record import Inputs
from provisioner.state import content_digest, digest, file_digest

Kind = Literal["file", "type", "list", "search", "which", "run", "module", "gpus"]
"""
file    the content of a file
type    whether a path is absent, a folder, a file or a program, and where it leads through links
list    a folder's entries, as far as they match the patterns that follow
search  which of the headers and libraries that the build named are in a folder
which   where a program is on PATH
run     what the command that follows prints in a folder
module  whether Python finds a module
gpus    the GPUs of this machine
"""
ABSENT = ""
_NEVER_INPUTS = re.compile(r"\.git|\.pixi|__pycache__|compile_commands\.json|.*\.egg-info")
_SHARED_LIBRARY = re.compile(r".*\.so(\.[0-9]+)*")
_SMALL = 1_000_000
_SETTLED_NS = 2_000_000_000
"""A file may change again within one tick of a coarse clock, and keep its times."""
_FIND_MODULE = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"


def question(kind: Kind, subject: str, *details: str) -> str:
    return "\0".join([kind, subject, *details])


def parse(text: str) -> tuple[str, str, list[str]]:
    kind, subject, *details = text.split("\0")
    return kind, subject, details


def needs_path(inputs: Inputs) -> bool:
    """Return whether an answer depends on the PATH variable."""
    return any(text.startswith(("which", "run")) for text in (*inputs.compiled, *inputs.packaged))


@dataclass(kw_only=True)
class Snapshot:
    """The sources and the machine as they are now."""

    folder: Path | None
    """None for an archive or a commit, whose own files cannot change."""
    roots: Mapping[str, str]
    """The folders that {site} and the others stand for."""
    python: Path
    variables: Mapping[str, str]
    """For the programs that are asked."""
    known: dict[str, str] = field(default_factory=dict)
    """By path: a file's size and times, and the digest that it then had."""

    def first_change(self, inputs: Inputs, *, packaged: bool) -> str:
        """Name an input that differs from the record, if any. `packaged` counts what is only copied into a wheel."""
        for name, accepted in inputs.made.items():
            if accepted and self.content(name) not in (ABSENT, *accepted):
                return name
        for text, answer in {**inputs.compiled, **(inputs.packaged if packaged else {})}.items():
            if self.answer(text, inputs) != answer:
                kind, subject, details = parse(text)
                if kind in ("list", "search"):
                    return f"the list of files in {self.path(subject).removesuffix(os.sep + '.')}"
                return " ".join(details) if kind == "run" else subject or "the GPUs"
        return ""

    def answer(self, text: str, inputs: Inputs) -> str:
        kind, subject, details = parse(text)
        match kind:
            case "file":
                return self.content(subject)
            case "type":
                return self._type(self.path(subject))
            case "list" | "search":
                return digest(self.entries(text, inputs))
            case "which":
                return digest(self._portable(shutil.which(subject, path=self.variables.get("PATH")) or ""))
            case "run":
                return self._output([self._expand(word) for word in details], Path(self.path(subject)))
            case "module":
                return self._output([self.python, "-B", "-c", _FIND_MODULE, subject], self.folder or self.python.parent)
        from provisioner.machine.gpus import probe_driver

        return digest([[gpu.entry for gpu in probe_driver().gpus], self.variables.get("CUDA_VISIBLE_DEVICES")])

    def path(self, name: str) -> str:
        root, _, below = name.partition("/")
        return os.path.join(self.roots[root], below) if root in self.roots else os.path.join(self.folder or "", name)

    def entries(self, text: str, inputs: Inputs) -> list[str]:
        """Return the answer to a `list` or `search` question, less what the build itself makes."""
        kind, subject, patterns = parse(text)
        folder = self.path(subject)
        try:
            names = {name for name in os.listdir(folder) if not _NEVER_INPUTS.fullmatch(name)}
        except OSError:
            names = set()
        if kind == "search":
            starts = {"..", ".", *map(str.lower, names)}
            wanted = (name for name in inputs.searched if name.partition("/")[0].lower() in starts)
            names = {name for name in wanted if os.path.isfile(f"{folder}/{name}")}
        elif patterns:
            names = {name for pattern in patterns for name in _matching(folder, names, pattern)}
        above = "" if subject == "." else f"{subject}/"
        return sorted(name for name in names if above + name not in inputs.made)

    def content(self, name: str) -> str:
        """Return a file's digest, or ABSENT."""
        path = self.path(name)
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                return ABSENT
            times = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            before, _, value = self.known.get(path, "").rpartition(" ")
            if before == times:
                return value
            value = self._read(name, path, status.st_size)
        except OSError:
            return ABSENT
        if time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns) > _SETTLED_NS:
            self.known[path] = f"{times} {value}"
        return value

    def _type(self, path: str) -> str:
        kind = "folder" if os.path.isdir(path) else "program" if os.access(path, os.X_OK) else "file"
        kind = kind if os.path.exists(path) else "broken link"
        real = os.path.realpath(path)
        target = f" at {self._portable(real)}" if real != os.path.abspath(path) else ""
        return kind + target if os.path.lexists(path) else ABSENT

    def _read(self, name: str, path: str, size: int) -> str:
        """Digest a file, less the environment's path, which conda writes into its files."""
        root = self.roots.get(name.partition("/")[0])
        if root and _SHARED_LIBRARY.fullmatch(name):
            # None of its code goes into what links to it, and torch's are gigabytes.
            return digest([os.path.basename(os.path.realpath(path)), size])
        if root and (size < _SMALL or name.split("/")[1:2] == ["bin"]):
            parts = Path(path).read_bytes().split(os.fsencode(root))
            # In a program, conda fills the room that the path leaves with zeros.
            return content_digest(re.sub(rb"\0+", b"\0", b"".join(parts)) if parts[1:] else parts[0], 32)
        return file_digest(path)[:32]

    def _output(self, command: list[str | Path], folder: Path) -> str:
        variables = {**self.variables, "GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C"}
        result = process.run(command, cwd=folder, env=variables, timeout=60, trusting=True)
        return digest([result.code, self._portable(result.output)])

    def _portable(self, text: str) -> str:
        for root, folder in sorted(self.roots.items(), key=lambda item: -len(item[1])):
            text = text.replace(folder, root)
        # Activation names its folders of links by a hash of the environment's path.
        return re.sub(r"(?<=/provision/)(\w+)-[0-9a-f]{8}", r"\1", text)

    def _expand(self, word: str) -> str:
        for root, folder in self.roots.items():
            word = word.replace(root, folder)
        return word


def _matching(folder: str, names: set[str], pattern: str) -> list[str]:
    """Return the names that match, in any case. NAME/ matches only folders, and NAME/FILE those that hold the file."""
    first, slash, inside = pattern.partition("/")
    matches = filter(re.compile(fnmatch.translate(first), re.IGNORECASE).match, names)
    if not slash:
        return list(matches)
    return [name for name in matches if (os.path.isfile if inside else os.path.isdir)(f"{folder}/{name}/{inside}")]
