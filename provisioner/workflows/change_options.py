"""What a create, update, add or remove is asked to do, and how that changes the stored request."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from provisioner.pixi.lock import Lock
from provisioner.project.manifest import Manifest
from provisioner.project.settings import Settings
from provisioner.resolve.request import Request
from provisioner.resolve.specs import parse_spec
from provisioner.rules.versions import dotted
from provisioner.workflows.context import Context

_VERSIONS = ("cuda", "torch", "python", "gcc")


def merged(stored: Request, changes: Mapping[str, Any], *, afresh: bool) -> Request:
    """Packages, channels and platforms are added to, and the rest is replaced.

    With `afresh`, as in create, platforms are replaced too, and a new version drops the other versions.
    """
    if not afresh:
        changes = {**changes, "platforms": tuple(dict.fromkeys((*stored.platforms, *changes.get("platforms", ()))))}
    if afresh and {*_VERSIONS, "toolkit"} & set(changes):
        stored = replace(stored, cuda=(), torch=(), python=(), gcc=(), toolkit="")
    new = changes.get("packages", ())
    replaced = {parse_spec(each).name for each in new}
    packages = (*(each for each in stored.packages if parse_spec(each).name not in replaced), *new)
    channels = tuple(dict.fromkeys((*stored.channels, *changes.get("channels", ()))))
    return replace(replace(stored, **changes), packages=packages, channels=channels)


def dropped(stored: Request, request: Request) -> list[str]:
    """The stored versions and platforms that a new request no longer has."""
    versions = [
        f"{name} {dotted(old)}" for name in _VERSIONS if (old := getattr(stored, name)) and not getattr(request, name)
    ]
    return versions + [each for each in stored.platforms if each not in request.platforms]


def changes_only(suggested: Request, stored: Request) -> Request:
    same = {name: value for name, value in vars(Request()).items() if getattr(suggested, name) == getattr(stored, name)}
    return replace(suggested, **same)


def freeing(suggested: Request, stored: Request, *, afresh: bool) -> list[str]:
    """The flags that drop what is stored and not suggested, since a flag that is left out changes nothing."""
    if afresh and any(getattr(suggested, name) for name in (*_VERSIONS, "toolkit")):
        return []
    freed = [name for name in _VERSIONS if getattr(stored, name) and not getattr(suggested, name)]
    return [word for name in freed for word in (f"--{name}", "any")]


@dataclass(frozen=True, kw_only=True)
class DependencyEdit:
    """Of the user's own dependencies. The change's manifest and stored settings already hold it."""

    saved: Manifest
    """The manifest as it is on disk."""
    with_versions: Callable[[Manifest, Lock], Manifest] = lambda manifest, lock: manifest
    """Writes the versions that were locked as the new dependencies' lower limits."""


@dataclass(frozen=True, kw_only=True)
class ChangeOptions:
    changes: Mapping[str, Any] = field(default_factory=dict)
    """The fields of the request that the command line sets."""
    toolkit_folder: str = ""
    install: bool = True
    requirements: bool | None = None
    """None leaves a project as it is, and locks those of a new one."""
    port: bool | None = None
    build: bool = False


@dataclass(frozen=True, kw_only=True)
class Change:
    verb: Literal["create", "update"]
    manifest: Manifest
    stored: Settings
    request: Request
    """The stored request with the command line's changes."""
    keep_stack: bool
    """Whether to stay with the locked CUDA and torch if they still fit."""
    options: ChangeOptions
    context: Context
    arguments: Sequence[str] = ()
    """create's folder, for the commands that are suggested."""
    edit: DependencyEdit | None = None

    def command(self, suggested: Request, *more: str) -> str:
        """The command that the user is running, with another request."""
        freed = freeing(suggested, self.stored.request, afresh=self.verb == "create")
        if self.verb == "update":
            suggested = changes_only(suggested, self.stored.request)
        elif self.options.toolkit_folder and suggested.cuda == self.request.cuda:
            suggested = replace(suggested, toolkit=self.options.toolkit_folder)
        options, context = self.options, self.context
        flags = {
            **{f"--{name}": options.changes.get(name) is True for name in ("scan", "ccache")},
            **{f"--no-{name}": options.changes.get(name) is False for name in ("scan", "ccache")},
            "--port": options.port is True,
            "--no-port": options.port is False,
            "--requirements": options.requirements is True,
            "--no-requirements": options.requirements is False,
            "--build": options.build,
            "--dry-run": context.dry_run,
            "--no-install": not options.install,
            "--no-verify": not context.verify,
            "--offline": context.offline,
            "--install-msvc": context.install_msvc,
            "--yes": context.yes,
        }
        given = [flag for flag, on in flags.items() if on and flag not in more]
        return suggested.command(self.verb, *freed, *more, *given, *self.arguments)
