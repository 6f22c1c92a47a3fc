"""The index settings of pip, uv, Poetry and pixi, and how they combine."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from packaging.utils import canonicalize_name

from provisioner import process, toml
from provisioner.errors import BadInput
from provisioner.folders import pixi_settings
from provisioner.redact import redact
from provisioner.sources.index import Indexes, Source, local_path
from provisioner.sources.logins import Login, split_login

Role = Literal["index", "extra-index", "find-links", "no-index", "explicit"]

# pip works out its options itself, for the environment that it takes to be its own.
# Its parser is given only two groups of options, since loading the whole install command takes over twice as long.
_ASK_PIP = """
import json, sys
sys.path.append(sys.argv[1])
from pip._internal.cli import cmdoptions, parser
from pip._internal.models.index import PyPI
install = parser.ConfigOptionParser(name="install", add_help_option=False)
for group in (cmdoptions.general_group, cmdoptions.index_group):
    install.add_option_group(cmdoptions.make_option_group(group, install))
sys.prefix = sys.argv[2]
options = install.parse_args([])[0]
options.index_url = "" if options.index_url == PyPI.simple_url else options.index_url
print("options", json.dumps({key: getattr(options, key) for key in sys.argv[3:]}))
"""
_PIP_KEYS = (
    *("index_url", "extra_index_urls", "find_links", "no_index"),
    *("cert", "client_cert", "trusted_hosts", "proxy"),
)
_UV_KEYS: dict[str, Role] = {"index-url": "index", "extra-index-url": "extra-index", "find-links": "find-links"}
_UV_VARIABLES: dict[str, Role] = {
    **dict.fromkeys(("UV_INDEX", "UV_EXTRA_INDEX_URL"), "extra-index"),
    **dict.fromkeys(("UV_DEFAULT_INDEX", "UV_INDEX_URL"), "index"),
    "UV_FIND_LINKS": "find-links",
}
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_FOR_ONE_TORCH = re.compile(
    r"pytorch\.org/|/(?:pytorch-wheels|pytorch/whl)\b|/torch_(?:stable|nightly)\.html"
    r"|//[^/]*\b(?:pyg|pytorch-geometric|openmmlab|fbaipublicfiles|dgl|nvidia-kaolin)\.[^/]+/.*(?:torch-?|/cu|_cu)[0-9]"
)


@dataclass(frozen=True)
class Setting:
    """One index, as somebody wrote it."""

    role: Role
    text: str = field(repr=False)
    place: str
    folder: Path = Path()
    """What a relative path starts from."""
    name: str = ""
    """uv's name for it."""
    flat: bool = False
    packages: tuple[str, ...] = ()
    """Those that may come from nowhere else."""


def gather(settings: Iterable[Setting], *, personal: bool = False, needs_consent: bool = False) -> Indexes:
    """Combine the settings of one tool, of which the first main index counts, or of a repository's files."""
    sources: dict[Role, list[Source]] = {"index": [], "extra-index": [], "find-links": [], "explicit": []}
    pinned: dict[str, Source] = {}
    logins: dict[str, Login] = {}
    makers, no_index = [], False
    for setting in settings:
        if setting.role == "no-index":
            no_index = True
            continue
        url, login = _locate(setting)
        flat = setting.flat or setting.role == "find-links"
        # A page's relative links depend on its last slash.
        url = url if flat else url.rstrip("/")
        source = Source(url, flat, setting.place, needs_consent and not url.startswith("file:"), personal)
        logins |= {url: login} if login else {}
        if (needs_consent or personal) and _is_for_one_torch(url):
            makers.append(source)
        else:
            sources[setting.role].append(source)
            pinned |= dict.fromkeys(setting.packages, source)
    if no_index:
        return Indexes(extra=tuple(sources["find-links"]), no_index=True, logins=logins)
    extra = (*sources["find-links"], *sources["extra-index"])
    main = tuple(sources["index"][: 1 if personal else None])
    return Indexes(extra=extra, main=main, pinned=pinned, makers=tuple(makers), logins=logins)


