"""Under --port, each Python of the environment runs this at its start. It changes a module only as that is imported.

It restores removed names, and gives torch's JIT builds the ported copies of their sources.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterable

JIT = "torch.utils.cpp_extension"
PORTED = ("provision", "ported", "index.json")
"""In the environment: each ported folder's original files with their digests, and the folder of its copy."""


class Restorer:
    """A finder for sys.meta_path."""

    def __init__(self, equivalents: Iterable[tuple[str, str]]) -> None:
        self.names: dict[str, dict[str, str]] = {JIT: {}}
        for name, expression in equivalents:
            module, _, last = name.rpartition(".")
            self.names.setdefault(module, {})[last] = expression
        # A removed module may also be reached as an attribute of its package.
        for module in [each for each in self.names if "." in each and each != JIT]:
            package, _, last = module.rpartition(".")
            self.names.setdefault(package, {}).setdefault(last, f"m({module!r})")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.names:
            return None
        finders = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if not spec:
            from importlib.machinery import ModuleSpec

            # A library that is not installed stays missing.
            was_removed = name == "pipes" or ("." in name and name != JIT)
            return ModuleSpec(name, self) if was_removed else None  # type: ignore[arg-type]
        if hasattr(spec.loader, "get_source") and not isinstance(spec.loader, type):
            run = spec.loader.exec_module

            def run_and_restore(module: Any) -> None:
                run(module)
                self.exec_module(module)

            spec.loader.exec_module = run_and_restore
        return spec

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        names, earlier = self.names.get(module.__name__, {}), vars(module).get("__getattr__")

        def find(name: str) -> Any:
            if name in names:
                return evaluate(names[name])
            if earlier:
                return earlier(name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        if "*" in names and module.__loader__ is self:
            vars(module).update(item for item in vars(evaluate(names["*"])).items() if not item[0].startswith("__"))
        elif names:
            module.__getattr__ = find
        if "__version__[:3]" in names:
            module.__version__ = LongVersion(module.__version__)
        if module.__name__ == JIT:
            module.load = with_ported_sources(module.load)


class LongVersion(str):
    """A version from 0.10 on. Its first three characters would otherwise pass for 0.1 or 0.2."""

    def __getitem__(self, key: Any) -> str:
        is_cut = key in (slice(3), slice(0, 3)) and self.startswith("0.") and str(self)[3:4].isdigit()
        return "0.9" if is_cut else str(self)[key]


def evaluate(expression: str) -> Any:
    from importlib import import_module

    return eval(expression, {"m": import_module})


def with_ported_sources(load: Callable[..., Any]) -> Callable[..., Any]:
    from functools import wraps

    @wraps(load)
    def load_ported(name: str, sources: Any, *given: Any, **named: Any) -> Any:
        copies = ported_copies()
        listed = [sources] if isinstance(sources, str) else sources
        return load(name, [copies.get(digest(each), each) for each in listed], *given, **named)

    return load_ported


def ported_copies() -> dict[str, str]:
    """Map each source's digest to its copy. Some projects compile a copy of their own, so a path would not do.

    A folder counts only while none of its files has been edited.
    """
    import json
    import os

    index = os.path.join(sys.prefix, *PORTED)
    if not os.path.isfile(index):
        return {}
    with open(index, encoding="utf-8") as file:
        folders = json.load(file)
    current = (files for files in folders if all(digest(original) == old for original, old, _ in files))
    return {old: copy for files in current for _, old, copy in files}


def digest(path: str) -> str:
    import hashlib
    import os

    if not os.path.isfile(path):
        return ""
    with open(path, "rb") as file:
        return hashlib.sha256(file.read()).hexdigest()


def install(equivalents: Iterable[tuple[str, str]]) -> None:
    # A venv's .pth files are run twice.
    sys.meta_path[:] = [each for each in sys.meta_path if type(each).__name__ != Restorer.__name__]
    restorer = Restorer(equivalents)
    sys.meta_path.insert(0, restorer)
    for name in restorer.names.keys() & sys.modules.keys():
        restorer.exec_module(sys.modules[name])
