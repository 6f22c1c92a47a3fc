"""Read and write [tool.provision], the stored request, with its extensions."""

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from difflib import get_close_matches
from functools import cached_property, reduce
from operator import getitem
from typing import Any, get_args

import tomlkit
from packaging.utils import canonicalize_name
from tomlkit.items import Array

from provisioner import toml
from provisioner.errors import BadInput
from provisioner.pixi.text import DEFAULT_STACK
from provisioner.project.project import subtable
from provisioner.project.stacks import OWN_KEYS, overlay
from provisioner.redact import redact
from provisioner.repairs import Action, RecordedRepair
from provisioner.resolve import request as asked
from provisioner.resolve.request import Request
from provisioner.rules.known_packages import KnownPackages, check_row, known_packages
from provisioner.rules.requirement_syntax import parse_requirement
from provisioner.rules.versions import Version, dotted, driver_text
from provisioner.sources.extension import Archive, Extension, Folder, Git

MAX_EXTENSIONS = 200
MAX_REPAIRS = 500
_EXTENSION_TYPES: dict[str, type] = {
    **dict.fromkeys(("name", "path", "git", "rev", "subdirectory", "archive", "sha256"), str),
    **dict.fromkeys(("editable", "wheel"), bool),
    "settings": list,
    "variables": dict,
    "patches": list,
    "platforms": list,
}
_BELONGS_TO = {"rev": "git", "subdirectory": "git", "sha256": "archive", "wheel": "archive"}
FORMAT = 3
"""The newest. A project is written in the oldest format that has all its keys, so that earlier releases read it."""
EXPORTS = ("conda", "docker", "devcontainer", "apptainer", "github")
_TYPES: dict[str, type] = {
    "format": int,
    **dict.fromkeys(("cuda", "torch", "python", "gcc", "toolkit", "torch-from", "driver"), str),
    **dict.fromkeys(("platforms", "gpus", "with", "channels", "exports", "sources", "extensions"), list),
    **dict.fromkeys(("scan", "ccache", "port", "requirements"), bool),
    "glibc": str,
    **dict.fromkeys(("cuda-packages", "compile", "find-links", "entry-points", "repairs"), list),
    "instructions": bool,
    "packages": dict,
}
_EXAMPLES = {
    int: "1",
    str: '"12.9", in quotes',
    list: '["a", "b"], a list of quoted values',
    dict: '{ NAME = "value" }',
    bool: "true or false",
}
KEYS = tuple(_TYPES)


@dataclass(frozen=True, kw_only=True)
class Settings:
    request: Request
    exports: tuple[str, ...] = ()
    """Those that were asked for. conda's files are always written."""
    port: bool = False
    """Whether extensions are built from ported copies."""
    requirements: bool = False
    """Whether the repository's own requirement files are locked."""
    sources: tuple[str, ...] = ()
    """The indexes and URLs that those files name, and that the user has agreed to."""
    extensions: tuple[Extension, ...] = ()
    cuda_packages: tuple[str, ...] = ()
    """Requirements of the user's own on known packages. Each change of stack fits them again."""
    compile: tuple[str, ...] = ()
    """The packages that are compiled even where a prebuilt one fits. "*" stands for all."""
    find_links: tuple[str, ...] = ()
    packages: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The project's own rows of the catalogue."""
    glibc: Version = ()
    """Where a locked wheel needs a newer one than pixi assumes."""
    instructions: bool = False
    """Whether requirements are also read from READMEs, install scripts and subfolders."""
    entry_points: tuple[str, ...] = ()
    """The scripts and modules that have to import."""
    repairs: tuple[RecordedRepair, ...] = ()

    @property
    def own_requirements(self) -> list[tuple[str, str]]:
        """The requirements in [tool.provision], each with any reason that is recorded for it."""
        repaired = [(each.target, each.why) for each in self.repairs if each.action in ("add", "hold")]
        return [*((text, "") for text in self.cuda_packages), *repaired]

    def targets(self, action: Action) -> list[str]:
        return [repair.target for repair in self.repairs if repair.action == action]

    @cached_property
    def known(self) -> KnownPackages:
        return KnownPackages(self.packages) if self.packages else known_packages()

    def compiles(self, name: str) -> bool:
        return not {"*", name}.isdisjoint(self.compile)

    def extensions_for(self, platform: str) -> tuple[Extension, ...]:
        return tuple(extension for extension in self.extensions if platform in (extension.platforms or [platform]))

    @property
    def extension_folders(self) -> list[str]:
        return [extension.source.path for extension in self.extensions if isinstance(extension.source, Folder)]


