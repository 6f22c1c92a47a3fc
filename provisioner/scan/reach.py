"""On which systems a CUDA build compiles each file. A header may serve only another vendor, system or version."""

from collections.abc import Collection, Mapping
from functools import cache

from provisioner.rules.stack import Stack
from provisioner.scan.common import EVERYWHERE, NOWHERE, OTHER_SUFFIXES, Systems, is_other_target
from provisioner.scan.includes import COMPILED, SUFFIXES, Includes, included_headers
from provisioner.scan.preprocessor import Branches
from provisioner.scan.tokens import Tokens
from provisioner.scan.tree import Tree


def reached_systems(
    tree: Tree, includes: Includes, wanted: Collection[str], passed: Mapping[str, str], stack: Stack
) -> dict[str, Systems]:
    """Return, for each of the `wanted` files, the systems on which a chain of #include lines may lead to it."""
    above = includes.with_includers(wanted)
    tops = {path for path in above if path.endswith(COMPILED) or path not in includes.includers}
    # Headers that only include each other have no top.
    tops |= above - includes.with_included(tops)
    if any(not path.endswith(COMPILED) for path in tops):
        tops -= _headers_of_other_targets(tree, includes)

    @cache
    def headers_of(path: str) -> dict[str, Systems] | None:
        """Where each #include of a file may be compiled. None for a file that needs another vendor's headers."""
        text = includes.files[path].text
        tokens = Tokens(text[: text.rfind("include") + 400])
        branches, found = Branches(tokens, passed, stack), dict[str, Systems]()
        outside = {header for header, files in includes.included[path] if not files}
        for index, header in tokens.includes:
            branch = branches.at(index)
            if branch.sure == EVERYWHERE and header in outside and is_other_target(header):
                return None
            found[header] = found.get(header, NOWHERE) | branch.alive
        return found

    reached = dict.fromkeys(above, NOWHERE)
    pending = [(path, EVERYWHERE) for path in tops]
    while pending:
        path, systems = pending.pop()
        if systems <= reached.get(path, EVERYWHERE) or (headers := headers_of(path)) is None:
            continue
        reached[path] |= systems
        for header, files in includes.included[path]:
            pending += [(file, systems & headers.get(header, EVERYWHERE)) for file in files]
    return reached


def _headers_of_other_targets(tree: Tree, includes: Includes) -> set[str]:
    others = (path for path in tree.paths - includes.files.keys() if is_other_target(path))
    sources = filter(None, (tree.read(path) for path in others if path.endswith((*SUFFIXES, *OTHER_SUFFIXES))))
    return {
        file
        for source in sources
        for header in included_headers(source)
        for file in includes.locate(source.path, header)
        if not file.endswith(COMPILED)
    }
