"""Carry out repairs in a Python of the user's. Each package is kept in a checkpoint before it changes."""

import json
import logging
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from provisioner.errors import MachineLacks, NoStack, ProvisionError
from provisioner.extensions import pip, wheels
from provisioner.extensions.session import Session, open_session
from provisioner.extensions.undo import Checkpoint
from provisioner.machine.environment import existing_environment
from provisioner.machine.extensions import InstalledExtension
from provisioner.machine.installation import Installation
from provisioner.portable import restoring
from provisioner.repairs import RecordedRepair
from provisioner.resolve.catalog import ChannelCatalog
from provisioner.resolve.constraints import Constraints
from provisioner.resolve.specs import Spec
from provisioner.resolve.torch_sources import Wheels
from provisioner.rules.known_packages import known_packages
from provisioner.rules.removed_python import equivalents
from provisioner.rules.requirement_syntax import name_in, parse_requirement, parse_requirements, select_for_platform
from provisioner.rules.stack import COMPANIONS, is_stack_package
from provisioner.rules.versions import Version, dotted
from provisioner.rules.wanted import Wanted
from provisioner.scan.package import Package
from provisioner.sources.client import IndexClient
from provisioner.sources.extension import Archive, Extension
from provisioner.sources.index import Source, pytorch_index
from provisioner.workflows.build import BuildRequest, plan_build
from provisioner.workflows.extensions import BuildPlan, build_extensions
from provisioner.workflows.python_diagnosis import PythonDiagnosis
from provisioner.workflows.toolchain import borrow_headers

log = logging.getLogger(__name__)

RESTORED = "provision-restored"
"""The package that restores removed names. Uninstalling it undoes that."""
_NO_DEPS = re.compile(r"\n.*--no-deps")


