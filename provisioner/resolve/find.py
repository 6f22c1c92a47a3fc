"""The order in which the sources of torch are tried."""

from collections.abc import Callable

from provisioner.errors import Unreachable
from provisioner.resolve.find_conda import find_conda
from provisioner.resolve.find_wheels import find_wheels
from provisioner.resolve.finder import Ask, Blocked, Finder
from provisioner.resolve.search import Resolution
from provisioner.resolve.torch.wheels import Wheels
from provisioner.resolve.wants import Wants


def find(finder: Finder, wants: Wants, ask: Ask | None = None) -> Resolution | None:
    """conda where it meets every want, else wheels, else conda's torch with its companions from wheels.

    Without `ask`, only what already has consent is read. Raises Blocked where consent could help.
    """
    if finder.request.torch_from == "wheels":
        return find_wheels(finder, wants, ask)
    blocks = []
    try:
        if found := find_conda(finder, wants, ask):
            return found
    except Blocked as block:
        blocks.append(block)
    others: list[Callable[[], Resolution | None]] = (
        [] if finder.request.torch_from else [lambda: find_wheels(finder, wants, ask)]
    )
    if any(wants.companions(platform) for platform in wants.platforms if platform != "win-64"):
        others.append(lambda: find_conda(finder, wants, None, Wheels(finder.catalog)))
    for other in others:
        try:
            if not finder.unread and (found := other()):
                return found
        except Blocked as block:
            blocks.append(block)
        except Unreachable as failure:
            finder.unread.append(failure)
    if blocks:
        raise blocks[0]
    return None
