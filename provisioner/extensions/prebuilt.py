"""Find a prebuilt wheel that fits a stack. Wheels are read, and none of their code runs."""

import logging
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version as Release

from provisioner.errors import Unreachable
from provisioner.extensions.requirements import allows_installed
from provisioner.folders import user_cache
from provisioner.machine.binaries import is_binary, read_binary
from provisioner.redact import redact
from provisioner.rules.binary_fit import BinaryFacts, Host, binaries_misfit, cuda_distance, device_code, label_misfit
from provisioner.rules.known_packages import Page
from provisioner.rules.requirement_syntax import parse_requirements, select_for_platform
from provisioner.rules.versions import Version, dotted
from provisioner.rules.wanted import Wanted
from provisioner.sources.index import File, Source, pytorch_index
from provisioner.state import read_note, write_note

if TYPE_CHECKING:
    from provisioner.sources.client import IndexClient

log = logging.getLogger(__name__)

MOST_DOWNLOADS = 3
"""From one place, for one package."""
MAX_UNPACKED_GB = 10
_MOST_METADATA = 12
_MOST_REASONS = 3
_NEWEST_RELEASES = 3
_SMALL_BYTES = 20_000_000


@dataclass(frozen=True, kw_only=True)
class Prebuilt:
    file: File
    origin: str
    """Where it is offered, for a message."""
    on_index: bool = False
    sha256: str = ""
    """Empty, like what follows, for a large wheel that a dry run did not download."""
    requires: Sequence[str] = ()
    binaries: Sequence[BinaryFacts] = ()

    @property
    def glibc(self) -> Version:
        return max((binary.glibc for binary in self.binaries), default=())


