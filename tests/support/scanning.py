"""The source scan's results, in a form that is short to write."""

from provisioner.port.needs import scan
from tests.support.trees import write_tree

EXTENSION = "from torch.utils.cpp_extension import CUDAExtension\n"


def brief(need):
    system = " on linux" if need.linux_only else " on windows" if need.windows_only else ""
    return (need.package or f"{need.subject} {need.allowed}") + system


def needs_of(root, files, skip=()):
    return [brief(need) for need in scan(write_tree(root, files), skip)]