@dataclass(kw_only=True)
class Mender:
    """One round of repairs."""

    diagnosis: PythonDiagnosis
    checkpoint: Checkpoint
    request: BuildRequest
    """How to build, with no targets."""

    def __post_init__(self) -> None:
        self._examined, self._context = self.diagnosis.examined, self.diagnosis.context
        self._python, self._index = self._examined.python, self.diagnosis.client

    def make(self, repairs: Sequence[RecordedRepair]) -> None:
        def targets(*actions: str) -> list[str]:
            return [each.target.partition(" -C")[0] for each in repairs if each.action in actions]

        companions = [name for name in map(name_in, targets("add", "rebuild")) if name in COMPANIONS]
        added = [text for text in targets("add") if name_in(text) not in companions]
        plain = [text for text in added if _is_for_pip(text)]
        stack = self._examined.stack
        for name in targets("remove"):
            if name.endswith(".dist-info"):
                self.checkpoint.keep(f"-{name}", list(Path(self._python.site, name).iterdir()))
                shutil.rmtree(Path(self._python.site, name))
            else:
                self.checkpoint.keep(name)
                pip.uninstall(self._python.executable, name)
        if companions:
            # PyPI's torch has a label in __version__ too, but not in its metadata.
            is_labelled = "+" in self._examined.installed.versions.get("torch", "")
            self.install_torch(stack.torch, stack.torch_cuda, companions, on_pytorch=is_labelled or stack.windows)
        self._install([*plain, *targets("hold", "upgrade")], again=targets("reinstall"))
        rebuilt = [self._examined.extensions[name] for name in targets("rebuild") if name not in companions]
        self._build([*targets("build"), *(text for text in added if text not in plain)], rebuilt)
        self._restore_names(targets("restore"))
        if targets("copy"):
            self._copy_headers()

    def install_torch(self, torch: Version, cuda: Version, names: Sequence[str], *, on_pytorch: bool) -> None:
        """Install these of torch and its companions, as built for one release and CUDA."""
        stack, consent, address = self._examined.stack, self._context.consent, pytorch_index(cuda)
        if on_pytorch:
            consent.ask_for_addresses([(address, "PyTorch's own wheels")])
        catalog = ChannelCatalog(offline=self._context.offline, indexes=lambda: self._index.indexes)
        source = Wheels(catalog, [cuda] if on_pytorch and consent.use(address) else [])
        builds = source.builds(stack.platform, Constraints.exactly("torch", torch))
        fitting = (each for each in builds if (each.cuda, each.python) == (cuda[:2], stack.python[:2]))
        build = max(fitting, key=lambda each: each.version, default=None)
        pins = build and source.pins(build, stack.platform, [Spec(name) for name in names if name != "torch"])
        if not pins:
            summary = f"no index offers {' and '.join(names)} for torch {dotted(torch)} with CUDA {dotted(cuda)}"
            if address in consent.refused:
                fix = self.request.command("--yes")
                raise MachineLacks(summary, cause="consent-needed", evidence=f"{address} needs your consent", fix=fix)
            raise NoStack(summary, cause="package-not-found")
        chosen = [pin for pin in pins.wheels if pin.name in names]
        pinned = {pin.name: Source(pin.index) for pin in chosen if pin.index}
        indexes = replace(self._index.indexes, pinned={**self._index.indexes.pinned, **pinned})
        index = IndexClient(lambda: indexes, offline=self._context.offline, prefix=self._index.prefix)
        # NVIDIA's wheels for two CUDA majors have files in common.
        for name in self._examined.installed.versions if "torch" in names else ():
            if is_stack_package(name, "pypi"):
                self.checkpoint.keep(name)
        with self._session() as session:
            # With three equals signs, a build for the CPU does not pass for the same version.
            self._put(session, [f"{pin.name}={pin.version}" for pin in chosen], index)
        now = Installation.of(self._python).distributions
        needed = parse_requirements(text for name in names for text in now[name].requires or ())
        others = select_for_platform(needed, stack.platform, stack.python)
        self._install([str(each).partition(";")[0] for each in others if each.name != "torch"])

    def _install(self, texts: Sequence[str], again: Sequence[str] = ()) -> None:
        """Have pip meet requirements. torch and the extensions stay, and other packages move only as they must."""
        if texts or again:
            with self._session() as session:
                present = session.installed()
                held = {*self._examined.extensions, *COMPANIONS} - {canonicalize_name(name_in(text)) for text in texts}
                free = replace(present, locked=present.locked & held)
                self._put(session, [*(pip.resolve(session, texts, free, self._index) if texts else ()), *again])

    def _put(self, session: Session, pins: Sequence[str], index: IndexClient | None = None) -> None:
        if pins:
            log.info("installing %s", ", ".join(pins).replace("===", "=="))
            for pin in pins:
                self.checkpoint.keep(canonicalize_name(name_in(pin)))
            pip.install(session, pins, session.installed(), index or self._index, again=True)

    def _build(self, new: Sequence[str], rebuilt: Sequence[InstalledExtension]) -> None:
        choices = [*map(self.diagnosis.sources_of, rebuilt), *([text.removeprefix("-e ")] for text in new)]
        if not choices:
            return
        present = list(self._examined.installed.versions)
        for each in rebuilt:
            self.checkpoint.keep(each.name, each.binaries)
        for name in (*(each.name for each in rebuilt), *map(name_in, new)):
            for rival in {*known_packages().rivals(name, present), *({name} & set(present))}:
                self.checkpoint.keep(rival)
        in_place = [Path(text.removeprefix("-e ")) for text in new if text.startswith("-e ")]
        for module in (module for folder in in_place for module in Package.at(folder).modules):
            for name in self._examined.installed.having(module):
                self.checkpoint.keep(name)
        for folder in (*in_place, *(each.folder for each in rebuilt if each.editable and each.folder)):
            self.checkpoint.keep_binaries(folder)
        plan = plan_build(replace(self.request, targets=[some[-1] for some in choices]), self._context)
        editable = [
            *(each.editable and each.origin == choices[at][0] for at, each in enumerate(rebuilt)),
            *(text.startswith("-e ") for text in new),
        ]
        chosen = (
            replace(self._choose(plan, some) or target, editable=edit)
            for target, some, edit in zip(plan.extensions, choices, editable, strict=False)
        )
        build_extensions(replace(plan, extensions=list(chosen)), self._context.reporter)

    def _choose(self, plan: BuildPlan, choices: Sequence[str]) -> Extension | None:
        """Of a known package's releases, take the nearest that is prebuilt, or else the nearest that can work."""
        row = known_packages().special(name_in(choices[0])) if choices[1:] else None
        if not row:
            return None
        assert plan.by_name
        stack = self._examined.stack
        wanted = (text for text in choices if not Wanted.of(row, Requirement(text), stack, keep_variant=True).refusal())
        possible = [Extension(source=Archive(text)) for text in wanted]
        prebuilt = (each for each in possible[:2] if plan.by_name and plan.by_name.is_prebuilt(each))
        return next(prebuilt, None if row.prebuilt else next(iter(possible), None))

    def _restore_names(self, names: Sequence[str]) -> None:
        if not names:
            return
        earlier = self._examined.installed.distributions.get(RESTORED)
        everything = sorted({*names, *json.loads((earlier and earlier.read_text("names.json")) or "[]")})
        stem, module = f"{RESTORED.replace('-', '_')}-1", "_provision_restoring"
        files = {
            f"{module}.py": Path(restoring.__file__).read_text(encoding="utf-8"),
            f"{module}.pth": f"import {module}; {module}.install({equivalents(everything)!a})\n",
            f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {RESTORED}\nVersion: 1\n",
            f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{stem}.dist-info/names.json": json.dumps(everything),
        }
        self.checkpoint.keep(RESTORED)
        with self._session() as session:
            for name, text in files.items():
                (path := session.scratch / "restored" / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")
            wheels.pack(
                session.scratch / "restored", wheel := session.scratch / f"{stem}-py3-none-any.whl", compress=False
            )
            pip.install_wheel(session, wheel, self._index)

    def _copy_headers(self) -> None:
        borrowed, python = Path(borrow_headers(self._python, self._context)), self._python
        places = {"include": Path(python.include), "libs": Path(python.base_prefix, "libs")}
        copies = {
            place / file.relative_to(borrowed / name): file
            for name, place in places.items()
            for file in (borrowed / name).rglob("*.*")
        }
        new = {copy: file for copy, file in copies.items() if not copy.exists()}
        self.checkpoint.keep("-headers", new)
        for copy, file in new.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)

    @contextmanager
    def _session(self) -> Iterator[Session]:
        environment = existing_environment(self._python.executable, os.environ)
        with open_session(environment, self._python, self._examined.probed.prober.log.with_name("pip.log")) as session:
            try:
                yield session
            except ProvisionError as error:
                # pip's failures are worded for `build`.
                error.findings = [each.with_fix(_NO_DEPS.sub("", each.fix)) for each in error.findings]
                raise


def _is_for_pip(text: str) -> bool:
    requirement = parse_requirement(text)
    is_torchs = bool(
        requirement and is_stack_package(canonicalize_name(requirement.name), "pypi") and requirement.specifier
    )
    return bool(requirement and not requirement.url and (is_torchs or not known_packages().special(requirement.name)))