def combine(*layers: Indexes) -> Indexes:
    """Combine settings, the most particular first. No index is lost, since any may be the one with a private name.

    The exception is a layer that rules indexes out, which holds for those after it.
    """
    last = next((at for at, layer in enumerate(layers) if layer.no_index), len(layers))
    extra = [source for at, layer in enumerate(layers) for source in layer.extra if source.flat or at <= last]
    return Indexes(
        extra=tuple(dict.fromkeys(extra)),
        main=tuple(dict.fromkeys(source for layer in layers[:last] for source in layer.main)),
        no_index=last < len(layers),
        pinned={name: source for layer in reversed(layers) for name, source in layer.pinned.items()},
        makers=tuple(source for layer in layers[:last] for source in layer.makers),
        logins={url: login for layer in reversed(layers) for url, login in layer.logins.items()},
    )


def _is_for_one_torch(url: str) -> bool:
    """Return whether it is a maker's public page of wheels for one torch or CUDA."""
    root = os.environ.get("PROVISION_TORCH_INDEX", "").strip().rstrip("/")
    return bool(_FOR_ONE_TORCH.search(url) or (root and f"{url}/".startswith(f"{root}/")))


def user_indexes(*, prefix: Path | None = None, project: Path | None = None) -> Indexes:
    """Read the user's own settings: pip's for the environment at `prefix`, uv's, and pixi's."""
    tools = (_pip_settings(prefix), _uv_user_settings(), _pixi_settings(project))
    return combine(*(gather(settings, personal=True) for settings in tools))


def link_urls(texts: Iterable[str], folder: Path) -> list[str]:
    """Return the URLs of --find-links, whose relative paths start from `folder`. A login goes in .netrc."""
    urls = []
    for text in texts:
        url, login = _locate(Setting("find-links", text.strip().strip('"'), "--find-links", folder))
        if login or redact(url) != url:
            raise BadInput("--find-links holds a credential", cause="credential-in-url", fix="put it in your .netrc")
        if not url.startswith(("http://", "https://")) and not (
            url.startswith("file:") and _is_listing(local_path(url))
        ):
            raise BadInput(f"--find-links {text} is neither a folder, a page nor an http(s) URL")
        urls.append(url)
    return urls


def _is_listing(path: Path) -> bool:
    return path.is_dir() or (path.is_file() and path.suffix in (".html", ".htm"))


def nearest_settings(start: Path) -> list[Setting]:
    """Return the indexes of the nearest uv.toml or pyproject.toml that names any, at or above a folder."""
    found = (list(_folder_settings(folder)) for folder in (start, *start.parents))
    return [] if _is_on("UV_NO_CONFIG") else next(filter(None, found), [])


def pip_options(prefix: Path | None = None) -> Mapping[str, Any]:
    """Ask pip for its options in an environment: by default the active one. Nothing of that environment is run."""
    own = str(prefix or os.environ.get("VIRTUAL_ENV") or sys.prefix)
    return _ask_pip(own, tuple(os.environ.items()))


def pip_folder() -> Path:
    """Return the folder of provision's own pip, which a Python can run as a script."""
    spec = find_spec("pip")
    assert spec and spec.origin
    return Path(spec.origin).parent


def _folder_settings(folder: Path) -> Iterator[Setting]:
    yield from _uv_settings(_read(folder / "uv.toml"), folder / "uv.toml")
    tool = _table(_read(folder / "pyproject.toml"), "tool")
    yield from _uv_settings(_table(tool, "uv"), folder / "pyproject.toml")
    for entry in _tables(_table(tool, "poetry").get("source")):
        if isinstance(url := entry.get("url"), str):
            role: Role = "explicit" if entry.get("priority") == "explicit" else "extra-index"
            packages = _sent_to(entry, _table(tool, "poetry", "dependencies"), "source")
            yield Setting(role, url, str(folder / "pyproject.toml"), folder, packages=packages)


@cache
def _ask_pip(prefix: str, environ: tuple[tuple[str, str], ...]) -> Mapping[str, Any]:
    command = [sys.executable, "-I", "-c", _ASK_PIP, str(pip_folder().parent), prefix, *_PIP_KEYS]
    result = process.run(command, env=dict(environ))
    if not (answer := re.search(r"(?m)^options (.*)", result.output)):
        raise BadInput("pip cannot read its configuration", evidence="\n".join(result.output.splitlines()[-3:]))
    return dict(json.loads(answer[1]))


