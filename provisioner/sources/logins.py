"""Passwords for indexes: finding them, and handing them to pip and pixi without leaving them anywhere."""

import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from provisioner import process
from provisioner.folders import on_path

Login = tuple[str, str]
"""A user and a password. The user BEARER stands for a token that is sent as it is."""

BEARER = "\0"
_KEYRING_TIMEOUT = 30


def split_login(text: str) -> tuple[str, Login | None]:
    """Return a URL without its fragment, user and password, and the last two."""
    scheme, user, password, rest = re.findall(r"(?s)^(.*?://|)(?:([^/:]*)(?::([^/]*))?@)?([^#]*)", text)[0]
    return scheme + rest, (unquote(user), unquote(password)) if user or password else None


def login_for(url: str, logins: Mapping[str, Login]) -> Login | None:
    """Return the login of the nearest URL above it, or else of another on the same server."""
    same = [other for other in logins if urlsplit(other)[:2] == urlsplit(url)[:2]]
    return logins[max(same, key=lambda other: (url.startswith(other), len(other)))] if same else None


def stored_logins(url: str, user: str) -> Iterator[Login]:
    """Yield what `pixi auth login` and the keyring hold for a server."""
    host = urlsplit(url).hostname or ""
    path = Path(os.environ.get("RATTLER_AUTH_FILE") or os.path.expanduser("~/.rattler/credentials.json"))
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(path.read_bytes())
        yield _from_pixi(stored.get(host) or stored[f"*.{host.partition('.')[2]}"])
    with suppress(ValueError, LookupError, TypeError):
        yield _from_pixi(json.loads(_ask_keyring("get", "rattler", host)))
    for service in (url, urlsplit(url).netloc):
        if user and (password := _ask_keyring("get", service, user)):
            yield user, password
        elif not user and "\n" in (both := _ask_keyring("--mode=creds", "get", service)):
            yield both.splitlines()[0], both.splitlines()[-1]


@contextmanager
def netrc_variables(logins: Mapping[str, Login]) -> Iterator[dict[str, str]]:
    """Give the variables under which pip and pixi find these logins, beside those of the user's own .netrc.

    The file has no name on Linux, and Windows deletes it even if this process is killed.
    """
    by_host = {urlsplit(url).hostname: login for url, login in logins.items() if login[0] != BEARER}
    if not by_host:
        yield {}
        return
    lines = [f"machine {host} login {_word(user)} password {_word(word)}\n" for host, (user, word) in by_host.items()]
    own = b""
    for name in filter(None, (os.environ.get("NETRC"), "~/.netrc", "~/_netrc")):
        with suppress(OSError):
            own = own or Path(name).expanduser().read_bytes()
    with (tempfile.TemporaryFile if sys.platform == "linux" else tempfile.NamedTemporaryFile)() as file:
        # Of two entries for one host, the last counts.
        file.write(own + b"\n" + "".join(lines).encode())
        file.flush()
        yield {"NETRC": f"/proc/{os.getpid()}/fd/{file.fileno()}" if sys.platform == "linux" else file.name}


def _word(text: str) -> str:
    """Quote only where needed, since Python reads quotes in a .netrc from 3.11."""
    return text if re.fullmatch(r'[^\s"\\#]+', text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def _from_pixi(entry: Mapping[str, Mapping[str, str]]) -> Login:
    if "BearerToken" in entry:
        return BEARER, str(entry["BearerToken"])
    return entry["BasicHTTP"]["username"], entry["BasicHTTP"]["password"]


def _ask_keyring(*arguments: str) -> str:
    program = on_path("keyring") or Path(sys.executable).with_name("keyring")
    result = process.run([program, *arguments], timeout=_KEYRING_TIMEOUT)
    return result.output.strip() if result.ok else ""