def read_settings(table: Mapping[str, Any]) -> Settings:
    _check_shape(table)

    def version(key: str, parse: Callable[[str], Version]) -> Version:
        return parse(table[key]) if key in table else ()

    try:
        request = Request(
            cuda=version("cuda", asked.parse_cuda),
            torch=version("torch", asked.parse_torch),
            python=version("python", asked.parse_python),
            gcc=version("gcc", asked.parse_gcc),
            driver=version("driver", asked.parse_driver),
            toolkit=_one_of(table["toolkit"], asked.SOURCES) if "toolkit" in table else "",
            torch_from=asked.parse_torch_from(table["torch-from"]) if "torch-from" in table else "",
            platforms=asked.parse_each(table.get("platforms", ()), asked.parse_platform),
            gpus=asked.parse_gpus(table.get("gpus", ())),
            packages=asked.parse_each(table.get("with", ()), asked.parse_package),
            channels=asked.parse_each(table.get("channels", ()), asked.parse_channel),
            scan=table.get("scan", True),
            ccache=table.get("ccache", True),
        )
        for name, row in table.get("packages", {}).items():
            check_row(name, row)
        rows = table.get("packages", {}).values()
        urls = [*(row.get("git", "") for row in rows), *(page["url"] for row in rows for page in row.get("pages", ()))]
        for url in (*table.get("sources", ()), *table.get("find-links", ()), *urls):
            refuse_credential(url)
        return Settings(
            request=request,
            exports=tuple(_one_of(name, EXPORTS) for name in table.get("exports", ())),
            port=table.get("port", False),
            requirements=table.get("requirements", False),
            sources=tuple(table.get("sources", ())),
            extensions=read_extensions(table.get("extensions", ())),
            cuda_packages=asked.parse_each(table.get("cuda-packages", ()), _requirement),
            compile=asked.parse_each(table.get("compile", ()), canonicalize_name),
            find_links=asked.parse_each(table.get("find-links", ()), asked.parse_package),
            packages=table.get("packages", {}),
            glibc=version("glibc", _glibc),
            instructions=table.get("instructions", False),
            entry_points=asked.parse_each(table.get("entry-points", ()), parse_entry_point),
            repairs=_repairs(table.get("repairs", ())),
        )
    except BadInput as error:
        first = error.findings[0]
        # A fix that names a flag is for the command line.
        fix = "" if first.fix.startswith("--") else first.fix
        raise BadInput(
            f"in [tool.provision], {first.summary}", cause=first.cause, evidence=first.evidence, fix=fix
        ) from None


def settings_table(settings: Settings) -> dict[str, Any]:
    """Return the keys to store: those that differ from their defaults."""
    request = settings.request
    format_2 = {
        "torch-from": "" if request.torch_from == "conda" else request.torch_from,
        "port": settings.port,
        "requirements": settings.requirements,
        "sources": list(settings.sources),
        "extensions": list(map(extension_table, settings.extensions)),
    }
    format_3 = {
        "driver": driver_text(request.driver),
        "glibc": dotted(settings.glibc),
        "cuda-packages": list(settings.cuda_packages),
        "compile": list(settings.compile),
        "find-links": list(settings.find_links),
        "instructions": settings.instructions,
        "entry-points": list(settings.entry_points),
        "repairs": [{key: value for key, value in asdict(repair).items() if value} for repair in settings.repairs],
        "packages": dict(settings.packages),
    }
    words = {*settings.exports, *(key for each in settings.extensions for key in extension_table(each))}
    is_format_3 = any(format_3.values()) or bool(words & {"platforms", "wheel", "devcontainer", "apptainer"})
    table = {
        "format": 3 if is_format_3 else 2 if any(format_2.values()) else 1,
        "cuda": dotted(request.cuda),
        "torch": dotted(request.torch),
        "python": dotted(request.python),
        "gcc": dotted(request.gcc),
        "toolkit": request.toolkit,
        "platforms": list(request.platforms),
        "gpus": list(dict.fromkeys(map(asked.gpu_text, request.gpus))),
        "with": list(request.packages),
        "channels": list(request.channels),
        "exports": list(settings.exports),
    }
    switches = {"scan": request.scan, "ccache": request.ccache}
    switched_off = {key: on for key, on in switches.items() if not on}
    return (
        {key: value for key, value in table.items() if value}
        | switched_off
        | {key: value for key, value in (format_2 | format_3).items() if value}
    )


