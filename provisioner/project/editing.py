"""Edit a manifest's text: provision's part and the user's dependencies. The rest stays as it was typed."""

import re
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import tomlkit
from packaging.utils import canonicalize_name
from tomlkit.exceptions import TOMLKitError

from provisioner import toml
from provisioner.errors import BadInput
from provisioner.pixi.runner import OLDEST_PIXI
from provisioner.pixi.text import DEFAULT_STACK
from provisioner.portable.plan import STACK
from provisioner.project.manifest import Manifest
from provisioner.project.project import subtable
from provisioner.project.pypi import MAP_KEY, wanted_maps
from provisioner.project.settings import Settings, inline_text, with_settings
from provisioner.project.stacks import feature_of
from provisioner.rendering import render
from provisioner.resolve.search import Resolution
from provisioner.resolve.specs import Spec, merge_specs, parse_spec
from provisioner.resolve.trial import Choice
from provisioner.rules.requirement_syntax import name_in
from provisioner.rules.stack import COMPANIONS, PLATFORMS
from provisioner.rules.versions import Version, dotted, version

_OUR_COMMENT = "# Written by provision"
_TRAILING = re.compile(r"""(?:[^#"']|"(?:[^"\\]|\\.)*"|'[^']*')+(#.*)""")
_HEADER = re.compile(r"\s*\[\[?([\w\s.\"'-]+)\]\]?\s*(#.*)?")
Kind = Literal["conda", "pypi"]
TABLES: dict[Kind, str] = {"conda": "dependencies", "pypi": "pypi-dependencies"}


@dataclass(frozen=True, kw_only=True)
class Additions:
    """What [feature.provision] holds beside the stack. Packages are listed by platform."""

    conda: Mapping[str, Sequence[Spec]] = field(default_factory=dict)
    pypi: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By name, each as pixi writes it: ">=1", or a table with version, extras, git, url or index."""
    pypi_options: Mapping[str, Any] = field(default_factory=dict)
    channels: Sequence[str] = ()
    """After the stack's own."""
    tasks: Mapping[str, Any] = field(default_factory=dict)
    resolved: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Versions of PyPI packages that are known to resolve together. A first lock starts from them."""

    def pinned(self) -> "Additions":
        """Return the additions with each resolved version as an exact requirement."""
        pypi = {platform: dict(entries) for platform, entries in self.pypi.items()}
        for platform, versions in self.resolved.items():
            for name, release in versions.items():
                entry = pypi[platform].get(name, "*")
                if isinstance(entry, str) or "version" in entry:
                    pypi[platform][name] = (
                        f"=={release}" if isinstance(entry, str) else {**entry, "version": f"=={release}"}
                    )
        return replace(self, pypi=pypi)


def with_stack(
    manifest: Manifest,
    settings: Settings,
    resolution: Resolution,
    extra: Sequence[Spec],
    additions: Additions | None = None,
) -> str:
    """Return the manifest's new text. `extra` are the packages of --with."""
    project = manifest.project
    stem = project.pixi_keys
    text = manifest.text
    if not manifest.workspace:
        name = re.sub(r"[^a-z0-9]+", "-", project.root.name.lower()).strip("-") or "project"
        start = render("workspace.toml.j2", stem=".".join([*stem, ""]), name="" if stem else name)
        text = f"{text.rstrip()}\n\n{start}".lstrip()
    try:
        document = tomlkit.parse(text.rstrip("\n") + "\n")
        pixi = _table(document, *stem)
        extend_workspace(pixi["workspace" if "workspace" in pixi else "project"], resolution, settings.glibc)
        system = {"cuda": cuda_major(resolution)} | ({"libc": dotted(settings.glibc)} if settings.glibc else {})
        system = {} if has_rich_platforms(manifest.workspace) else system
        text = _join_environments(tomlkit.dumps(document), manifest)
        text = with_settings(text, settings, project.stack_name, is_main=manifest.is_main)
        feature = _feature_text(_with_text(manifest, text), resolution, extra, additions or Additions(), system)
        text = _limit_platforms(_with_text(manifest, replace_feature(text, stem, feature, manifest.feature_name)))
        text = _with_name_map(_with_text(manifest, text), stem)
        _check_nothing_else_changed(manifest, toml.loads(text))
    except (TOMLKitError, toml.TOMLDecodeError, ValueError) as error:
        raise BadInput(
            f"{project.manifest.name} is laid out in a way that provision cannot edit safely",
            evidence=str(error),
            fix="write its tables with [headers] rather than inline or with dotted keys",
        ) from None
    return text


