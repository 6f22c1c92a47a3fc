"""Run by the Python under examination (3.6 or newer), to import modules or to say what it and its torch are.

    probe.py [--first=MODULE]... [--library=FILE]... [--folder=FOLDER] [--find-only] MODULE...
    probe.py --start=PLAN
    probe.py --describe [--devices] [--torch]

It imports torch only for --torch, and starts the GPU driver only for --devices.
Each answer is printed as soon as it is known, so that a crash or a hang loses only what comes after it.
"""

import faulthandler
import importlib.util
import json
import os
import sys
import sysconfig
from typing import Any, Callable, Dict, List, Sequence

MARK = "provision-probe "


def tell(**facts: object) -> None:
    os.write(ANSWERS, f"\n{MARK}{json.dumps(facts, default=str)}\n".encode())


def finish() -> None:
    tell(step="")
    # Tearing torch down takes a tenth as long as importing it.
    os._exit(0)


def tell_each(**questions: Callable[[], object]) -> None:
    """Report each answer that this release of torch can give."""
    for name, question in questions.items():
        try:
            answer = question()
        except Exception:
            continue
        tell(**{name: answer})


def try_import(module: str, find_only: bool = False) -> bool:
    """Import a module, report the result, and return whether it worked."""
    tell(step=f"importing {module}", importing=module, in_driver=False)
    try:
        origin = find_origin(module)
        if not find_only and (not origin.endswith((".so", ".pyd")) or is_python_module(origin)):
            __import__(module)
    except BaseException as error:
        import traceback

        tell(
            module=module,
            error="".join(traceback.format_exception_only(type(error), error)).strip(),
            missing=(error.name or "") if isinstance(error, ModuleNotFoundError) else "",
            is_import_error=isinstance(error, (ImportError, SyntaxError)),
            traceback=traceback.format_exc(),
        )
        return False
    tell(module=module, origin=origin)
    return True


def find_origin(module: str) -> str:
    """Return the file that a module comes from. Some, such as namespace packages, have none."""
    if sys.modules.get(module):
        return getattr(sys.modules[module], "__file__", None) or ""
    spec = importlib.util.find_spec(module)
    if not spec:
        raise ModuleNotFoundError(f"No module named {module!r}", name=module)
    return spec.origin or ""


def is_python_module(path: str) -> bool:
    """Open a binary, and return whether it has an entry point for Python. A library of torch.ops has none."""
    import ctypes

    return hasattr(ctypes.CDLL(path), "PyInit_" + os.path.basename(path).partition(".")[0])


def option_values(name: str) -> List[str]:
    return [word.partition("=")[2] for word in sys.argv if word.startswith(f"{name}=")]


def import_modules() -> None:
    modules, find_only = [word for word in sys.argv[1:] if not word.startswith("--")], "--find-only" in sys.argv
    first, libraries, folders = map(option_values, ("--first", "--library", "--folder"))
    # A module may parse the command line as it is imported.
    del sys.argv[1:]
    for module in first:
        tell(step=f"importing {module}")
        __import__(module)
    for library in libraries:
        import ctypes

        ctypes.CDLL(library, os.RTLD_GLOBAL)
    for folder in folders:
        os.chdir(folder)
        sys.path.insert(0, folder)
    for module in modules:
        try_import(module, find_only)


class JitNotAllowed(BaseException):
    pass


class OwnCodeNotAllowed(BaseException):
    pass


def refuse_own_code(folder: str) -> None:
    """Stop an import that leads back into the repository, as that of an editable package does."""
    from importlib.machinery import SourceFileLoader

    get_code = SourceFileLoader.get_code

    def get_installed_code(loader: SourceFileLoader, name: str) -> Any:
        path = os.path.realpath(loader.path)
        if path.startswith(folder + os.sep) and not path.startswith(os.path.realpath(sys.prefix)):
            raise OwnCodeNotAllowed(name)
        return get_code(loader, name)

    SourceFileLoader.get_code = get_installed_code


def watch_for_compiles(limit: float, may_compile: bool) -> None:
    """End Python if it takes more than `limit` seconds. A compile stops the clock, and starts it afresh."""
    compiling = []

    def watch(event: str, details: Any) -> None:
        if event == "subprocess.Popen" and "ninja" in str(details[1]) and "--version" not in str(details[1]):
            if not may_compile:
                raise JitNotAllowed("it compiles an extension as it is imported")
            faulthandler.cancel_dump_traceback_later()
            compiling.append(True)
            tell(compiling=str(details[2]))
        elif event == "import" and compiling:
            compiling.clear()
            faulthandler.dump_traceback_later(limit, exit=True)

    faulthandler.dump_traceback_later(limit, exit=True)
    sys.addaudithook(watch)


