"""The client's answers as an index for pip, which by itself asks every index and takes the highest version."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from html import escape
from urllib.parse import quote

from provisioner.errors import ProvisionError, Unreachable
from provisioner.rules.known_packages import is_misleading
from provisioner.sources.client import IndexClient
from provisioner.sources.index import File, is_public
from provisioner.sources.logins import BEARER, login_for, netrc_variables, split_login
from provisioner.sources.loopback import HOST, serve
from provisioner.sources.settings import pip_options


@contextmanager
def index_for_pip(client: IndexClient, environ: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Give the variables under which pip, and each pip that it starts, sees only what the client offers.

    Only pages are served. pip downloads the files from where they are, and checks their hashes. If a source failed,
    its error is raised at the end, whatever pip made of that.
    """
    failures: list[ProvisionError] = []

    def links(name: str) -> list[str]:
        try:
            return [] if failures else [_link(file, client) for file in _offered(client, name)]
        except ProvisionError as error:
            failures.append(error)
            return []

    # pip passes over an empty variable, but takes a blank one for an empty list.
    variables = {"PIP_EXTRA_INDEX_URL": " ", "PIP_FIND_LINKS": " ", "PIP_NO_INDEX": "0"}
    if proxy := pip_options(client.prefix)["proxy"]:
        variables |= {"http_proxy": proxy, "https_proxy": proxy}
    variables["no_proxy"] = ",".join(filter(None, [environ.get("no_proxy") or environ.get("NO_PROXY"), HOST]))
    with serve(links) as address, netrc_variables(client.transport.logins) as logins:
        yield variables | logins | {"PIP_INDEX_URL": address}
    if failures:
        raise failures[0]


def _offered(client: IndexClient, name: str) -> list[File]:
    """Return the owner's files. Unless a source of the user's own has the name, stores and makers' pages add theirs."""
    pinned = client.indexes.pinned.get(name)
    folders = [source for source in ([pinned] if pinned else client.folders) if source.is_local or not client.offline]
    stored = client.files_on(folders, name)
    if client.offline:
        if stored and not (pinned or is_public(name) or client.folders_of(name, stores=False)):
            # A store's public package must not stand in for a private one.
            stored = [] if client.is_on_private_index(name) else stored
        local = (source for source in client.indexes.main if source.is_local)
        return stored or client.files_on(local, name)
    if client.is_private(name):
        return client.files(name)
    if is_misleading(name):
        return []
    for source in (source for source in client.indexes.makers if source.personal):
        with suppress(Unreachable):
            stored += client.listing(source, name) or []
    try:
        return [*stored, *client.files(name)]
    except Unreachable:
        if stored and client.is_default():
            return stored
        raise


def _link(file: File, client: IndexClient) -> str:
    fragment = "".join(f"#{text.replace(':', '=')}" for text in file.stated_hashes)
    url = client.transport.address(file.url)
    # The client may have found a login since pip started. pip hides one that is in a link.
    if (login := login_for(url, client.transport.logins)) and login[0] != BEARER and not split_login(url)[1]:
        url = url.replace("://", f"://{quote(login[0], '')}:{quote(login[1], '')}@", 1)
    attributes = {
        "href": url + fragment,
        "data-requires-python": file.requires_python,
        "data-core-metadata": "true" if file.has_metadata else "",
        "data-yanked": "yanked" if file.yanked else "",
    }
    return "<a " + " ".join(f'{key}="{escape(value)}"' for key, value in attributes.items() if value) + "></a>"
