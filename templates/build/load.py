"""Load the binaries that a JSON plan names, and print a line for each that loads."""

import ctypes
import importlib
import importlib.util
import json
import os
import sys

WINDOWS = sys.platform == "win32"
DRIVER = "nvcuda.dll" if WINDOWS else "libcuda.so.1"


def load(binaries, folder, stubs):
    """Load binaries, given as path and module name, as far as the first that fails."""
    sys.path.insert(0, folder)
    for path, module in binaries:
        try:
            print("\nprovision-loading", load_one(path, module, stubs), flush=True)
        except Exception as error:
            print(f"{type(error).__name__}: {error}")
            sys.exit(1)


def load_one(path, module, stubs):
    try:
        open_binary(path)
    except (OSError, ImportError) as error:
        if lacks_driver(path, error):
            if not stubs:
                return "needs-driver"
            ctypes.CDLL(stubs[0], os.RTLD_GLOBAL)
            open_binary(path)
            return "loaded-with-stub"
        # Its package may prepare for it, by loading another library first.
        try:
            if not os.path.samefile(importlib.import_module(module).__file__, path):
                raise error
        except Exception:
            raise error from None
    return "loaded"


def is_python_module(path):
    """Open a binary, and return whether it has an entry point for Python. A library of torch.ops has none."""
    return hasattr(ctypes.CDLL(path), "PyInit_" + os.path.basename(path).partition(".")[0])


def open_binary(path):
    """Load a binary without its package, whose own start-up may want a GPU or optional dependencies."""
    if is_python_module(path):
        spec = importlib.util.spec_from_file_location(os.path.basename(path).partition(".")[0], path)
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def lacks_driver(path, error):
    if not WINDOWS:
        return DRIVER in str(error)
    # Windows does not say which library is missing.
    with open(path, "rb") as file:
        return DRIVER.encode() in file.read() and not os.path.exists(
            os.path.expandvars(rf"%SystemRoot%\System32\{DRIVER}")
        )


if __name__ == "__main__":
    with open(sys.argv[1], encoding="utf-8") as file:
        details = json.load(file)
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    # First, as in every program that uses an extension: torch decides which C++ library is loaded.
    importlib.import_module("torch")
    load(**details)