def without_stacks(manifest: Manifest, names: Collection[str]) -> Manifest:
    """Remove the features and environments of stacks whose tables the user has deleted."""
    text, stem = manifest.text, manifest.project.pixi_keys
    for name in names:
        document = tomlkit.parse(replace_feature(text, stem, "", feature_of(name)))
        environments = _table(document, *stem).get("environments", {})
        environments.pop(name, None)
        for features in map(_features_in, environments.values()):
            if feature_of(name) in features:
                features.remove(feature_of(name))
        text = tomlkit.dumps(document)
    return _with_text(manifest, text) if names else manifest


def _limit_platforms(manifest: Manifest) -> str:
    """Keep each of several stacks to its own platforms, and to those of the user's that have no CUDA."""
    if not manifest.other_stacks:
        return manifest.text
    document = tomlkit.parse(manifest.text)
    for name in map(feature_of, manifest.stack_names):
        if feature := subtable(manifest.pixi, "feature", name):
            own = [each for each in manifest.platforms if each in subtable(feature, "target") or each not in PLATFORMS]
            if feature.get("platforms") != own:
                _table(document, *manifest.project.pixi_keys, "feature", name)["platforms"] = own
    return tomlkit.dumps(document)


def replace_feature(text: str, stem: list[str], block: str, name: str = "provision") -> str:
    """Replace a stack's feature line by line. tomlkit would drop the user's comments that follow it."""
    ours, inside = [*stem, "feature", name], False
    old: list[str] = []
    before: list[str] = []
    after: list[str] | None = None
    for line in text.split("\n"):
        if header := _HEADER.fullmatch(line):
            inside = [part.strip(" \t\"'") for part in header[1].split(".")][: len(ours)] == ours
            if inside and after is None:
                after = []
        users_comment = line.lstrip().startswith("#") and not line.startswith(_OUR_COMMENT)
        if not inside or users_comment:
            (before if after is None else after).append(line)
        elif not line.strip() and after and after[-1]:
            after.append("")
        elif not line.startswith(_OUR_COMMENT):
            old.append(line)
    parts = ["\n".join(before).strip("\n"), _with_comments(block.strip("\n"), old), "\n".join(after or []).strip("\n")]
    return "\n\n".join(filter(None, parts)) + "\n"


def _with_comments(block: str, old: Sequence[str]) -> str:
    """Move each comment at the end of an old line to the same key's new line, or else below the block."""
    comments = {place: match[1] for place, line in _keyed_lines(old) if (match := _TRAILING.match(line))}
    lines = [
        f"{line}  {comments.pop(place)}" if place in comments else line
        for place, line in _keyed_lines(block.split("\n"))
    ]
    return "\n".join(
        [*lines, *(f"# {key or table}: {comment.lstrip('# ')}" for (table, key), comment in comments.items())]
    )


def _keyed_lines(lines: Sequence[str]) -> Iterator[tuple[tuple[str, str], str]]:
    """Yield each line with its table and key. A table's header has no key."""
    table = ""
    for line in lines:
        header = _HEADER.fullmatch(line)
        table = header[1] if header else table
        yield (table, "" if header else line.partition("=")[0].strip() or " "), line


def cuda_major(resolution: Resolution) -> str:
    return str(next(iter(resolution.choices.values())).stack.cuda[0])


