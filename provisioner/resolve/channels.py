"""Which channels may be contacted, and in what order a solve takes them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from provisioner.resolve.catalog import CONDA_FORGE
from provisioner.resolve.toolkits import label_version

PYTORCH = "pytorch"
NVIDIA = "nvidia"


@dataclass(frozen=True, kw_only=True)
class Channels:
    named: tuple[str, ...] = ()
    """By --channel, or in a --with spec."""
    workspace: tuple[str, ...] = ()
    """The manifest's own."""
    agreed: tuple[str, ...] = ()
    """Those that the project's stack already uses."""
    for_packages: bool = False
    """Whether the user's own packages may need the named channels."""
    pytorch_index: bool = False
    """Whether PyTorch's index has consent."""

    def lacking_consent(self, channels: Iterable[str]) -> list[str]:
        consented = {vendor(channel) for channel in (*self.named, *self.workspace, *self.agreed)}
        return [channel for channel in channels if vendor(channel) not in consented]

    def ours(self, leading: Sequence[str]) -> tuple[str, ...]:
        """The channels of [feature.provision].

        Priority is strict, so `nvidia` or `pytorch` ahead of conda-forge hides its builds of the same names, and
        conda-forge ahead of a label hides the label's. The user's other channels keep the place that they had.
        """
        before = self.workspace[: self.workspace.index(CONDA_FORGE)] if CONDA_FORGE in self.workspace else ()
        others = [name for name in (*self.named, *before) if not vendor(name) and name != CONDA_FORGE]
        last = [name for name in self.named if name in (NVIDIA, PYTORCH) and self.for_packages]
        return tuple(dict.fromkeys([*leading, *others, CONDA_FORGE, *last]))

    def all(self, leading: Sequence[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.ours(leading), *self.workspace]))


def vendor(channel: str) -> str:
    """`nvidia` for that channel and its labels, `pytorch` for that one, and "" for any other."""
    if channel == NVIDIA or label_version(channel):
        return NVIDIA
    return PYTORCH if channel == PYTORCH else ""
