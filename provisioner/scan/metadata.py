"""The files in which a folder states its requirements."""

import configparser
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from packaging.utils import canonicalize_name

from provisioner import toml
from provisioner.rules.versions import dotted, version
from provisioner.scan.pip_file import COMPUTED, INVALID, MAX_LINES, Entry, Kind, PipFiles
from provisioner.scan.setup_script import setup_entries
from provisioner.scan.source import SourceFile, without_comments
from provisioner.scan.specs import LONGEST_REQUIREMENT
from provisioner.scan.tree import Tree

LISTS = ("environment.yml", "environment.yaml", "requirements.txt")
METADATA = ("pyproject.toml", "setup.cfg", "setup.py")


def read_folder(tree: Tree, folder: str = "", names: tuple[str, ...] = (*LISTS, *METADATA)) -> list[Entry]:
    """The files that pin most exactly come first."""
    files, entries = PipFiles(tree), []
    present = {name.lower(): name for name in sorted(tree.names_in(folder))}
    for name in names:
        path = posixpath.normpath(posixpath.join(folder, present.get(name, name)))
        if name not in present:
            continue
        if not (source := tree.read(path)):
            entries += [Entry(path, 1, "unread", tree.unread[path])] if path in tree.unread else []
            continue
        try:
            found = list(_entries(name, source, tree, files))
        except (toml.TOMLDecodeError, configparser.Error, RecursionError):
            found = [Entry(path, 1, "unread", INVALID)]
        if len(found) > MAX_LINES:
            found = [Entry(path, 1, "unread", f"it has more than {MAX_LINES} requirements")]
        entries += [
            entry
            if len(entry.text) <= LONGEST_REQUIREMENT
            else replace(entry, kind="unread", text=f"it is longer than {LONGEST_REQUIREMENT} characters")
            for entry in found
        ]
    return entries


def package_name(entries: Iterable[Entry]) -> str:
    """Return the canonical name that the entries give their package, or ""."""
    name = next((entry.text.strip() for entry in entries if entry.kind == "name"), "")
    return canonicalize_name(name) if re.fullmatch(r"[A-Za-z0-9][\w.-]*", name) else ""


def _entries(name: str, source: SourceFile, tree: Tree, files: PipFiles) -> Iterator[Entry]:
    if name == "requirements.txt":
        return files.file(source.path)
    if name == "setup.py":
        return setup_entries(source, tree, files)
    return {"pyproject.toml": _pyproject, "setup.cfg": _setup_cfg}.get(name, _environment)(source, files)


def _environment(source: SourceFile, files: PipFiles) -> Iterator[Entry]:
    import yaml  # Slow to import, and few folders need it.

    def items(node: yaml.Node | None, key: str) -> list[yaml.Node]:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        lists = (value.value for name, value in pairs if name.value == key and isinstance(value, yaml.SequenceNode))
        return next(lists, [])

    def scalars(nodes: list[yaml.Node]) -> list[tuple[int, str]]:
        return [(node.start_mark.line + 1, node.value) for node in nodes if isinstance(node, yaml.ScalarNode)]

    # Nodes, unlike loaded values, know their lines and do not expand aliases. YAML forbids the tabs that people type.
    try:
        document = yaml.compose(source.text.expandtabs(2).replace("\xa0", " "), yaml.SafeLoader)
    except yaml.YAMLError:
        yield Entry(source.path, 1, "unread", INVALID)
        return
    dependencies, lines = items(document, "dependencies"), source.text.split("\n")
    yield from (Entry(source.path, line, "channel", text) for line, text in scalars(items(document, "channels")))
    for key, _ in document.value if isinstance(document, yaml.MappingNode) else ():
        if key.value == "variables":
            yield Entry(
                source.path, key.start_mark.line + 1, "unread", "variables go in the manifest's [activation.env]"
            )
    for line, text in scalars(dependencies):
        selector = re.search(r"#\s*\[(win|linux|unix|osx)(?:64)?\]", "".join(lines[line - 1 : line]))
        system = {"win": "Windows", "osx": "Darwin"}.get(selector[1], "Linux") if selector else ""
        if text.strip():
            yield Entry(source.path, line, "conda", text + (f"; platform_system == '{system}'" if system else ""))
    for line, text in scalars(next(filter(None, (items(node, "pip") for node in dependencies)), [])):
        yield from files.line(source.path, line, text)