def has_rich_platforms(workspace: Mapping[str, Any]) -> bool:
    """Return whether a platform is a table, as from pixi 0.71. system-requirements beside one is an error."""
    return any(isinstance(entry, Mapping) for entry in workspace.get("platforms", ()))


def _extend_platforms(workspace: MutableMapping[str, Any], resolution: Resolution, glibc: Version) -> None:
    workspace.setdefault("platforms", [])
    rich, cuda = has_rich_platforms(workspace), cuda_major(resolution)
    for platform in resolution.choices:
        entries = workspace["platforms"]
        new = tomlkit.value(inline_text({"platform": platform, "cuda": cuda} if rich else platform))
        places = [
            at
            for at, entry in enumerate(entries)
            if platform == (entry.get("platform") if isinstance(entry, Mapping) else entry)
        ]
        if not places:
            workspace["platforms"] = _appended(entries, new)
        for at in places if rich else ():
            if not isinstance(entries[at], Mapping):
                entries[at] = new
            elif not isinstance(old := entries[at].get("cuda", ""), Mapping) and version(str(old)) < version(cuda):
                entries[at]["cuda"] = cuda
    for entry in workspace["platforms"] if rich and glibc else ():
        is_linux = isinstance(entry, MutableMapping) and str(entry.get("platform")).startswith("linux")
        if is_linux and version(str(entry.get("glibc", ""))) < glibc:
            entry["glibc"] = dotted(glibc)


def _appended(array: Any, value: Any) -> Any:
    """Append to an array, or prepend where tomlkit would omit the comma before a closing comment line."""
    longer = tomlkit.array(array.as_string())
    longer.append(value)
    with suppress(toml.TOMLDecodeError):
        toml.loads(f"array = {longer.as_string()}")
        return longer
    array.insert(0, value)
    return array


def extend_workspace(workspace: MutableMapping[str, Any], resolution: Resolution, glibc: Version = ()) -> None:
    workspace.setdefault("channels", ["conda-forge"])
    _extend_platforms(workspace, resolution, glibc)
    # An older pixi would solve again, and silently write the lock in its own format.
    floor, required = f">={dotted(OLDEST_PIXI)}", str(workspace.get("requires-pixi", "*"))
    theirs = Spec("pixi", required)
    if any(theirs.allows(f"0.{minor}.{patch}") for minor in range(OLDEST_PIXI[1]) for patch in (0, 99)):
        if not any(theirs.allows(f"0.{minor}.0") for minor in range(OLDEST_PIXI[1], 200)):
            raise BadInput(f'requires-pixi = "{required}" conflicts with the lock, which needs pixi {floor}')
        workspace["requires-pixi"] = floor if re.fullmatch(r"\*|>=?[0-9. ]+", required) else f"{required},{floor}"


def _with_name_map(manifest: Manifest, stem: list[str]) -> str:
    present, wanted = manifest.workspace.get(MAP_KEY), wanted_maps(manifest)
    # An empty map, or `false`, is the user's way to turn the mapping off.
    if (present or {}) == wanted or present in ({}, False):
        return manifest.text
    document = tomlkit.parse(manifest.text)
    pixi = _table(document, *stem)
    workspace = pixi["workspace" if "workspace" in pixi else "project"]
    if wanted:
        workspace[MAP_KEY] = tomlkit.value(inline_text(wanted))
    else:
        del workspace[MAP_KEY]
    return tomlkit.dumps(document)


def _join_environments(text: str, manifest: Manifest) -> str:
    """Put the stack's feature into its environment. pixi's default environment gets the main stack's."""
    stem, name, feature = manifest.project.pixi_keys, manifest.project.stack_name, manifest.feature_name
    if "environments" not in manifest.pixi:
        text = f"{text.rstrip()}\n\n[{'.'.join([*stem, 'environments'])}]\n"
    document = tomlkit.parse(text)
    environments = _table(document, *stem, "environments")
    if name != DEFAULT_STACK and name not in environments:
        own, alone = manifest.own_feature_names(), manifest.environment().get("no-default-feature")
        environments[name] = tomlkit.value(inline_text({"features": own, "no-default-feature": True} if alone else own))
    elif name != DEFAULT_STACK and not manifest.settings:
        raise BadInput(
            f"{manifest.project.manifest.name} has an environment named {name}", fix="give --stack another name"
        )
    for each in dict.fromkeys([name, *([DEFAULT_STACK] if manifest.is_main else [])]):
        environments.setdefault(each, [])
        features = _features_in(environments[each])
        for other in set(map(feature_of, manifest.other_stacks)) & set(features):
            features.remove(other)
        if feature not in features:
            # First, since pixi takes the features' channels in this order.
            features.insert(0, feature)
    return tomlkit.dumps(document)


