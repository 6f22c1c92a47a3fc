"""What create, update, add and remove were asked for, and the same command written again as advice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from provisioner.resolve.request import Request
from provisioner.resolve.specs import parse_spec
from provisioner.rules.versions import dotted
from provisioner.workflows.context import Context

_VERSIONS = ("cuda", "torch", "python", "gcc")


@dataclass(frozen=True, kw_only=True)
class Change:
    """The flags of create, update, add and remove that are not in `Context`."""

    fields: Mapping[str, Any] = field(default_factory=dict)
    """The fields of the request that the command line sets."""
    toolkit_folder: str = ""
    requirements: bool | None = None
    """Whether to lock the repository's requirements. None keeps the stored choice, and means yes in a new project."""
    port: bool | None = None
    install: bool = True
    build: bool = False
    find_links: Sequence[str] = ()
    entry_points: Sequence[str] = ()
    force: bool = False
    """Whether CUDA packages are compiled even where a prebuilt one fits."""
    names_stack: bool = False
    """Whether the command is about one stack, so that no other is installed in its place."""


def merge_request(stored: Request, fields: Mapping[str, Any], *, afresh: bool) -> Request:
    """Add to the stored packages, channels and platforms, and replace the other fields.

    With `afresh`, as in create, platforms are replaced too, and a new version drops the other versions.
    """
    if not afresh:
        fields = {**fields, "platforms": tuple(dict.fromkeys((*stored.platforms, *fields.get("platforms", ()))))}
    if afresh and {*_VERSIONS, "toolkit"} & set(fields):
        stored = replace(stored, cuda=(), torch=(), python=(), gcc=(), toolkit="")
    new = fields.get("packages", ())
    replaced = {parse_spec(each).name for each in new}
    packages = (*(each for each in stored.packages if parse_spec(each).name not in replaced), *new)
    channels = tuple(dict.fromkeys((*stored.channels, *fields.get("channels", ()))))
    return replace(replace(stored, **fields), packages=packages, channels=channels)


def list_dropped(stored: Request, request: Request) -> list[str]:
    """Return the stored versions and platforms that a new request no longer has."""
    versions = [f"{name} {dotted(getattr(stored, name))}" for name in _dropped_versions(stored, request)]
    return versions + [each for each in stored.platforms if each not in request.platforms]


def _dropped_versions(stored: Request, request: Request) -> list[str]:
    return [name for name in _VERSIONS if getattr(stored, name) and not getattr(request, name)]


@dataclass(frozen=True, kw_only=True)
class CommandLine:
    """The command that the user is running. add and remove suggest an update."""

    verb: Literal["create", "update"]
    change: Change
    context: Context
    stored: Request
    asked: Request
    """The stored request with the command line's changes."""
    arguments: Sequence[str] = ()

    def with_flags(self, *more: str) -> str:
        return self.with_request(self.asked, *more)

    def with_request(self, suggested: Request, *more: str) -> str:
        """Write the same command for another request, and with more flags."""
        rest = [*more, *(flag for flag in self._switches() if flag not in more), *self.arguments]
        if "--stack" in more:
            # A further stack has nothing stored.
            return suggested.command("create", *rest)
        # A flag that is left out changes nothing, unless create is given another version.
        starts_afresh = self.verb == "create" and any(getattr(suggested, name) for name in (*_VERSIONS, "toolkit"))
        dropped = [] if starts_afresh else _dropped_versions(self.stored, suggested)
        dropped += ["driver"] if self.stored.driver and not suggested.driver else []
        freed = [word for name in dropped for word in (f"--{name}", "any")]
        if self.verb == "update":
            unchanged = [name for name, value in vars(suggested).items() if value == getattr(self.stored, name)]
            suggested = replace(suggested, **{name: getattr(Request(), name) for name in unchanged})
        elif self.change.toolkit_folder and suggested.cuda == self.asked.cuda:
            suggested = replace(suggested, toolkit=self.change.toolkit_folder)
        return suggested.command(self.verb, *freed, *rest)

    def _switches(self) -> list[str]:
        change, context = self.change, self.context
        switches = {
            **{f"--{name}": change.fields.get(name) is True for name in ("scan", "ccache")},
            **{f"--no-{name}": change.fields.get(name) is False for name in ("scan", "ccache")},
            "--port": change.port is True,
            "--no-port": change.port is False,
            "--requirements": change.requirements is True,
            "--no-requirements": change.requirements is False,
            "--build": change.build,
            "--force": change.force,
            "--dry-run": context.dry_run,
            "--no-install": not change.install,
            "--no-verify": not context.verify,
            "--offline": context.offline,
            "--install-msvc": context.install_msvc,
            "--yes": context.yes,
        }
        return [
            *(flag for flag, given in switches.items() if given),
            *(f"--find-links={each}" for each in change.find_links),
            *(f"--entry={each}" for each in change.entry_points),
        ]