def read_extensions(entries: Sequence[Any]) -> tuple[Extension, ...]:
    if len(entries) > MAX_EXTENSIONS:
        raise BadInput(f"there are {len(entries)} extensions; the limit is {MAX_EXTENSIONS}")
    extensions = tuple(map(_extension, entries))
    names = [canonicalize_name(extension.name) for extension in extensions if extension.name]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise BadInput(f"two extensions are named {twice}", evidence="an environment holds one package of a name")
    return extensions


def extension_table(extension: Extension) -> dict[str, Any]:
    """Return the keys that differ from their defaults."""
    source = extension.source
    if isinstance(source, Folder):
        where = {"path": source.path}
    elif isinstance(source, Git):
        where = {"git": source.url, "rev": source.revision, "subdirectory": source.subdirectory}
    else:
        where = {"archive": source.requirement, "sha256": source.sha256}
    table = {
        "name": extension.name,
        **where,
        "settings": list(extension.settings),
        "variables": dict(extension.variables),
        "patches": list(extension.patches),
        "platforms": list(extension.platforms),
    }
    switches = {"wheel": True} if isinstance(source, Archive) and source.is_wheel else {}
    switches |= {} if extension.editable else {"editable": False}
    return {key: value for key, value in table.items() if value} | switches


def refuse_credential(url: str) -> None:
    if redact(url) != url and not re.match(r"(git\+)?ssh://[^/:@]+@", url):
        raise BadInput(
            f"a URL holds a credential: {redact(url)}",
            cause="credential-in-url",
            evidence="it would be written to the manifest, which is committed",
            fix="take it out of the URL, and keep it in git's credential helper or in .netrc",
        )


def _extension(entry: Any) -> Extension:
    _check_extension_shape(entry)
    source: Folder | Git | Archive
    if "path" in entry:
        source = Folder(_relative_path(entry["path"]))
    elif "git" in entry:
        refuse_credential(entry["git"])
        if entry["git"].startswith("-") or entry.get("rev", "").startswith("-"):
            raise BadInput(f"{entry['git']!r} at {entry.get('rev', '')!r} is not a git URL and a revision")
        below = _relative_path(entry.get("subdirectory", ""))
        source = Git(entry["git"].removeprefix("git+"), entry.get("rev", ""), "" if below == "." else below)
    else:
        refuse_credential(entry["archive"])
        if not re.fullmatch(r"(?:https?|file)://\S+|[A-Za-z0-9][\w.\- <>=!~,*+\[\]]*", entry["archive"]):
            raise BadInput(f"{redact(entry['archive'])!r} is not an archive", evidence='write it like "NAME==1.2"')
        source = Archive(entry["archive"], entry.get("sha256", "").lower(), entry.get("wheel", False))
    if bad := next((setting for setting in entry.get("settings", ()) if "=" not in setting), None):
        raise BadInput(f"the setting {bad!r} is not KEY=VALUE")
    if bad := next((name for name in entry.get("variables", ()) if not re.fullmatch(r"[A-Za-z_]\w*", name)), None):
        raise BadInput(f"{bad!r} is not the name of a variable")
    return Extension(
        name=entry.get("name", ""),
        source=source,
        editable=entry.get("editable", True),
        settings=tuple(entry.get("settings", ())),
        variables=dict(entry.get("variables", {})),
        patches=tuple(map(_relative_path, entry.get("patches", ()))),
        platforms=asked.parse_each(entry.get("platforms", ()), asked.parse_platform),
    )


