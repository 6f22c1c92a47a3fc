"""Where the lock's packages are fetched from."""

from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

from provisioner.project.project import Project
from provisioner.project.pypi import LockedRequirement
from provisioner.rules.packages import Package
from provisioner.sources.mirrors import addresses, mirrored_part, pixi_config, show_sources


def show_downloads(project: Project, packages: Sequence[Package], wheels: Sequence[LockedRequirement] = ()) -> None:
    """A lock can name any host, so each is shown before it is contacted, as is each mirror."""
    config = pixi_config(project.root)
    remote = [wheel.url for wheel in wheels if not wheel.local]
    hosts = [mirrored_part(url, config.mirrors) or "://".join(urlsplit(url)[:2]) for url in remote]
    if urls := [*(package.channel for package in packages), *hosts]:
        show_sources(urls, config, project.root)


def mirrored(url: str, mirrors: Mapping[str, Sequence[str]]) -> str:
    """For conda and pip, which do not read pixi's mirrors and apply none of their own to a lock's URLs."""
    plain = (address for address in addresses(url, mirrors) if address.startswith(("http://", "https://", "file://")))
    return next(plain, url)
