"""Find what a project's sources and metadata ask of a stack. Nothing of the project is run."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from provisioner.port.occurrences import Survey, survey
from provisioner.port.table import Rule
from provisioner.rules.requirement_syntax import marker_environment, marker_holds, split_clauses
from provisioner.rules.stack import COMPANIONS, Need, Stack, Subject
from provisioner.rules.versions import Span, Version, undotted, version
from provisioner.scan.metadata import read_folder
from provisioner.scan.pip_file import INVALID, Entry
from provisioner.scan.python import PythonFile
from provisioner.scan.source import EVERYWHERE, LINUX, WINDOWS, Systems
from provisioner.scan.tree import Tree

# Markers that test Python's version are judged with this one, or the nearest that the project allows.
_USUAL_PYTHON = (3, 12)
Limit = tuple[Subject, Span, str]
"""With the words that state it. These are never a URL, which may hold a credential."""

_PIP = re.compile(r"(torch|torchvision|torchaudio)(?![\w.-])\s*(?:\[[^\]]*\])?\s*\(?([=<>~!^][^;)]*)", re.I)
_WHEEL = re.compile(r"(?:^|[/\s])torch-([0-9][\w.+]*)-[^/\s]*\.whl", re.I)
_INDEX = re.compile(r"\S*/whl/(?:\w+/)?cu([0-9]{2,3})\b")
_CONDA = re.compile(r"(?:(\S+)::)?([a-z][\w.-]*)\s*(.*)")
_CONDA_SUBJECTS: dict[str, Subject] = {
    **dict.fromkeys(["pytorch", "pytorch-gpu"], "torch"),
    **dict.fromkeys(["cuda", "cuda-nvcc", "cuda-toolkit", "cuda-version", "cudatoolkit", "cudatoolkit-dev"], "cuda"),
    "pytorch-cuda": "cuda",
    "python": "python",
}
_PLATFORMS = {"linux": "linux-64", "windows": "win-64"}


def declared_needs(tree: Tree) -> list[Need]:
    """Return the versions that the files at the top of the project ask for, the most exact files first."""
    entries = [entry for entry in read_folder(tree) if not entry.extra]
    for entry in entries:
        if entry.text == INVALID:
            tree.name_unread(entry.path, INVALID)
    stated = [(entry, limit) for entry in entries for limit in _limits_of_entry(entry)]
    python: tuple[int, ...] = _USUAL_PYTHON
    for _, (subject, allowed, _) in reversed(stated):
        if subject == "python" and python not in allowed:
            python = (*(allowed.high if allowed.above(python) else allowed.low), 0)[:2]
    return [
        _need(entry.path, entry.line, systems, subject, f"it asks for {words}", allowed)
        for entry, (subject, allowed, words) in stated
        if (systems := _marker_systems(entry.text.partition(";")[2], python))
    ]


def _limits_of_entry(entry: Entry) -> Iterator[Limit]:
    text = entry.text.partition(";")[0].strip()
    match entry.kind:
        case "python":
            yield from _version_limits("python", text, f"Python {text}")
        case "pip" | "build" | "constraint":
            yield from pip_limits(text)
        case "conda":
            yield from conda_limits(text)
        case "index" | "extra-index" | "find-links":
            yield from _index_limits(text)


def scan(root: Path, skip: Collection[str] = (), folders: Iterable[str] = ()) -> list[Need]:
    """Return one need for each limit: first those that break a build, then the versions that the project declares.

    `skip` holds project-relative paths of files that are not to be read. `folders` holds those of extensions that
    are built wherever they lie, as under third_party.
    """
    tree = Tree(root, skip)
    tops = ["", *(f"{folder.rstrip('/')}/" for folder in folders if folder not in ("", "."))]
    paths = [path for top in tops for path in tree.own_files(top)]
    needs = _needs_of_occurrences(survey(tree, paths, Stack(), _sets_a_limit))
    declared = [replace(need, declared=True) for need in declared_needs(tree)]
    return _merge_equal_needs([*needs, *_find_companion_needs(tree, paths), *declared])


def library_needs(root: Path) -> list[Need]:
    """Return the libraries whose headers some sources include and do not bring."""
    tree = Tree(root, warn=False)
    return _merge_equal_needs(
        _needs_of_occurrences(survey(tree, tree.own_files(), Stack(), lambda rule: bool(rule.package)))
    )


def _sets_a_limit(rule: Rule) -> bool:
    return rule.effect == "breaks" and (rule.subject is not None or rule.kind == "architectures")


def _needs_of_occurrences(found: Survey) -> list[Need]:
    needs: list[Need] = []
    floors: dict[object, Need] = {}
    for place in found.occurrences:
        rule = place.rule
        if rule.subject and place.systems and (rule.package or place.path not in found.left_over):
            need = _need(place.path, place.line, place.systems, rule.subject, place.why, rule.allowed, rule.package)
            if rule.kind == "architectures" and rule.allowed.low:
                key = (place.path, place.systems)
                floors[key] = max(floors.get(key, need), need, key=lambda floor: floor.allowed.low)
            else:
                needs.append(replace(need, liftable=bool(place.changes)))
    return [*needs, *floors.values()]


def _find_companion_needs(tree: Tree, paths: Iterable[str]) -> Iterator[Need]:
    """Find the first top-level import of torchvision, and of torchaudio."""
    missing = list(COMPANIONS)
    for path in paths:
        source = tree.read(path) if missing and path.endswith(".py") else None
        if not source or not any(name in source.text for name in missing):
            continue
        file = PythonFile(source)
        texts, top_level = file.texts or [], set(file.module.body if file.module else ())
        imports = {text.value.partition(".")[0]: text for text in reversed(texts) if text.node in top_level}
        for name in list(missing):
            if (text := imports.get(name)) and not getattr(text.node, "level", 0):
                missing.remove(name)
                yield _need(
                    path, text.line, EVERYWHERE, "package", "it is imported, and has to match torch", package=name
                )


def _need(
    path: str, line: int, systems: Systems, subject: Subject, why: str, allowed: Span = Span(), package: str = ""
) -> Need:
    return Need(
        subject=subject,
        allowed=allowed,
        package=package,
        linux_only=systems == LINUX,
        windows_only=systems == WINDOWS,
        why=why,
        path=path,
        line=line,
    )


def _merge_equal_needs(needs: Iterable[Need]) -> list[Need]:
    """Keep one need for each limit, on all its systems: the first that no edit lifts, or else the first."""
    chosen: dict[object, Need] = {}
    for need in needs:
        key = (need.subject, need.allowed, need.package)
        kept = chosen.setdefault(key, need)
        chosen[key] = replace(
            need if kept.liftable and not need.liftable and not need.declared else kept,
            linux_only=kept.linux_only and need.linux_only,
            windows_only=kept.windows_only and need.windows_only,
        )
    return list(chosen.values())


def _index_limits(url: str) -> Iterator[Limit]:
    if index := _INDEX.match(url):
        yield "cuda", _exactly(undotted(index[1])), f"an index of cu{index[1]} wheels"


def pip_limits(requirement: str) -> Iterator[Limit]:
    if wheel := _WHEEL.search(unquote(requirement)):
        name, spec = "torch", f"=={wheel[1]}"
    elif match := _PIP.match(requirement):
        name, spec = match[1].lower(), "".join(match[2].split())
    else:
        return
    if name == "torch":
        yield from _version_limits("torch", spec, name + spec)
    if tag := re.search(r"\+cu([0-9]{2,3})\b", spec, re.I):
        yield "cuda", _exactly(undotted(tag[1])), name + spec


def conda_limits(spec: str) -> Iterator[Limit]:
    match = _CONDA.fullmatch(spec.strip().lower())
    if not match or match[2] not in _CONDA_SUBJECTS:
        return
    channel, name, subject = match[1] or "", match[2], _CONDA_SUBJECTS[match[2]]
    # The build string follows the version after a space or an equals sign.
    rest = re.sub(r"\s*([,|])\s*|(?<=[<>=])\s+", r"\1", match[3])
    wanted, *build = re.split(r"(?<=[\w*])[= ]", rest, maxsplit=1)
    stated = name + ("" if wanted[:1] in "<>=~!" else " ") + wanted
    yield from _version_limits(subject, wanted, stated)
    if subject == "cuda" and not wanted and (label := re.search(r"label/cuda-([0-9.]+)", channel)):
        yield "cuda", _exactly(version(label[1])[:2]), f"{name} from the label cuda-{label[1]}"
    if subject == "torch" and (cuda := re.search(r"cuda([0-9]{1,2}\.[0-9]|[0-9]{3})", "".join(build))):
        yield "cuda", _exactly(undotted(cuda[1].replace(".", ""))), f"a {cuda[0]} build of {name}"


def _version_limits(subject: Subject, spec: str, stated: str) -> Iterator[Limit]:
    spans = [_parse_span(each) for each in spec.split("|") if each.strip()]
    if not spans:
        return
    low = min(each.low for each in spans)
    high = max((each.high for each in spans), key=_high_end_order)
    minor = Span(low[:2], high[:2])
    # Channels skip patch releases. Asking for the minor first keeps it where the very patch cannot be had.
    if minor != Span():
        yield subject, minor, stated
    if subject == "torch" and (len(high) > 2 or any(low[2:])):
        yield subject, Span(low, high), stated


def _marker_systems(marker: str, python: Version) -> Systems:
    """Return the systems on which an environment marker holds."""
    return frozenset(
        system for system, platform in _PLATFORMS.items() if marker_holds(marker, marker_environment(platform, python))
    )


def _parse_span(spec: str) -> Span:
    lows: list[Version] = [()]
    highs: list[Version] = [()]
    for sign, digits in split_clauses(spec):
        numbers = version(digits)[:3]
        if sign in ("", "=", "==", "===", ">=", "~=", "^", "~"):
            lows.append(numbers)
        elif sign == ">":
            padded = (*numbers, 0, 0)[:3]
            lows.append((*padded[:2], padded[2] + 1))
        if sign in ("", "=", "==", "===", "<="):
            highs.append(numbers)
        elif sign == "<":
            highs.append(_last_version_before(numbers))
        elif sign in ("~=", "^", "~"):
            highs.append(numbers[: {"~=": max(len(numbers) - 1, 1), "^": 1, "~": 2}[sign]])
    return Span(max(lows), min(highs, key=_high_end_order))


def _last_version_before(numbers: Version) -> Version:
    while numbers and numbers[-1] == 0:
        numbers = numbers[:-1]
    return (*numbers[:-1], numbers[-1] - 1) if numbers else (0,)


def _high_end_order(high: Version) -> tuple[float, ...]:
    """Return a key that sorts upper limits. A short one reaches further than any that begin with it."""
    return (*high, float("inf"))


def _exactly(numbers: Version) -> Span:
    return Span(numbers, numbers)
