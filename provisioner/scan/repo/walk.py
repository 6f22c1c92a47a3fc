"""A walk of a repository that takes the shallowest folders first, and passes over what is not its program."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from provisioner.scan.tree import MARKERS, PRODUCTS, VENDORED, Tree

_ASIDE = re.compile(r"docs?|examples?|samples?|tutorials?|notebooks?|(?:unit_?)?tests?|testing|benchmarks?", re.I)
_NOT_RUN = re.compile(r"setup\.py|conftest\.py|test_.*|.*_test\.py")


def walk(tree: Tree, endings: tuple[str, ...], *, most: int | None = None) -> Iterator[str]:
    """`most` limits the files and folders that are looked at."""
    pending, seen = deque([""]), 0
    while pending:
        folder = pending.popleft()
        try:
            with os.scandir(os.path.join(tree.root, folder)) as listing:
                entries = {entry.name: entry.is_dir(follow_symlinks=False) for entry in islice(listing, most)}
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                tree.name_unread(folder or ".", str(error.strerror))
            continue
        if folder and not MARKERS.isdisjoint(entries):
            continue
        for name in sorted(entries):
            if not entries[name] and name.endswith(endings):
                yield folder + name
            elif entries[name] and not (PRODUCTS.fullmatch(name) or _ASIDE.fullmatch(name)):
                pending.append(f"{folder}{name}/")
        seen += len(entries)
        if most and seen >= most:
            tree.name_unread(f"what follows {folder or './'}", f"imports are checked in the shallowest {most:,} files")
            return


def own_code(paths: Iterable[str]) -> list[str]:
    """List the Python files that are neither vendored, tests nor build scripts."""

    def is_own(path: str) -> bool:
        *folders, name = path.split("/")
        return name.endswith(".py") and not _NOT_RUN.fullmatch(name) and not any(map(VENDORED.fullmatch, folders))

    return list(filter(is_own, paths))