@dataclass(frozen=True, kw_only=True)
class WheelSearch:
    """Each search yields the wheels that fit, the best first, and says why it passes over others."""

    wanted: Wanted
    host: Host
    index: "IndexClient"
    downloads: Path
    dry_run: bool = False

    def in_links(self, links: Sequence[str]) -> Iterator[Prebuilt]:
        """Search the folders and pages of --find-links. A collection may have a page for each package."""
        for url in links:
            place = Source(url, flat=True, place="--find-links")
            files = self.index.listing(place, self.wanted.name)
            if not files and not url.endswith((".html", ".htm")):
                files = self.index.listing(replace(place, url=url.rstrip("/"), flat=False), self.wanted.name)
            yield from self._fitting(files or (), self.index.describe(url), label=url)

    def on_index(self) -> Iterator[Prebuilt]:
        wanted = self.wanted
        files = self.index.files(wanted.name) if wanted.is_on_index else []
        is_plain = not (wanted.package.is_special or wanted.package.prebuilt)
        if is_plain:
            # Nothing says that an old wheel is as good as newer sources.
            suited = (file for file in self._allowed(files) if file.suits(self.host.stack.python))
            newest = max((Release(file.release.public) for file in suited), default=None)
            files = [file for file in files if Release(file.release.public) == newest]
        has_sources = any(not file.tags for file in files) or not self.index.is_private(wanted.name)
        needs_code = is_plain and has_sources
        for found in self._fitting(files, self.index.origin_of(wanted.name) if files else "", needs_code=needs_code):
            yield replace(found, on_index=True)

    def on_pages(self, may_contact: Callable[[Page], bool]) -> Iterator[Prebuilt]:
        """Search the makers' own pages. One that cannot be read is passed over."""
        for page in filter(may_contact, self.wanted.pages()):
            versions = self._versions() if "{version}" in page.url else []
            try:
                for url in self.wanted.page_urls(page, versions, _pytorch_index_for(page)):
                    files = self.index.listing(Source(url, flat=True, may_be_absent=True), self.wanted.name)
                    yield from self._fitting(files or (), url)
                log.info("%s has no wheel of %s that fits", page_address(page), self.wanted)
            except Unreachable as error:
                log.info("passed over %s: it cannot be read", page_address(page))
                log.debug("%s", error.findings[0].evidence)

    def download(self, file: File, sha256: str = "") -> tuple[Path, str]:
        """Return a wheel's file and its hash. It is downloaded once."""
        path = self.downloads / PurePosixPath(file.name).name
        if path.exists() and sha256:
            return path, sha256
        if not file.url.startswith("file:"):
            log.info("downloading %s", file.name)
        with path.open("wb") as stream:
            return path, self.index.transport.copy(
                file.url, [f"sha256:{sha256}"] if sha256 else file.stated_hashes, stream
            )

    def _allowed(self, files: Iterable[File]) -> list[File]:
        wanted, pinned = self.wanted, self.wanted.is_capped
        allowed = [file for file in files if wanted.allows(file.release) and (pinned or not file.yanked)]
        return [file for file in allowed if wanted.limits.prereleases or not file.release.is_prerelease]

    def _versions(self) -> list[str]:
        """Return the releases whose pages to try, the newest first."""
        wanted = self.wanted
        exact = [clause.version for clause in wanted.limits if clause.operator == "==" and "*" not in clause.version]
        listed = [file.release for file in self._allowed(self.index.files(wanted.name))] if wanted.is_on_index else []
        listed += filter(wanted.allows, map(Release, wanted.package.versions))
        return [*map(str, sorted(set(listed), reverse=True)[:_NEWEST_RELEASES])] or exact

    def _fitting(
        self, files: Iterable[File], origin: str, *, label: str = "", needs_code: bool = False
    ) -> Iterator[Prebuilt]:
        stack = self.host.stack
        offered = [file for file in files if file.tags]
        if offered and not self._allowed(offered):
            newest = ", ".join(map(str, sorted({Release(file.release.public) for file in offered})[-4:]))
            log.info("%s has no wheel of %s for this stack; its newest are %s", origin, self.wanted, newest)
        wheels = self._allowed(offered)
        usable = [file for file in wheels if file.suits(stack.python) and file.runs_on(stack.platform, (99,))]
        if wheels and not usable:
            python = dotted(stack.python[:2])
            log.info("%s has no wheel of %s for Python %s on %s", origin, self.wanted, python, stack.platform)
        usable.sort(key=lambda file: (Release(file.release.public), -cuda_distance(file.name, stack)), reverse=True)
        by_name = {file: self._why_not_by_name(file, label, needs_code) for file in usable}
        promising = [file for file in usable if not by_name[file]]
        downloads = 0
        for file in promising[:_MOST_METADATA]:
            # A local file is read whole in a moment.
            stated = None if file.url.startswith("file:") else self.index.requirements(file)
            if not (why := self._why_not_by_requirements(stated or ())):
                downloads += not file.url.startswith("file:")
                found, why = self._inspect(Prebuilt(file=file, origin=origin), needs_code)
            if why:
                log.info("passed over %s: %s", file.name, why)
            else:
                yield found
            if downloads == MOST_DOWNLOADS:
                break
        for file in [file for file in usable if by_name[file]][:_MOST_REASONS]:
            log.info("passed over %s: %s", file.name, by_name[file])

    def _why_not_by_name(self, file: File, label: str, needs_code: bool) -> str:
        glibc = file.oldest_glibc(self.host.stack.platform)
        if self.host.glibc and glibc > self.host.glibc:
            return f"it needs glibc {dotted(glibc)}, and there is {dotted(self.host.glibc)}"
        if (needs_code or self.wanted.package.kernels) and all(tag.platform == "any" for tag in file.tags):
            return "it has no compiled code"
        # Some makers say what a wheel is for only in its page's address.
        in_address = "".join(re.findall(r"/cu[0-9]{3}/torch[0-9.]+/|/torch-[0-9.]+[+_]cu[0-9]{3}", label))
        misfit = label_misfit(file.release.local or in_address, self.host)
        return misfit.reason if misfit else ""

    def _why_not_by_requirements(self, requirements: Iterable[Requirement]) -> str:
        stack = self.host.stack
        held = {"torch": dotted(stack.torch), "numpy": self.host.numpy}
        for requirement in select_for_platform(requirements, stack.platform, stack.python):
            present = held.get(name := canonicalize_name(requirement.name))
            if present and not allows_installed(requirement, present):
                return f"it needs {name}{requirement.specifier}, and there is {present}"
        return ""

    def _inspect(self, found: Prebuilt, needs_code: bool) -> tuple[Prebuilt, str]:
        """Return a wheel with its contents, and why it does not fit."""
        file, package = found.file, self.wanted.package
        sha256 = file.hashes.get("sha256", "")
        contents = read_note(_note(sha256)) if re.fullmatch("[0-9a-f]{64}", sha256) else None
        if not contents:
            if self.dry_run and not file.url.startswith("file:") and self.index.size(file.url) > _SMALL_BYTES:
                return found, ""
            path, sha256 = self.download(file)
            try:
                contents = _read_wheel(path)
            except (zipfile.BadZipFile, ValueError) as error:
                return found, f"it cannot be read: {error}"
            write_note(_note(sha256), contents)
        binaries = [BinaryFacts(**{**each, "glibc": tuple(each["glibc"])}) for each in contents["binaries"]]
        found = replace(found, sha256=sha256, requires=contents["requires"], binaries=binaries)
        if misfit := binaries_misfit(binaries, self.host, package):
            return found, misfit.reason
        if needs_code and not device_code(binaries):
            return found, "it has no device code"
        return found, self._why_not_by_requirements(parse_requirements(found.requires))


def page_address(page: Page) -> str:
    """Return the part of a page's address that is the same for every stack. Consent is given to that."""
    url = page.url.replace("{pytorch}", _pytorch_index_for(page))
    return redact(url.partition("{")[0].rpartition("/")[0] if "{" in url else url).removesuffix("/expanded_assets")


def _pytorch_index_for(page: Page) -> str:
    return pytorch_index() if "{pytorch}" in page.url else ""


def _note(sha256: str) -> Path:
    return user_cache() / "sources" / "wheels" / sha256[:32]


def _read_wheel(path: Path) -> dict[str, Any]:
    """Return a wheel's requirements, and the facts of its binaries."""
    binaries = []
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_GB * 1e9:
            raise ValueError(f"it holds more than {MAX_UNPACKED_GB} GB")
        metadata = [name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name)]
        if not metadata:
            raise ValueError("it has no METADATA")
        for member in filter(is_binary, archive.namelist()):
            binary = Path(archive.extract(member, scratch))
            binaries.append(asdict(read_binary(binary, PurePosixPath(re.sub(r"^[^/]+\.data/\w+/", "", member)))))
            binary.unlink()
        return {"requires": [*parse_email(archive.read(metadata[0]))[0].get("requires_dist", [])], "binaries": binaries}