def _check_extension_shape(entry: Any) -> None:
    if not isinstance(entry, Mapping) or sum(key in entry for key in ("path", "git", "archive")) != 1:
        raise BadInput(
            f"an extension needs one of path, git and archive: {redact(repr(entry))[:200]}",
            evidence='write it like { name = "ops", path = "models/ops" }',
        )
    _check_keys(entry, _EXTENSION_TYPES, "an extension", "an extension's")
    for key, value in entry.items():
        if any("\0" in text for text in (value, *_items(value)) if isinstance(text, str)):
            raise BadInput(f"an extension's {key} holds a control character")
        if _BELONGS_TO.get(key, key) not in entry:
            raise BadInput(f"an extension has {key}, which goes only with {_BELONGS_TO[key]}")


def parse_entry_point(text: str) -> str:
    """Read a script's path in the project, or a module's dotted name."""
    plain = _relative_path(asked.parse_package(text))
    if not (plain.endswith(".py") or re.fullmatch(r"[A-Za-z_]\w*(?:\.\w+)*", plain)):
        raise BadInput(f"{text!r} is neither a .py file nor a module's name")
    return plain


def _repairs(entries: Sequence[Any]) -> tuple[RecordedRepair, ...]:
    if len(entries) > MAX_REPAIRS:
        raise BadInput(f"there are {len(entries)} repairs; the limit is {MAX_REPAIRS}")
    for entry in entries:
        if not isinstance(entry, Mapping) or not entry.get("target") or entry.get("action") not in get_args(Action):
            raise BadInput(
                f"a repair needs a target and an action, one of {', '.join(get_args(Action))}",
                evidence='write it like { action = "hold", target = "protobuf<3.21" }',
            )
        _check_keys(entry, dict.fromkeys(("action", "target", "why"), str), "a repair", "a repair's")
        refuse_credential(entry["target"])
    return tuple(RecordedRepair(**entry) for entry in entries)


def _requirement(text: str) -> str:
    if not (requirement := parse_requirement(text)) or requirement.url:
        raise BadInput(
            f"{redact(text)!r} is not a requirement", evidence='write it like "xformers" or "flash-attn<2.8"'
        )
    return text


def _glibc(text: str) -> Version:
    if not re.fullmatch(r"2\.[0-9]{1,2}", text):
        raise BadInput(f"{text!r} is not a version of glibc", evidence='write it like "2.35"')
    return tuple(map(int, text.split(".")))


def _relative_path(path: str) -> str:
    plain = posixpath.normpath(path.replace("\\", "/"))
    if re.match(r"/|\.\.(/|$)|[A-Za-z]:", plain):
        raise BadInput(f"{path!r} is outside the project", evidence="a teammate's clone would not have it")
    return plain


def _check_shape(table: Mapping[str, Any]) -> None:
    stored = table.get("format", FORMAT)
    if isinstance(stored, int) and stored > FORMAT:
        raise BadInput(
            f"[tool.provision] has format {stored}, which a newer provision wrote",
            cause="newer-format",
            evidence=f"this one reads formats 1 to {FORMAT}",
            fix="upgrade provision; pixi alone can still install and run the project",
        )
    _check_keys(table, _TYPES, "[tool.provision]", "in [tool.provision],")
    if stored < 1:
        raise BadInput(f"[tool.provision] has format {stored}, which no release wrote")


def _check_keys(table: Mapping[str, Any], types: Mapping[str, type], owner: str, of_owner: str) -> None:
    """Refuse an unknown key, or a value of the wrong type. `owner` and `of_owner` open those two messages."""
    for key, value in table.items():
        if key not in types:
            near = get_close_matches(key.lower(), types, 1)
            raise BadInput(
                f"{owner} has the unknown key {key!r}",
                cause="unknown-key",
                evidence=f"did you mean {near[0]!r}?" if near else f"the keys are {', '.join(types)}",
            )
        texts = () if key in ("extensions", "packages", "repairs") else _items(value)
        if type(value) is not types[key] or not all(isinstance(text, str) for text in texts):
            example = '[{ path = "models/ops" }]' if key == "extensions" else _EXAMPLES[types[key]]
            raise BadInput(f"{of_owner} {key} cannot be {value!r}", evidence=f"write it like {example}")