def _pip_settings(prefix: Path | None) -> Iterator[Setting]:
    options = pip_options(prefix)
    listed: dict[Role, list[str]] = {
        "index": [options["index_url"]] if options["index_url"] else [],
        "extra-index": options["extra_index_urls"],
        "find-links": options["find_links"],
        "no-index": [""] if options["no_index"] else [],
    }
    return (Setting(role, text, "pip's settings") for role, texts in listed.items() for text in texts)


def _pixi_settings(project: Path | None) -> Iterator[Setting]:
    for layer in reversed(pixi_settings(project)):
        keys: dict[str, Role] = {"index-url": "index", "extra-index-urls": "extra-index"}
        for key, role in keys.items():
            texts = _texts(_table(layer, "pypi-config").get(key))
            yield from (Setting(role, text, "pixi's [pypi-config]") for text in texts)


def _uv_user_settings() -> Iterator[Setting]:
    for variable, role in _UV_VARIABLES.items():
        value = os.environ.get(variable, "")
        for word in filter(None, value.split("," if role == "find-links" else None)):
            name, text = re.findall(r"(?s)^(?:([\w.-]+)=)?(.*)", word.strip())[0]
            yield Setting(role, text, variable, name=name)
    if sys.platform == "win32":
        homes = [os.environ.get("APPDATA"), os.environ.get("PROGRAMDATA")]
    else:
        shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
        homes = [os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), *shared, "/etc"]
    files = [] if _is_on("UV_NO_CONFIG") else [Path(home, "uv", "uv.toml") for home in homes if home]
    for path in [Path(named)] if (named := os.environ.get("UV_CONFIG_FILE")) else files:
        yield from _uv_settings(_read(path), path)


def _uv_settings(table: Mapping[str, Any], path: Path) -> Iterator[Setting]:
    for entry in _tables(table.get("index")):
        if isinstance(url := entry.get("url"), str):
            role: Role = "index" if entry.get("default") else "explicit" if entry.get("explicit") else "extra-index"
            name, flat = str(entry.get("name", "")), entry.get("format") == "flat"
            packages = _sent_to(entry, _table(table, "sources"), "index")
            yield Setting(role, url, str(path), path.parent, name, flat, packages)
    for keys in (_table(table, "pip"), table):
        for key, role in _UV_KEYS.items():
            yield from (Setting(role, text, str(path), path.parent) for text in _texts(keys.get(key)))
        if keys.get("no-index") is True:
            yield Setting("no-index", "", str(path))


def _sent_to(index: Mapping[str, Any], packages: Mapping[str, Any], key: str) -> tuple[str, ...]:
    """Return the packages whose `key` holds the index's name."""
    return tuple(
        canonicalize_name(package)
        for package, choices in packages.items()
        if any(key in choice and choice[key] == index.get("name") for choice in _tables(choices))
    )


def _locate(setting: Setting) -> tuple[str, Login | None]:
    """Return a setting's URL without its user and password, and those."""
    # A variable elsewhere stays unexpanded, and is refused: its value would reach the manifest and the lock.
    text = re.sub(r"^\$\{\w+\}|(?<=://)[^/]*@", lambda match: _expand(match[0]), setting.text.strip())
    if text.startswith("file:"):
        text = str(local_path(text))
    if "://" not in text and not _VARIABLE.match(text):
        return Path(os.path.abspath(setting.folder / os.path.expanduser(text))).as_uri(), None
    url, login = split_login(text)
    stem, (user, password) = "UV_INDEX_" + re.sub(r"\W", "_", setting.name).upper(), login or ("", "")
    login = (os.environ.get(f"{stem}_USERNAME", user), os.environ.get(f"{stem}_PASSWORD", password))
    try:
        urlsplit(url).port  # noqa: B018 (reading it validates it)
    except ValueError:
        raise BadInput(f"{setting.place} names an index whose URL is not valid") from None
    return url, login if any(login) and not _VARIABLE.search("".join(login)) else None


def _expand(text: str) -> str:
    return _VARIABLE.sub(lambda match: os.environ.get(match[1]) or match[0], text)


def _read(path: Path) -> dict[str, Any]:
    """Read a TOML file. One that is not valid matters only if it seems to name an index."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    except OSError:
        return {}
    try:
        return toml.loads(text) if re.search(r"index|find-links|poetry\.source", text) else {}
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid TOML, so its indexes are unknown", evidence=str(error)) from None


def _table(value: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def _tables(value: Any) -> list[dict[str, Any]]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _texts(value: Any) -> list[str]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")