def keep_bytecode_in_environment() -> None:
    """Write none in the repository. In the environment, it speeds up the next probe and the user's first run."""
    from importlib.machinery import SourceFileLoader

    write = SourceFileLoader.set_data

    def write_if_installed(loader: SourceFileLoader, path: str, data: bytes, **mode: int) -> None:
        if path.startswith(sys.prefix):
            write(loader, path, data, **mode)

    SourceFileLoader.set_data = write_if_installed


def describe_exception(error: BaseException) -> Dict[str, object]:
    import re
    import traceback

    frames = [
        (frame.f_code.co_filename, line, frame.f_globals.get("__name__", "") * (frame.f_code.co_name == "<module>"))
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    missing = (error.name or "") if isinstance(error, ModuleNotFoundError) else ""
    named = re.search(r"(?:from|module) '([\w.]+)'", str(error))
    name = missing.rpartition(".")[0] if missing else named[1] if named else ""
    # A module whose own import failed is no longer among the loaded ones.
    owner = vars(sys.modules[name]) if sys.modules.get(name) else {}
    importing = (file for file, _, module in frames if name and module == name)
    return {
        "kind": type(error).__name__,
        "message": str(error)[-20000:],
        "missing": missing,
        "owner": owner.get("__file__") or next(importing, ""),
        "frames": [frame for frame in frames if not frame[0].startswith(("<", __file__))],
        "statement": traceback.extract_tb(error.__traceback__)[-1].line or "" if frames else "",
    }


def run_steps(steps: List[Dict[str, Any]], names: Dict[str, Any], give_up_without: Sequence[str] = ()) -> bool:
    """Run each statement, whatever became of those before it. Return whether all that are needed passed."""
    import traceback

    passed = True
    for step in steps:
        try:
            source = "\n" * (step["line"] - 1) + step["code"]
            exec(compile(source, step.get("file", names["__file__"]), "exec"), names)
        except BaseException as error:
            # A name that a statement lacks was in a part of the script that is not run.
            is_cut = isinstance(error, NameError) and len(traceback.extract_tb(error.__traceback__)) == 2
            if step["needed"] and not is_cut:
                chain = [error]
                while len(chain) < 10 and (chain[0].__cause__ or chain[0].__context__):
                    chain.insert(0, chain[0].__cause__ or chain[0].__context__)
                tell(fault={"causes": list(map(describe_exception, chain)), "traceback": traceback.format_exc()})
                passed = False
                if isinstance(error, ModuleNotFoundError) and error.name in give_up_without:
                    finish()
    return passed


def start(plan: Dict[str, Any]) -> None:
    """Run a script's imports as Python would. If one fails, try those further down its chain, to learn more."""
    os.chdir(plan["folder"])
    sys.path[:0] = plan["path"]
    sys.argv[:] = [plan["file"]]
    keep_bytecode_in_environment()
    # Many images set PYTHONDONTWRITEBYTECODE, and every round would then compile torch's sources again.
    sys.dont_write_bytecode = sys.dont_write_bytecode and not plan["may_compile"]
    watch_for_compiles(plan["limit"], plan["may_compile"])
    if not plan["may_run_own_code"]:
        refuse_own_code(plan["folder"])
    tell(step="importing")
    names = {"__name__": "__provision__", "__file__": plan["file"], "__package__": plan["package"]}
    if run_steps(plan["steps"], names, plan["give_up_without"]):
        loaded = {vars(each).get("__file__"): each for each in list(sys.modules.values()) if hasattr(each, "__dict__")}
        for path, function in plan["builders"]:
            for module in (each for file, each in loaded.items() if file and os.path.realpath(file) == path):
                tell(building=function)
                run_steps([{"code": f"module.{function}()", "line": 1, "needed": True}], {**names, "module": module})
    else:
        tell(hinting=True)
        run_steps(plan["hints"], {**names, "__file__": "<hint>"})
    files = (vars(each).get("__file__") for each in list(sys.modules.values()) if hasattr(each, "__dict__"))
    tell(files=sorted({os.path.abspath(file) for file in files if isinstance(file, str)}))


def describe_python() -> bool:
    spec = importlib.util.find_spec("torch")
    # A bare folder named torch, which an uninstall can leave, imports without being torch.
    folder = os.path.dirname(spec.origin) if spec and spec.has_location else ""
    paths = sysconfig.get_paths()
    tell(
        python=sys.version_info[:3],
        prefix=sys.prefix,
        base_prefix=sys.base_prefix,
        include=paths["include"],
        site=paths["platlib"],
        scripts=paths["scripts"],
        stdlib=paths["stdlib"],
        extension_suffix=sysconfig.get_config_var("EXT_SUFFIX"),
        path=sys.path,
        # Start-up hooks may have changed the variables.
        environ=dict(os.environ),
        torch_folder=folder,
    )
    return bool(folder)


def describe_devices() -> None:
    """Ask the driver as a CUDA program would, so that CUDA_VISIBLE_DEVICES counts and the numbers are CUDA's."""
    import ctypes

    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return
    count, cuda = ctypes.c_int(), ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(cuda))
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    gpus = []
    for index in range(count.value):
        device, major, minor, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
        gpus.append([name.value.decode(errors="replace"), [major.value, minor.value]])
    tell(devices={"gpus": gpus, "status": status, "cuda": cuda.value})


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def describe_torch() -> None:
    import shutil

    import torch

    tell_each(
        __version__=lambda: str(torch.__version__),
        cuda=lambda: torch.version.cuda,
        hip=lambda: torch.version.hip,
        cxx11_abi=lambda: bool(torch._C._GLIBCXX_USE_CXX11_ABI),
        libstdcxx=lambda: next(
            os.fsdecode(line.split(None, 5)[5])
            for line in read("/proc/self/maps").splitlines()
            if b"/libstdc++.so" in line
        ),
        # The public function answers only where there is a GPU.
        built_for=lambda: torch._C._cuda_getArchFlags().split(),
    )
    tell(step="asking torch for the GPUs", in_driver=True)
    tell_each(sees_gpu=lambda: bool(torch.cuda.is_available()), arch_list=lambda: list(torch.cuda.get_arch_list()))
    # This starts CUDA, which is slow, so it is left to the driver's tools where those can tell.
    if os.environ.get("CUDA_VISIBLE_DEVICES") or not shutil.which("nvidia-smi"):
        tell_each(
            gpus=lambda: [
                [str(torch.cuda.get_device_name(index)), list(map(int, torch.cuda.get_device_capability(index)))]
                for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
            ]
        )


