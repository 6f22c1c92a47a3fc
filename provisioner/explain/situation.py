"""Read from a log what the user was doing: the system, the Python, the versions and the package."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from packaging.utils import canonicalize_name

from provisioner.explain.log import Log, densify
from provisioner.explain.signatures import NEAR, pattern, reading_rules
from provisioner.redact import printable
from provisioner.rules.known_packages import KnownPackage, known_packages
from provisioner.rules.stack import Gpu, Stack
from provisioner.rules.versions import Version, dotted, undotted, version

_NVCC = re.compile(r"(?:[A-Za-z]:[\\/][^:\"'<>|]{0,200}|(?<![^\s'\"])/[\w./+@-]{0,200})$")
Step = Literal["build", "jit", "import", "install"]
_OUTER_STEPS: tuple[Step, ...] = ("jit", "build")

# Only what is safe inside double quotes in every shell gets into a command. A Windows path may hold spaces.
_NAME = r"[\w.+@~()-]"
_PATH = re.compile(
    rf"(?:(?:\b|(?<=-[IL]))[A-Za-z]:(?:[\\/]+{_NAME}+(?: (?!-\S){_NAME}+){{0,4}}){{1,30}}"
    rf"""|(?:(?<![^\s'"=:(\[])~?|(?<=-[IL])|(?<=-isystem))(?:/+{_NAME}+){{1,30}})$"""
)
_PACKAGES = re.compile(r"[\\/]{1,2}(?:[Ll]ib|lib(?:64)?/(python3\.\d{1,2}t?))[\\/]{1,2}(?:site|dist)-packages\b")
_TOP_LEVEL = re.compile(r"-packages[\\/]{1,2}([A-Za-z]\w{1,60})")
_EMBEDDED_FOLDER = re.compile(r"(?i)\bpython_embedd?ed(?=[\\/>])")
_EXECUTABLE = re.compile(r"[\\/]{1,2}python\.exe|/bin/python[\d.]{0,4}\b")
_UV_ENVIRONMENT = re.compile(r"Using Python [\d.]{3,9} environment at:? (\w[\w./\\:-]{0,200}|[./][\w./\\:-]{1,200})\s")
_THROW_AWAY = re.compile(r"build-env-|builds-v\d|[\\/]\.tmp\w{4}")
_TEMPORARY = re.compile(r"pip-(?:install|req-build|wheel|build)-|[\\/](?:sdists|git)-v\d|-packages[\\/]")
_EMBEDDED = re.compile(r"(?i)python_?embedd?ed|embedded_python|-embed-|[\\/]system[\\/]python\b|[\\/]blender")
_FAILED = re.compile(
    r"(?:Failed (?:building (?:wheel|editable) for|to (?:download and )?build:?) [`']?"
    r"|Building (?:wheel|editable) for (?=\S+ \S+ (?:\.\.\. )?error)|/pip-install-\w+/(?=[\w.-]+?(?:_[0-9a-f]+)?/))"
    r"(?!installable\b|wheels?\b|editable\b)([A-Za-z][\w.-]{1,60}?)(?:_[0-9a-f]{2}|_[0-9a-f]{4}|_[0-9a-f]{32})?(?![\w.-])"
)
_SOURCE = re.compile(
    r"(?m)\b(?:(?:Collecting |build `|pip3? install (?:-\S+ ){0,5}[\"']?)(?:[\w.-]+ ?@ ?)?"
    r"(?P<url>git\+https?://[\w.:/-]+(?:@[\w./-]+)?(?:#[\w=/.-]+)?)(?=[\s`\"'])"
    r"|(?:Collecting |build `(?=[\w.-]+==))(?P<requirement>[A-Za-z][\w.-]*(?:==[\w.+]+)?)"
    r"|(?:Processing |(?:Obtaining (?:[\w.-]+ from )?|build `[\w.-]+ @ )file://(?:/(?=[A-Za-z]:))?)"
    r"(?P<folder>(?:[A-Za-z]:|\.{1,2})?[\\/][\w.+@~/\\ -]{1,200}?)(?= \(|`|\s*$))"
)
_PROJECT_FILE = re.compile(r"[\\/]{1,2}(?:setup\.py\b|build[\\/]{1,2}temp\.)")
_WHEEL = re.compile(r"([A-Za-z]\w{1,60})-\d[\w.+%!]{0,80}(?:-[\w.]{1,80}){3,4}\.whl")
_MODULE = re.compile(
    r"(?:No module named|while importing|name '\w+' from|NameError: name(?= '(?:tcnn|MSDA)')) ['\"]?([A-Za-z]\w{1,60})"
)
_SCRIPT = re.compile(
    r"\bpython[\d.]{0,4}(?:\.exe)?(?: -[su]){0,2} (\S{1,200}\.py)\b"
    r"|most recent call last\):\s+File \"([^\n\"]{1,200}\.py)\""
)
_IMPORTING = re.compile(r"-packages[\\/]+((?:[A-Za-z_]\w*[\\/]+){0,9}[A-Za-z_]\w*)\.py\", line \d+, in <module>")
_NOT_THERE = re.compile(r"No module named '([A-Za-z_][\w.]*)'")
# pip indents what setup.py prints.
_BY_HAND = re.compile(r"(?m)^running (?:install|develop|build\w*|bdist_\w+)\s*$|python\S* setup\.py ")
_BY_PIP = re.compile(r"end of output|lines of output|pip-req-build-|subprocess-exited-with-error")
_IN_TREE = re.compile(r"Error: (?![^\n]*-packages)[./][^\n]{1,300}\.so: ")
_SAFE = re.compile(r"(?!-)[\w.+@~()/\\:#= -]+")


def facts_near(log: Log, offset: int, names: Iterable[str] = ()) -> dict[str, str]:
    """Read each fact from the closest place that states it, since a log may hold several builds."""
    facts = {}
    for name in names or reading_rules()["facts"]:
        sources = reading_rules()["facts"][name]
        match = next(filter(None, (_find_closest(log, offset, source) for source in sources)), None)
        if match and name == "nvcc":
            if folder := _NVCC.search(log.line(match.start()).before[-220:]):
                facts[name] = (folder[0] + "".join(log.spelling(*match.span()).split())).replace("\\\\", "\\")
        elif match:
            facts[name] = ".".join(part.decode() for part in match.groups(b"") if part) or "yes"
    return facts


def stack_of(facts: Mapping[str, str]) -> Stack:
    def read(name: str) -> Version:
        return version(facts.get(name, ""))

    cl, capability = read("cl"), read("capability")
    return Stack(
        platform="win-64" if "windows" in facts else "linux-64",
        cuda=read("cuda"),
        torch=read("torch"),
        torch_cuda=read("torch_cuda"),
        torch_cpu_only="torch_cpu" in facts and "torch_cuda" not in facts,
        python=read("python"),
        gcc=read("gcc"),
        # cl 19.40 belongs to toolset 14.40.
        msvc=read("msvc") or ((14, cl[1]) if cl else ()),
        gpus=(Gpu(capability=capability),) if capability else (),
    )


def with_dots(values: Mapping[str, str]) -> dict[str, str]:
    """Add the capability, such as 8.9, to captured values that name an architecture such as compute_89."""
    return {**values, "capability": dotted(undotted(values["sm"]))} if "sm" in values else dict(values)


def _find_closest(log: Log, offset: int, source: str) -> re.Match[bytes] | None:
    regex = pattern(source)
    nearby = regex.finditer(log.dense, max(offset - NEAR, 0), offset + NEAR)
    return min(nearby, key=lambda match: abs(match.start() - offset), default=None) or regex.search(log.dense, 0, NEAR)


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    """What is known of the place where the advice will be followed."""

    python: str = ""
    has_package: bool | None = None
    """Whether the current folder has one, if that is known."""
    exists: Callable[[str], bool] = lambda path: True
    """Tells whether a package's folder, or a script, is there."""


NOWHERE = Surroundings()


@dataclass(frozen=True, kw_only=True)
class Situation:
    step: Step
    traits: frozenset[str]
    """The step, and those of reading.toml's [traits] that hold. A fix may have a wording for each."""
    python: str = ""
    """The executable or, where the log does not tell that, the environment's folder."""
    package: str = ""
    target: str = ""
    """What `provision build` would be given; empty where the log does not tell, or a build is no answer."""
    script: str = ""
    entry: str = ""
    """The module or script whose import would show the fault again."""
    force_build: str = ""
    """The variable that stops the package's setup.py from fetching a wheel."""

    @property
    def pip(self) -> str:
        runnable = re.search(r"python[\d.]*t?(?:\.exe)?$", self.python)
        if "uv" in self.traits:
            return "uv pip"
        return f"{quoted(self.python)} -m pip" if runnable else "pip"


def quoted(word: str) -> str:
    """Quote a word so that sh, cmd and PowerShell all read it. The log may come from another system."""
    return f'"{word}"' if re.search(r"[ ()#]|^@", word) else word


def situation_at(log: Log, offset: int, here: Surroundings) -> Situation:
    """Work out what the user was running when the fault at an offset happened."""
    before, after = log.text_around(offset)
    line, _, later = after.partition("\n")
    text, until = f"{before}{line}\n{later}", before + line
    dense, recent = densify(text), densify(until[-4000:])
    traits = {name for name, sign in reading_rules()["traits"].items() if pattern(sign).search(dense)}
    step = _find_step(recent, dense, traits)
    python = here.python or next(_find_pythons(text), "")
    name, target = _find_built_package(until, later) if step == "build" else _find_failing_package(step, until)
    known = _look_up(name)
    package = name.replace("_", "-") if step in ("build", "install") else ""
    if known and not known.prebuilt:
        package = known.name
        target = target or known.built_from or known.name
    elif step == "build" and (not name or "pip-req-build-" in text):
        may_be_here = not _BY_PIP.search(text) if here.has_package is None else here.has_package
        target = target or ("." if may_be_here or _BY_HAND.search(until) else "")
    if re.match(r"[./~]|[A-Za-z]:", target) and not here.exists(target):
        target = ""
    # `fix` sees where an installed package came from, and whether it needs a build at all.
    if here.python and step == "import" and not (known and known.is_special):
        target = ""
    traits |= {step, "windows" if "windows" in traits else "linux"}
    traits |= {"embedded"} if _EMBEDDED.search(python) else set()
    traits |= {"folder"} if step in ("build", "import") and re.match(r"[./~]|[A-Za-z]:", target) else set()
    # A warning may come before its traceback.
    paths = map("".join, _SCRIPT.findall(text if step == "import" else until))
    scripts = (path for path in paths if not re.search(r"-packages|[Ll]ib[\\/]|setup\.py", path))
    script = _if_safe_in_command(next(scripts, ""))
    return Situation(
        step=step,
        traits=frozenset(traits),
        python=here.python or _if_safe_in_command(python),
        package=package,
        target=_if_safe_in_command(target),
        script=script,
        entry=(script if here.python and here.exists(script) else "") or _find_entry(until) or _find_entry(text),
        force_build=known.force_build if known else "",
    )


def _if_safe_in_command(word: str) -> str:
    word = re.sub(r"\\+", r"\\", word)
    return word if _SAFE.fullmatch(word) and printable(word) == word else ""


def _find_entry(until: str) -> str:
    """Name the first installed module that the last traceback was importing, or else the one that it missed."""
    traceback = until[-8000:].rpartition("Traceback (most recent")[2]
    paths = (path.removesuffix("__init__") for path in _IMPORTING.findall(traceback))
    names = [*(".".join(re.findall(r"\w+", path)) for path in paths), *_NOT_THERE.findall(traceback)[-1:]]
    return next(iter(names), "")


def _find_step(recent: bytes, dense: bytes, traits: set[str]) -> Step:
    """Find the step that failed. Signs just before the fault count first: a log may hold an install and a run."""
    for text in (recent, dense):
        found = [
            (last.start(), step)
            for step, sign in reading_rules()["steps"].items()
            if (last := max(pattern(sign).finditer(text), key=re.Match.start, default=None))
        ]
        if found:
            step: Step = max(found)[1]
            # An import may be setup.py's, or the last act of a just-in-time build.
            within = (name for name in _OUTER_STEPS if pattern(reading_rules()["within"][name]).search(text))
            return next(within, step) if step == "import" else step
    if "installed_sources" in traits:
        return "jit"
    return "import" if pattern(reading_rules()["within"]["python"]).search(recent) else "build"


def _path_before(text: str, end: int) -> str:
    found = _PATH.search(text, max(end - 300, text.rfind("\n", 0, end) + 1), end)
    return found[0] if found else ""


def _find_pythons(text: str) -> Iterator[str]:
    """Yield Pythons, the likeliest first: the environment that has torch, any environment, then one that was run."""
    places = list(_PACKAGES.finditer(text))[-200:]
    places.sort(key=lambda place: bool(re.match(r"[\\/]+torch\b", text[place.end() : place.end() + 9])))
    for place in reversed(places):
        root = _path_before(text, place.start())
        if root and not _THROW_AWAY.search(root):
            yield _python_in(root, place[1])
    folders = list(_EMBEDDED_FOLDER.finditer(text))[:50]
    yield from (_python_in(root, None) for folder in folders if (root := _path_before(text, folder.end())))
    yield from (rf"{folder[0]}\python.exe" for folder in folders)
    for run in list(_EXECUTABLE.finditer(text))[:50]:
        root = _path_before(text, run.start())
        if root and not _THROW_AWAY.search(root):
            yield root + run[0]
    yield from _UV_ENVIRONMENT.findall(text)


def _python_in(root: str, versioned: str | None) -> str:
    if versioned:
        return versioned if re.fullmatch(r"/usr(?:/local)?|.*/\.local", root) else f"{root}/bin/python"
    root = re.sub(r"[\\/]+", r"\\", root)
    if re.search(r"(?i)venv[\w.-]*$", root):
        return rf"{root}\Scripts\python.exe"
    whole = _EMBEDDED.search(root) or re.search(r"(?i)conda|mamba|forge|\\envs\\|\\python\d*$", root)
    return rf"{root}\python.exe" if whole else root


def _find_built_package(until: str, later: str) -> tuple[str, str]:
    """Return the package whose build failed, and its folder, URL or requirement."""
    text = f"{until}\n{later}"
    names = _FAILED.findall(until.replace("\\", "/"))[-1:] or _FAILED.findall(later.replace("\\", "/"))[:1]
    name = names[0] if names else ""
    sources = [found for found in _SOURCE.finditer(until) if not found[0].endswith((".whl", ".egg", ".gz"))]
    own = [found for found in sources if name and _folded(name) in _folded(found[0])]
    own = [found for found in own if not found["requirement"] or _folded(found["requirement"]) == _folded(name)]
    places = [found for found in sources if not found["requirement"]]
    if chosen := own or (places if len(places) == 1 else []) or ([] if name else sources):
        source = chosen[-1]
        return name or (source["requirement"] or "").partition("=")[0], source[source.lastgroup or 0].removesuffix("/.")
    folders = (_path_before(text, found.start()) for found in list(_PROJECT_FILE.finditer(text))[:20])
    if folder := next((folder for folder in folders if folder and not _TEMPORARY.search(f"{folder}/")), ""):
        return name, folder
    known = _look_up(name)
    from_index = not known or known.built_from in ("", known.name)
    if from_index and re.search(r"pip-install-|[\\/]sdists-v\d", text):
        return name, name.replace("_", "-")
    return name, "." if re.search(r"[Bb]uilding editable|pip3? install (?:-\S+ )*\.", text) else ""


def _find_failing_package(step: Step, until: str) -> tuple[str, str]:
    """Find the package of the refused wheel, or of the last frame or binary that is not torch's or Python's."""
    if step == "install":
        return next(iter(_WHEEL.findall(until[-1000:])[-1:]), ""), ""
    traceback = until[-4000:].rpartition("Traceback (most recent")[2]
    modules = [name for name in _MODULE.findall(traceback)[-1:] if name not in reading_rules()["not_extensions"]]
    names = [name for name in _TOP_LEVEL.findall(traceback) if name not in reading_rules()["not_extensions"]]
    if modules and (_look_up(modules[0]) or not names):
        return modules[0], ""
    listed = [package.name for package in known_packages() if package.built_from]
    listed += [next(iter(package.modules), package.name) for package in known_packages() if package.prebuilt]
    mentioned = (name for name in listed if re.search(rf"\b{name}(?![a-z])", traceback[-500:].lower()))
    name = names[-1] if names else next(mentioned, "")
    # A binary outside site-packages was built in a clone, which may have been edited.
    if _IN_TREE.search(traceback) or (not name and "name '_C' is not" in traceback):
        return "", "."
    return name if _look_up(name) else re.sub(r"(?:_\d)?_(?:cuda|C|ext|kernels?)$", "", name), ""


def _folded(text: str) -> str:
    return re.sub(r"[-_.]|==.*", "", text.lower())


def _look_up(name: str) -> KnownPackage | None:
    """Find the package that a log names, if we know how it is installed."""
    for package in known_packages():
        # Separators count: torch-sparse and torchsparse are two packages.
        spellings = map(canonicalize_name, [package.name, *package.modules, *package.other_names])
        if (package.built_from or package.prebuilt) and canonicalize_name(name) in spellings:
            return package
    provider = known_packages().providing(name.replace("-", "_"))
    return provider if provider and not provider.on_index else None
