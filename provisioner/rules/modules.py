"""Which package provides a module. A name is never guessed: the index may hold a stranger's package under it."""

import sys

from provisioner.rules.tables import span, table
from provisioner.rules.versions import Version


def package_of(module: str) -> str:
    """Return the name on the index of a top-level module's package, or nothing where the table does not know it."""
    known = table("modules")
    return module.lower().replace("_", "-") if module in known["same_name"] else str(known["packages"].get(module, ""))


def is_standard(module: str, python: Version) -> bool:
    """Tell whether a module is in the standard library of a Python, which need not be the running one."""
    limited = (versions for versions, modules in table("modules")["standard"].items() if module in modules)
    versions = next(limited, "")
    return python[:2] in span(versions) if versions else module in sys.stdlib_module_names