def _features_in(environment: Any) -> Any:
    if isinstance(environment, MutableMapping):
        environment.setdefault("features", [])
        return environment["features"]
    return environment


def _feature_text(
    manifest: Manifest, resolution: Resolution, extra: Sequence[Spec], additions: Additions, system: dict[str, str]
) -> str:
    targets = [
        {
            "platform": platform,
            "pins": [
                _entry(spec)
                for spec in merge_specs(
                    [*choice.pins, *_not_wheels(extra, choice), *_not_wheels(additions.conda.get(platform, ()), choice)]
                )
            ],
            "pypi": _lines(_pypi_entries(choice, additions.pypi.get(platform, {}))),
            "script": f"{manifest.project.stack_folder}/activate.{'bat' if choice.stack.windows else 'sh'}",
        }
        for platform, choice in resolution.choices.items()
    ]
    return render(
        "feature.toml.j2",
        feature=".".join([*manifest.project.pixi_keys, "feature", manifest.feature_name]),
        channels=tomlkit.item(list(dict.fromkeys([*resolution.channels, *additions.channels]))).as_string(),
        tables={
            "pypi-options": _lines(additions.pypi_options),
            "tasks": _lines(additions.tasks),
            "activation.env": _lines(
                {} if manifest.stack_names == [DEFAULT_STACK] else {STACK: manifest.project.stack_name}
            ),
        },
        system=inline_text(system) if system else "",
        targets=targets,
    )


def _not_wheels(specs: Sequence[Spec], choice: Choice) -> list[Spec]:
    """Drop the companions that are pinned as wheels. Asked of conda too, they would bring conda's torch."""
    wheels = {pin.name for pin in choice.wheels} & set(COMPANIONS)
    return [spec for spec in specs if spec.name not in wheels]


def _pypi_entries(choice: Choice, others: Mapping[str, Any]) -> dict[str, Any]:
    """Merge our pins into the other PyPI entries. An exact pin replaces all but a file; a limit is added."""
    entries = dict(others)
    for pin in choice.wheels:
        other = entries.get(pin.name, "*")
        if isinstance(other, dict) and {"path", "url"} & set(other) and not pin.index:
            continue
        if pin.version.startswith("=="):
            entries[pin.name] = {"version": pin.version, "index": pin.index} if pin.index else pin.version
        elif isinstance(other, str):
            entries[pin.name] = ",".join(limit for limit in (other, pin.version) if limit != "*") or "*"
    return dict(sorted(entries.items()))


def spec_table(spec: Spec) -> dict[str, str]:
    """Return a conda dependency as the table that a manifest holds."""
    fields = {"version": spec.version, "build": spec.build, "channel": spec.channel}
    return {key: value for key, value in fields.items() if value}


def _entry(spec: Spec) -> str:
    table = spec_table(spec)
    return _lines({spec.name: table if len(table) > 1 else spec.version})[0]


def _lines(table: Mapping[str, Any]) -> list[str]:
    """Format a table as one line of TOML for each key."""
    return [f"{tomlkit.key(key).as_string()} = {inline_text(value)}" for key, value in table.items()]