def _items(value: Any) -> list[Any]:
    """Return the items of a list, or the values of a table."""
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def _one_of(text: str, choices: tuple[str, ...]) -> str:
    if text.lower() not in choices:
        raise BadInput(f"{text!r} is not one of {', '.join(choices)}")
    return text.lower()


def with_settings(text: str, settings: Settings, stack_name: str = DEFAULT_STACK, *, is_main: bool = True) -> str:
    """Store a stack's settings. The main stack's go into [tool.provision], as far as the others can share them."""
    wanted, stored = settings_table(settings), subtable(toml.loads(text), "tool").get("provision")
    is_named = stack_name != DEFAULT_STACK
    top = {key: value for key, value in (wanted if is_main else stored or {}).items() if key != "stacks"}
    top = {key: value for key, value in top.items() if not (is_main and is_named and key in OWN_KEYS)}
    top |= {"format": 3} if is_named or (stored and stored.get("stacks")) else {}
    if stored is None:
        text = f"{text.rstrip()}\n\n[tool.provision]\n{_lines(top)}"
    else:
        text = _edit_table(text, ("tool", "provision"), stored, top)
    own = subtable(stored or {}, "stacks").get(stack_name)
    if is_named and own is None:
        return f"{text.rstrip()}\n\n[tool.provision.stacks.{stack_name}]\n{_lines(overlay(wanted, top))}"
    keys = ("tool", "provision", "stacks", stack_name)
    return _edit_table(text, keys, own or {}, overlay(wanted, top)) if is_named else text


def _lines(table: Mapping[str, Any]) -> str:
    values = {key: _inline(value) if isinstance(value, dict) else _item(value) for key, value in table.items()}
    return "".join(f"{key} = {value.as_string()}\n" for key, value in values.items())


def _edit_table(text: str, keys: Sequence[str], stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    document = tomlkit.parse(text)
    for key in (key for key in KEYS if stored.get(key) != wanted.get(key)):
        # Looked up each time: where a table's parts lie apart, tomlkit gives a view that an edit outdates.
        table: Any = reduce(getitem, keys, document)
        if key not in wanted:
            del table[key]
        elif isinstance(table.get(key), Array):
            _edit_list(table[key], stored[key], wanted[key])
        else:
            if isinstance(stored.get(key), list):
                del table[key]  # It was written as [[tables]].
            table[key] = _item(wanted[key])
    return tomlkit.dumps(document)


def _edit_list(array: Array, old: Sequence[Any], new: Sequence[Any]) -> None:
    """Change a list in place, so that the entries that stay keep their comments."""
    present = list(old)
    for at in reversed(range(len(present))):
        if present[at] not in new:
            del array[at], present[at]
    for at, value in enumerate(new):
        if present[at : at + 1] != [value]:
            array.insert(at, _inline(value))
            present.insert(at, value)
    for at in reversed(range(len(new), len(present))):
        del array[at]


def _item(value: Any) -> Any:
    """Convert a value to TOML. A list of tables gets a line for each."""
    if isinstance(value, list) and any(isinstance(entry, dict) for entry in value):
        return tomlkit.array("[\n" + "".join(f"    {inline_text(entry)},\n" for entry in value) + "]")
    return tomlkit.item(value)


def _inline(value: Any) -> Any:
    return tomlkit.value(inline_text(value))


def inline_text(value: Any) -> str:
    """Format a value as TOML on one line."""
    if isinstance(value, dict):
        pairs = (f"{tomlkit.key(key).as_string()} = {inline_text(part)}" for key, part in value.items())
        return "{ " + ", ".join(pairs) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(inline_text, value))}]"
    return str(tomlkit.item(value).as_string())
