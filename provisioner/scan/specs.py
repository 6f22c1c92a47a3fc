"""One requirement, in pip's, conda's or Poetry's spelling, as limits on torch, CUDA and Python."""

import re
from collections.abc import Iterator
from urllib.parse import unquote

from provisioner.rules.requirement_syntax import marker_environment, marker_holds, split_clauses
from provisioner.rules.stack import Subject
from provisioner.rules.versions import Span, Version, undotted, version
from provisioner.scan.source import Systems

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
LONGEST_REQUIREMENT = 1000


def index_limits(url: str) -> Iterator[Limit]:
    if index := _INDEX.match(url):
        yield "cuda", _only(undotted(index[1])), f"an index of cu{index[1]} wheels"


def pip_limits(requirement: str) -> Iterator[Limit]:
    if wheel := _WHEEL.search(unquote(requirement)):
        name, spec = "torch", f"=={wheel[1]}"
    elif match := _PIP.match(requirement):
        name, spec = match[1].lower(), "".join(match[2].split())
    else:
        return
    if name == "torch":
        yield from version_limits("torch", spec, name + spec)
    if tag := re.search(r"\+cu([0-9]{2,3})\b", spec, re.I):
        yield "cuda", _only(undotted(tag[1])), name + spec


def conda_limits(spec: str) -> Iterator[Limit]:
    match = _CONDA.fullmatch(spec.strip().lower())
    if not match or match[2] not in _CONDA_SUBJECTS:
        return
    channel, name, subject = match[1] or "", match[2], _CONDA_SUBJECTS[match[2]]
    # The build string follows the version after a space or an equals sign.
    rest = re.sub(r"\s*([,|])\s*|(?<=[<>=])\s+", r"\1", match[3])
    wanted, *build = re.split(r"(?<=[\w*])[= ]", rest, maxsplit=1)
    stated = name + ("" if wanted[:1] in "<>=~!" else " ") + wanted
    yield from version_limits(subject, wanted, stated)
    if subject == "cuda" and not wanted and (label := re.search(r"label/cuda-([0-9.]+)", channel)):
        yield "cuda", _only(version(label[1])[:2]), f"{name} from the label cuda-{label[1]}"
    if subject == "torch" and (cuda := re.search(r"cuda([0-9]{1,2}\.[0-9]|[0-9]{3})", "".join(build))):
        yield "cuda", _only(undotted(cuda[1].replace(".", ""))), f"a {cuda[0]} build of {name}"


def version_limits(subject: Subject, spec: str, stated: str) -> Iterator[Limit]:
    spans = [_span(each) for each in spec.split("|") if each.strip()]
    if not spans:
        return
    low = min(each.low for each in spans)
    high = max((each.high for each in spans), key=_ceiling)
    minor = Span(low[:2], high[:2])
    # Channels skip patch releases. Asking for the minor first keeps it where the very patch cannot be had.
    if minor != Span():
        yield subject, minor, stated
    if subject == "torch" and (len(high) > 2 or any(low[2:])):
        yield subject, Span(low, high), stated


def marker_systems(marker: str, python: Version) -> Systems:
    """Return the systems on which an environment marker holds."""
    return frozenset(
        system for system, platform in _PLATFORMS.items() if marker_holds(marker, marker_environment(platform, python))
    )


def _span(spec: str) -> Span:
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
            highs.append(_before(numbers))
        elif sign in ("~=", "^", "~"):
            highs.append(numbers[: {"~=": max(len(numbers) - 1, 1), "^": 1, "~": 2}[sign]])
    return Span(max(lows), min(highs, key=_ceiling))


def _before(numbers: Version) -> Version:
    while numbers and numbers[-1] == 0:
        numbers = numbers[:-1]
    return (*numbers[:-1], numbers[-1] - 1) if numbers else (0,)


def _ceiling(high: Version) -> tuple[float, ...]:
    """Orders high ends, where a short one reaches further than any that begin with it."""
    return (*high, float("inf"))


def _only(numbers: Version) -> Span:
    return Span(numbers, numbers)