def describe_builder() -> None:
    from torch.utils import cpp_extension

    def include_paths() -> object:
        # The argument was a flag before torch 2.6, and any text is true.
        return list(cpp_extension.include_paths("cuda"))

    def architecture_flags() -> object:
        try:
            return list(cpp_extension._get_cuda_arch_flags())
        except ValueError as error:
            tell(architecture_error=str(error))
            raise

    tell_each(
        cuda_home=lambda: cpp_extension.CUDA_HOME,
        include_paths=include_paths,
        gcc_bounds=lambda: dict(cpp_extension.CUDA_GCC_VERSIONS),
        build_root=lambda: cpp_extension.get_default_build_root(),
    )
    # Without a list, torch would start CUDA on every GPU to answer.
    if os.environ.get("TORCH_CUDA_ARCH_LIST", "") not in ("", "native"):
        tell_each(architecture_flags=architecture_flags)


def describe() -> None:
    has_torch = describe_python()
    # Neither the driver's cache folder nor a bytecode file is to appear on the user's disk.
    os.environ.update(CUDA_CACHE_DISABLE="1", PYTHONDONTWRITEBYTECODE="1")
    if "--devices" in sys.argv:
        tell(step="starting the NVIDIA driver", in_driver=True)
        describe_devices()
    if has_torch and "--torch" in sys.argv and try_import("torch"):
        describe_torch()
        if try_import("torch.utils.cpp_extension"):
            describe_builder()


if __name__ == "__main__":
    ANSWERS = os.dup(1)
    faulthandler.enable()
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(os.path.realpath(__file__))]
    if "--describe" in sys.argv:
        describe()
    elif option_values("--start"):
        start(json.loads(read(option_values("--start")[0])))
    else:
        import_modules()
    finish()
