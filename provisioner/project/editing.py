"""Putting our part into a manifest's text, and leaving the rest as it was typed."""

import re
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from provisioner import toml
from provisioner.errors import BadInput
from provisioner.pixi.files import ENVIRONMENT
from provisioner.project.activation import FOLDER
from provisioner.project.editing_lines import replace_feature
from provisioner.project.editing_workspace import cuda_major, extend_workspace, has_rich_platforms
from provisioner.project.manifest import FEATURE, Manifest
from provisioner.project.manifest_names import MAP_KEY, wanted_maps
from provisioner.project.project import subtable
from provisioner.project.settings import Settings
from provisioner.project.settings_text import inline_text, with_settings
from provisioner.rendering import render
from provisioner.resolve.search import Resolution
from provisioner.resolve.specs import Spec, merge_specs
from provisioner.resolve.trial import Choice
from provisioner.rules.needs import COMPANIONS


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


def with_stack(
    manifest: Manifest,
    settings: Settings,
    resolution: Resolution,
    extra: Sequence[Spec],
    additions: Additions | None = None,
) -> str:
    """The manifest's new text. `extra` are the packages of --with."""
    project = manifest.project
    stem = [] if project.manifest.name == "pixi.toml" else ["tool", "pixi"]
    text = manifest.text
    if not manifest.workspace:
        name = re.sub(r"[^a-z0-9]+", "-", project.root.name.lower()).strip("-") or "project"
        start = render("workspace.toml.j2", stem=".".join([*stem, ""]), name="" if stem else name)
        text = f"{text.rstrip()}\n\n{start}".lstrip()
    try:
        document = tomlkit.parse(text.rstrip("\n") + "\n")
        pixi = _table(document, *stem)
        extend_workspace(pixi["workspace" if "workspace" in pixi else "project"], resolution)
        rich = has_rich_platforms(manifest.workspace)
        text = _join_default_environment(document, stem)
        text = with_settings(text, settings)
        text = replace_feature(text, stem, _feature_text(stem, resolution, extra, additions or Additions(), rich=rich))
        text = _with_name_map(replace(manifest, text=text, data=toml.loads(text)), stem)
        _check_nothing_else_changed(manifest, toml.loads(text))
    except (TOMLKitError, toml.TOMLDecodeError, ValueError) as error:
        raise BadInput(
            f"{project.manifest.name} is laid out in a way that provision cannot edit safely",
            evidence=str(error),
            fix="write its tables with [headers] rather than inline or with dotted keys",
        ) from None
    return text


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


def _join_default_environment(document: tomlkit.TOMLDocument, stem: list[str]) -> str:
    pixi = _table(document, *stem)
    if "environments" not in pixi:
        header = ".".join([*stem, "environments"])
        return f'{tomlkit.dumps(document).rstrip()}\n\n[{header}]\n{ENVIRONMENT} = ["{FEATURE}"]\n'
    pixi["environments"].setdefault(ENVIRONMENT, [])
    features = pixi["environments"][ENVIRONMENT]
    if isinstance(features, MutableMapping):
        features.setdefault("features", [])
        features = features["features"]
    if FEATURE not in features:
        # First, since pixi takes the features' channels in this order.
        features.insert(0, FEATURE)
    return tomlkit.dumps(document)


def _feature_text(
    stem: list[str], resolution: Resolution, extra: Sequence[Spec], additions: Additions, *, rich: bool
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
            "script": f"{FOLDER}/activate.{'bat' if choice.stack.windows else 'sh'}",
        }
        for platform, choice in resolution.choices.items()
    ]
    return render(
        "feature.toml.j2",
        feature=".".join([*stem, "feature", FEATURE]),
        channels=tomlkit.item(list(dict.fromkeys([*resolution.channels, *additions.channels]))).as_string(),
        tables={"pypi-options": _lines(additions.pypi_options), "tasks": _lines(additions.tasks)},
        cuda="" if rich else cuda_major(resolution),
        targets=targets,
    )


def _not_wheels(specs: Sequence[Spec], choice: Choice) -> list[Spec]:
    """A companion that is pinned as a wheel would bring conda's torch if it were also asked of conda."""
    wheels = {pin.name for pin in choice.wheels} & set(COMPANIONS)
    return [spec for spec in specs if spec.name not in wheels]


def _pypi_entries(choice: Choice, others: Mapping[str, Any]) -> dict[str, Any]:
    """An exact pin of ours replaces the other entry of its name, unless that is a file. A limit is added to it."""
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


def _entry(spec: Spec) -> str:
    fields = {"version": spec.version, "build": spec.build, "channel": spec.channel}
    given = {key: value for key, value in fields.items() if value}
    return _lines({spec.name: given if len(given) > 1 else spec.version})[0]


def _lines(table: Mapping[str, Any]) -> list[str]:
    """One line of TOML for each key."""
    return [f"{tomlkit.key(key).as_string()} = {inline_text(value)}" for key, value in table.items()]


def _check_nothing_else_changed(manifest: Manifest, new: dict[str, Any]) -> None:
    def users_part(data: dict[str, Any]) -> dict[str, Any]:
        pixi = dict(manifest.project.pixi_table(data))
        pixi["feature"] = {name: value for name, value in subtable(pixi, "feature").items() if name != FEATURE}
        return {
            key: value for key, value in pixi.items() if key not in ("workspace", "project", "environments", "tool")
        }

    if users_part(manifest.data) != users_part(new):
        raise ValueError("replacing [feature.provision] would change something else")


def _table(document: Any, *keys: str) -> Any:
    for key in keys:
        document = document[key]
    return document