def _check_nothing_else_changed(manifest: Manifest, new: dict[str, Any]) -> None:
    def users_part(data: dict[str, Any]) -> dict[str, Any]:
        pixi = subtable(data, *manifest.project.pixi_keys)
        ours = set(map(feature_of, (manifest.project.stack_name, *manifest.stack_names)))
        pixi["feature"] = {name: value for name, value in subtable(pixi, "feature").items() if name not in ours}
        return {
            key: value for key, value in pixi.items() if key not in ("workspace", "project", "environments", "tool")
        }

    if users_part(manifest.data) != users_part(new):
        raise ValueError("replacing [feature.provision] would change something else")


def _table(document: Any, *keys: str) -> Any:
    for key in keys:
        document = document[key]
    return document


def user_names(manifest: Manifest, settings: Settings, platform: str) -> frozenset[str]:
    """Return the packages that the manifest asks for itself, in conda's spelling and in PyPI's."""
    tables = manifest.user_tables(platform)
    names = [name for table in tables for key in TABLES.values() for name in subtable(table, key)]
    names += [parse_spec(package).name for package in settings.request.packages]
    names += (name_in(str(text)) for text in _standard_dependencies(manifest, manifest.data))
    return frozenset({*(name.lower() for name in names), *map(canonicalize_name, names)})


def with_dependency(
    manifest: Manifest, kind: Kind, name: str, value: str | Mapping[str, Any], platform: str = ""
) -> Manifest:
    """Add a dependency, for every platform or for one. It replaces any of that name there, conda or PyPI."""
    document = tomlkit.parse(manifest.text)
    keys = [*manifest.project.pixi_keys, *(["target", platform] if platform else [])]
    pixi = _table(document, *keys) if subtable(manifest.data, *keys) else {}
    for other, key in TABLES.items():
        for spelled in _spellings(pixi.get(key, {}), name):
            if (other, spelled) != (kind, name):
                del pixi[key][spelled]
    _drop_standard_dependencies(manifest, document, name)
    item = tomlkit.value(inline_text(value if isinstance(value, str) else dict(value)))
    if TABLES[kind] in pixi:
        pixi[TABLES[kind]][name] = item
        return _with_text(manifest, tomlkit.dumps(document))
    header = ".".join([*keys, TABLES[kind]])
    return _with_text(manifest, f"{tomlkit.dumps(document).rstrip()}\n\n[{header}]\n{tomlkit.dumps({name: item})}")


def without_dependency(manifest: Manifest, kinds: tuple[Kind, ...], name: str) -> Manifest | None:
    """Remove a dependency of the user's from the stack's environment. Return None where there is none."""
    document = tomlkit.parse(manifest.text)
    found = "pypi" in kinds and _drop_standard_dependencies(manifest, document, name)
    for table in _user_tables(manifest, _table(document, *manifest.project.pixi_keys)):
        for key in (TABLES[kind] for kind in kinds):
            for spelled in _spellings(table.get(key, {}), name):
                del table[key][spelled]
                found = True
    return _with_text(manifest, tomlkit.dumps(document)) if found else None


def _user_tables(manifest: Manifest, pixi: Any) -> Iterator[Any]:
    for feature in (pixi, *(pixi.get("feature", {}).get(name, {}) for name in manifest.own_feature_names())):
        yield feature
        yield from feature.get("target", {}).values()


def _standard_dependencies(manifest: Manifest, data: Any) -> Any:
    """Return [project] dependencies, which pixi locks too where pyproject.toml is the manifest."""
    return data.get("project", {}).get("dependencies", []) if manifest.project.pixi_keys else []


def _drop_standard_dependencies(manifest: Manifest, document: Any, name: str) -> bool:
    listed = _standard_dependencies(manifest, document)
    matching = [
        at for at, text in enumerate(listed) if canonicalize_name(name_in(str(text))) == canonicalize_name(name)
    ]
    for at in reversed(matching):
        del listed[at]
    return bool(matching)


def _spellings(table: Mapping[str, Any], name: str) -> list[str]:
    return [key for key in table if canonicalize_name(key) == canonicalize_name(name)]


def _with_text(manifest: Manifest, text: str) -> Manifest:
    return replace(manifest, text=text, data=toml.loads(text))