def _pyproject(source: SourceFile, files: PipFiles) -> Iterator[Entry]:
    document, lines = toml.loads(source.text), _Lines(source)

    def at(kind: type, *keys: str) -> Any:
        value: Any = document
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value if isinstance(value, kind) else kind()

    def listed(kind: Kind, texts: Any, extra: str = "") -> Iterator[Entry]:
        for text in texts if isinstance(texts, list) else []:
            if isinstance(text, str):
                name = re.split(r"[^\w.-]", text.strip())[0]
                moved = _moved(name, at(dict, "tool", "uv", "sources", name))
                yield Entry(source.path, lines.of(text.partition(";")[0]), kind, moved or text, extra)

    if name := at(str, "project", "name") or at(str, "tool", "poetry", "name"):
        yield Entry(source.path, lines.of(name), "name", name)
    if python := at(str, "project", "requires-python"):
        yield Entry(source.path, lines.of("requires-python"), "python", python)
    yield from listed("pip", at(list, "project", "dependencies"))
    for extra, texts in at(dict, "project", "optional-dependencies").items():
        yield from listed("pip", texts, extra)
    dynamic = ("tool", "setuptools", "dynamic", "dependencies", "file")
    for file in filter(None, [at(str, *dynamic), *at(list, *dynamic)]):
        yield from files.included(source.path, lines.of(str(file)), str(file))
    of_setuptools = at(str, "build-system", "build-backend").startswith("setuptools") or not at(dict, "build-system")
    if "dependencies" in at(list, "project", "dynamic") and not (of_setuptools or at(dict, "tool", "poetry")):
        yield Entry(source.path, lines.of("dynamic"), "unread", COMPUTED)
    yield from listed("build", at(list, "build-system", "requires"))
    for name, wanted in at(dict, "tool", "poetry", "dependencies").items():
        key = re.search(rf"(?m)^[ \t]*{re.escape(name)}[ \t]*=", source.text)
        line = source.line_at(key.start() if key else 0)
        for choice in wanted if isinstance(wanted, list) else [wanted]:
            table = choice if isinstance(choice, dict) else {"version": choice}
            if name == "python":
                yield Entry(source.path, line, "python", str(table.get("version", "")))
            elif not table.get("optional") and isinstance(table.get("version", ""), str):
                yield Entry(source.path, line, "pip", _moved(name, table) or _from_poetry(name, table))


def _moved(name: str, table: dict[str, Any]) -> str:
    """A requirement that uv's or Poetry's table takes from elsewhere than the index, as pip would write it."""
    if "git" in table:
        revision = next((f"@{table[key]}" for key in ("rev", "tag", "branch") if key in table), "")
        below = f"#subdirectory={table['subdirectory']}" if "subdirectory" in table else ""
        return f"{name} @ git+{str(table['git']).removeprefix('git+')}{revision}{below}"
    return f"{name} @ {table['url']}" if "url" in table else f"./{table['path']}" if "path" in table else ""


def _from_poetry(name: str, table: dict[str, Any]) -> str:
    def clause(text: str) -> str:
        numbers = version(text.lstrip("^~ "))
        if text[:1] in ("^", "~") and text[:2] != "~=" and numbers:
            first_change = next((at for at, number in enumerate(numbers) if number), len(numbers) - 1)
            at = first_change if text[0] == "^" else min(1, len(numbers) - 1)
            return f">={text.lstrip('^~ ')},<{dotted((*numbers[:at], numbers[at] + 1))}"
        return "" if text == "*" else f"=={text}" if text[:1].isdigit() else text

    limits = ",".join(filter(None, (clause(text.strip()) for text in table.get("version", "").split(","))))
    extras = f"[{','.join(map(str, table['extras']))}]" if isinstance(table.get("extras"), list) else ""
    return name + extras + limits + (f"; {table['markers']}" if "markers" in table else "")


def _setup_cfg(source: SourceFile, files: PipFiles) -> Iterator[Entry]:
    parser = configparser.ConfigParser(interpolation=None, strict=False, inline_comment_prefixes=("#",))
    parser.read_string(source.text)
    lines = _Lines(source)

    def listed(kind: Kind, value: str, extra: str = "") -> Iterator[Entry]:
        if value.startswith("file:"):
            for file in [] if extra else value.removeprefix("file:").split(","):
                yield from files.included(source.path, lines.of(file), file.strip(), kind)
            return
        # setuptools splits a value that is on one line at its semicolons.
        for text in value.splitlines() if "\n" in value or re.search("['\"]", value) else value.split(";"):
            if text.strip():
                yield Entry(source.path, lines.of(text.strip()), kind, text.strip(), extra)

    if name := parser.get("metadata", "name", fallback=""):
        yield Entry(source.path, lines.of(name), "name", name)
    if python := parser.get("options", "python_requires", fallback=""):
        yield Entry(source.path, lines.of("python_requires"), "python", python)
    yield from listed("pip", parser.get("options", "install_requires", fallback=""))
    yield from listed("build", parser.get("options", "setup_requires", fallback=""))
    for extra, value in parser.items("options.extras_require") if parser.has_section("options.extras_require") else ():
        yield from listed("pip", value, extra)


class _Lines:
    """Finds the line that holds some words, outside comments."""

    def __init__(self, source: SourceFile) -> None:
        self._text = without_comments(source.text)

    def of(self, words: str) -> int:
        return self._text.count("\n", 0, max(self._text.find(words), 0)) + 1
