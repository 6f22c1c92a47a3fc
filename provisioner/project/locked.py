"""A project as it is committed: manifest, lock and plans together."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from packaging.utils import canonicalize_name

from provisioner.checks.preflight import Needs
from provisioner.errors import BadInput, MachineLacks
from provisioner.findings import Finding
from provisioner.pixi.lock import Lock, read_lock
from provisioner.pixi.text import LOCK
from provisioner.portable.plan import Plan, host_platform
from provisioner.project.generated import read_plans
from provisioner.project.manifest import Manifest
from provisioner.project.project import Project
from provisioner.project.settings import Settings
from provisioner.resolve.request import Request
from provisioner.rules.packages import Package, judge_packages, stack_of
from provisioner.rules.stack import PLATFORMS, Gpu, Stack
from provisioner.rules.versions import version

# Compromises that the resolver weighed and showed when it chose the stack.
_SETTLED = ("cuda-torch-version-mismatch", "torch-too-old-for-gpu", "nvcc-too-old-for-gpu", "binary-missing-gpu-arch")


def in_install_order(packages: Mapping[str, Package]) -> list[Package]:
    """Sort packages after their dependencies, since an install without a solve links them in the order given."""
    ordered: list[Package] = []
    seen = set()

    def visit(name: str) -> None:
        if name in packages and name not in seen:
            seen.add(name)
            # python and pip depend on each other, and pip cannot be linked first.
            for needed in sorted(set(dependencies_of(packages[name])) - ({"pip"} if name == "python" else set())):
                visit(needed)
            ordered.append(packages[name])

    for name in sorted(packages):
        visit(name)
    return ordered


def dependencies_of(package: Package) -> dict[str, str]:
    found: dict[str, str] = {}
    for spec in package.depends:
        if match := re.match(r"([\w.+-]+)\s*([^\s\[]*)", spec):
            found.setdefault(match[1].lower(), match[2] or "*")
    return dict(sorted(found.items()))


@dataclass(frozen=True, kw_only=True)
class Locked:
    """The stack that `project.stack_name` names. Its lock and its plans are keyed by platform."""

    manifest: Manifest
    settings: Settings
    lock: Lock
    plans: Mapping[str, Plan]

    @classmethod
    def read(cls, project: Project) -> "Locked":
        manifest = Manifest.read(project)
        if not manifest.settings:
            raise BadInput(
                f"there is no provision project in {project.root}", cause="no-project", fix="provision create"
            )
        return cls(
            manifest=manifest,
            settings=manifest.settings,
            lock=read_lock(project.lock, project.stack_name),
            plans=read_plans(project),
        )

    @property
    def project(self) -> Project:
        return self.manifest.project

    def every_stack(self) -> list["Locked"]:
        """Read the project's stacks, the main one first."""
        return [
            self if name == self.project.stack_name else Locked.read(self.project.with_stack(name))
            for name in self.manifest.stack_names
        ]

    def on_host(self) -> Needs:
        """Return what the stack needs of this machine. Raise if it is not for this platform."""
        host = host_platform()
        return Needs(
            plan=host_plan(self),
            stack=self.stack(host),
            request=self.settings.request,
            packages=self.lock.packages.get(host, {}),
            toolkit_choice=self.project.toolkit_choice,
        )

    def stack(self, platform: str) -> Stack:
        return stack_of(self.lock.packages.get(platform, {}), self._known(platform), self.wheel_versions(platform))

    def stack_for_named_gpus(self, platform: str) -> Stack:
        """Return the stack with only the GPUs that were named or found. No package has to serve all the defaults."""
        return replace(self.stack(platform), gpus=self.settings.request.gpus)

    def findings(self, platform: str) -> list[Finding]:
        """Check one platform's packages against the rules."""
        found = judge_packages(
            self.lock.packages.get(platform, {}), self.wheel_versions(platform), self._known(platform)
        )
        return [
            replace(finding, summary=f"{LOCK}, {platform}: {finding.summary}")
            for finding in found
            if finding.severity == "error" or finding.cause not in _SETTLED
        ]

    def wheel_versions(self, platform: str) -> dict[str, str]:
        return {canonicalize_name(name): wheel.version for name, wheel in self.lock.wheels.get(platform, {}).items()}

    def _known(self, platform: str) -> Stack:
        plan = self.plans[platform]
        return Stack(
            platform=platform,
            cuda=version(plan.cuda) if plan.toolkit == "system" else (),
            gpus=tuple(
                Gpu(capability=version(entry), suffix=entry.lstrip("0123456789.")) for entry in plan.architectures
            ),
        )


def host_plan(locked: Locked) -> Plan:
    host = host_platform()
    if host not in locked.plans:
        adding = Request(platforms=(*locked.plans, host)).command("update")
        raise MachineLacks(
            f"this project has no stack for {host}",
            cause="platform-missing",
            evidence=f"it is locked for {', '.join(locked.plans)}"
            + ("" if host in PLATFORMS else f"; {host} has no CUDA"),
            fix=adding if host in PLATFORMS else "",
        )
    return locked.plans[host]
