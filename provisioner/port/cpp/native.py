"""Find every place in an extension's C++ and CUDA sources to which a rule applies."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from provisioner.port.cpp import cpp_rules
from provisioner.port.cpp.code import WORD, Code, Macros
from provisioner.port.cpp.includes import Includes, reached_systems
from provisioner.port.cpp.patterns import Pattern, match_patterns, patterns
from provisioner.port.cpp.preprocessor import Branches
from provisioner.port.cpp.tokens import Tokens
from provisioner.port.edits import Occurrence
from provisioner.port.table import Rule, rule_table, rules
from provisioner.rules.stack import Stack
from provisioner.scan.tree import Tree

_TORCH = r"""[<"](?:torch|ATen|c10|THC?)/|\b(?:(?:at|torch|c10)::|AT_[A-Z]|TH(?:C|Float|Double|Arg|Error|Assert))"""
_MATH_SWITCH = "_USE_MATH_DEFINES"


class ExtensionSources:
    """The sources of one extension. A file is lexed only if it holds a word that a rule looks for."""

    def __init__(self, tree: Tree, includes: Includes, passed: Mapping[str, str], stack: Stack) -> None:
        self._tree, self._includes, self._passed, self._stack = tree, includes, passed, stack
        tokens = cache(lambda path: Tokens(includes.files[path].text))
        macros = Macros(includes.files, tokens)
        self._code = cache(
            lambda path: Code(includes.files[path], tokens(path), Branches(tokens(path), passed, stack), macros)
        )
        self._as_c = includes.with_included(path for path in includes.files if path.endswith(".c"))
        self._defining = cache(self._files_that_see)
        self._compiled_with = cache(includes.compiled_with)
        self._counts = cache(self._rule_counts)
        self._holding: dict[str, list[str]] = {}
        """For each word that a rule looks for, the files that hold it, perhaps in a comment."""
        for path, source in includes.files.items():
            for word in _words_in_rules().intersection(WORD.findall(source.text)):
                self._holding.setdefault(word, []).append(path)

    def occurrences(self, wanted: Sequence[Rule]) -> list[Occurrence]:
        finders: dict[str, Callable[[Rule], Iterable[Occurrence]]] = {
            "header": self._headers,
            "implied": self._implied,
            "constant": self._constants,
            "dispatch": self._dispatches,
            "long": self._longs,
            "long-literal": self._long_literals,
            "atomic-add": self._atomic_adds,
            "vector-maker": self._vector_makers,
            "removed": self._removed_names,
        }
        found = list(self._patterns(set(wanted)))
        found += [place for rule in wanted if rule.kind in finders for place in finders[rule.kind](rule)]
        if found:
            reach = reached_systems(
                self._tree, self._includes, {place.path for place in found}, self._passed, self._stack
            )
            found = [
                replace(place, systems=place.systems & reach[place.path], possible=place.possible & reach[place.path])
                for place in found
            ]
        applied = {(place.path, place.rule.id) for place in found}
        return [place for place in found if not place.rule.alongside or (place.path, place.rule.alongside) in applied]

    def use_torch(self) -> bool | None:
        """Tell whether any source uses torch. None where there are no sources."""
        return any(self._matching(re.compile(_TORCH))) if self._includes.files else None

    def _patterns(self, wanted: set[Rule]) -> Iterator[Occurrence]:
        by_file: dict[str, list[Pattern]] = {}
        for pattern in patterns():
            # A keyword, or a member of something else, is not a name that a project could have taken over.
            plain = pattern.rule.kind == "tokens" and not {"::", ".", "->"} & set(pattern.words)
            for path in self._holding.get(pattern.name, ()) if pattern.rule in wanted else ():
                if self._counts(pattern.rule, path) and not (plain and self._project_defines(pattern.name, path)):
                    by_file.setdefault(path, []).append(pattern)
        for path, candidates in by_file.items():
            yield from match_patterns(self._code(path), candidates)

    def _rule_counts(self, rule: Rule, path: str) -> bool:
        if rule.kind == "operator" and path in self._as_c:
            return False
        if not rule.with_torch:
            return rule.counts_in(self._includes.files[path].text)
        return path in self._compiled_with(_TORCH) and not any(
            path in self._compiled_with(mark) for mark in rule.unless
        )

    def _project_defines(self, name: str, path: str) -> bool:
        """Tell whether the project itself supplies a name to a file."""
        seeing = self._defining(name)
        return name in self._passed or seeing is None or path in seeing

    def _files_that_see(self, name: str) -> set[str] | None:
        """Return the files that see a definition of a name, or None for all files.

        All may see a header that nothing includes, since a flag can force it in.
        """
        includes = self._includes
        defining = [path for path in self._holding.get(name, ()) if self._code(path).defines(name)]
        if any(path not in includes.includers and not path.endswith((".c", ".cc", ".cpp", ".cu")) for path in defining):
            return None
        return includes.with_included(includes.with_includers(defining))

    def _headers(self, rule: Rule) -> Iterator[Occurrence]:
        listed, carried = [*rule.edits, *rule.find], cache(self._tree.carries)
        for path, included in self._includes.included.items():
            if any(cpp_rules.matches_header(header, listed) and not carried(header) for header, _ in included):
                places = cpp_rules.listed_headers(self._code(path), rule)
                yield from (place for place in places if place.possible and not carried(place.found))

    def _implied(self, rule: Rule) -> Iterator[Occurrence]:
        includes = self._includes
        paths = {path for name in rule.find for path in self._holding.get(name.rpartition(":")[2], ())}
        paths = {path for path in paths if self._counts(rule, path)}
        if not paths:
            return
        for path in sorted(paths & includes.lacking(partial(_may_provide_header, rule))):
            needs_c_header = path in self._as_c and not rule.hints
            places = cpp_rules.implied_names(self._code(path), rule, rule.given_by[1 if needs_c_header else 0])
            yield from (place for place in places if not self._project_defines(place.found, path))

    def _constants(self, rule: Rule) -> Iterator[Occurrence]:
        for name in rule.edits if _MATH_SWITCH not in self._passed else ():
            for path in self._holding.get(name, ()):
                if not self._project_defines(name, path) and (
                    path.endswith((".cu", ".cuh")) or not self._project_defines(_MATH_SWITCH, path)
                ):
                    yield from cpp_rules.missing_constant(self._code(path), rule, name)

    def _dispatches(self, rule: Rule) -> Iterator[Occurrence]:
        texts = {path: source.text for path, source in self._includes.files.items()}
        typed = list(self._matching(cpp_rules.TYPE_CALL))
        if not typed or any(cpp_rules.OWN_TYPE_METHOD.search(texts[path]) for path in typed):
            return
        dispatching = {path for path, text in texts.items() if "_DISPATCH_" in text or "::scalar_type" in text}
        defining = (self._code(path) for path in sorted(dispatching) if "define" in texts[path])
        own = dict(pair for code in defining for pair in cpp_rules.wrappers(code))
        for path in typed:
            if path in dispatching or (own and not own.keys().isdisjoint(WORD.findall(texts[path]))):
                yield from cpp_rules.dispatched_types(self._code(path), rule, own)

    def _longs(self, rule: Rule) -> Iterator[Occurrence]:
        """Replace `long` in every file, so that pointer types still match."""
        codes = [self._code(path) for path in self._matching(cpp_rules.LONG)]
        if any(map(cpp_rules.gives_long_to_torch, codes)):
            for code in codes:
                yield from cpp_rules.wide_longs(code, rule)

    def _long_literals(self, rule: Rule) -> Iterator[Occurrence]:
        for path in self._matching(cpp_rules.LONG_LITERAL):
            if self._counts(rule, path) and not self._project_defines("THCCeilDiv", path):
                yield from cpp_rules.long_literals(self._code(path), rule)

    def _atomic_adds(self, rule: Rule) -> Iterator[Occurrence]:
        for path in self._matching(cpp_rules.OWN_ATOMIC_ADD):
            yield from cpp_rules.own_atomic_add(self._code(path), rule)

    def _vector_makers(self, rule: Rule) -> Iterator[Occurrence]:
        for path in self._matching(cpp_rules.VECTOR_MAKER):
            names = set(cpp_rules.VECTOR_MAKER.findall(self._includes.files[path].text))
            for name in sorted(names) if self._counts(rule, path) else ():
                yield from cpp_rules.own_vector_maker(self._code(path), rule, name)

    def _removed_names(self, rule: Rule) -> Iterator[Occurrence]:
        with_own_rule = {word for pattern in patterns() for word in pattern.words}
        for name in sorted((self._holding.keys() & rule.find) - with_own_rule):
            for path in self._holding[name]:
                if not self._project_defines(name, path):
                    yield from cpp_rules.removed_name(self._code(path), rule, name)

    def _matching(self, pattern: re.Pattern[str]) -> Iterator[str]:
        return (path for path, source in self._includes.files.items() if pattern.search(source.text))


def _may_provide_header(rule: Rule, header: str) -> bool:
    """Tell whether a header may bring the one that a rule asks for.

    For a rule that sets a need, any unknown one may.
    """
    silent = [*rule.not_given_by, *rule_table()["plain_headers"]]
    might = rule.effect == "breaks" and not cpp_rules.matches_header(header, silent)
    return might or cpp_rules.matches_header(header, rule.given_by)


@cache
def _words_in_rules() -> frozenset[str]:
    implied = (name.rpartition(":")[2] for rule in rules("implied", "removed") for name in rule.find)
    constants = (name for rule in rules("constant") for name in rule.edits)
    return frozenset({_MATH_SWITCH, *implied, *constants, *(pattern.name for pattern in patterns())})
