"""Read TOML as pixi does, on every Python that we support."""

import sys
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

TOMLDecodeError = tomllib.TOMLDecodeError


def loads(text: str) -> dict[str, Any]:
    """Parse TOML. The fast standard reader lacks TOML 1.1 before Python 3.15, so tomlkit gets a second try."""
    try:
        return tomllib.loads(text)
    except TOMLDecodeError as error:
        import tomlkit
        from tomlkit.exceptions import TOMLKitError

        try:
            return tomlkit.parse(text).unwrap()
        except (TOMLKitError, ValueError):
            raise error from None
