"""Record what a build's Python code asks of the machine: files, folders, variables, modules and programs on PATH.

Each event is [kind, subject, asker, detail...]. The asker is "script" for the package's own code, "library" for an
installed package that it called, and "packaging" for setuptools. provisioner/extensions/cache/inputs.py reads them.
"""

import contextlib
import functools
import glob
import importlib.util
import os
import pathlib
import re
import shutil
import sys
import threading
import types

PACKAGING = ("setuptools", "distutils", "_distutils_hack", "pkg_resources", "wheel")
# What these ask is not about the package.
PLUMBING = ("tempfile", "subprocess", "linecache", "sysconfig", "platform", "importlib.metadata")
GPU_QUERIES = {"get_device_capability", "get_device_properties", "get_device_name", "device_count", "nvmlInit"}
STARTS_PROGRAM = ("subprocess.Popen", "os.exec", "os.spawn", "os.posix_spawn", "os.fork", "os.startfile")

events = {}
"""Used as a set that keeps its order."""
unknown = []
"""Why the events may not be all that decided the result."""
mentioned = set()
"""The names and strings in the package's own code."""
searched_modules = set()
state = threading.local()
folders = types.SimpleNamespace(installed=(), standard=(), finished=False)


def start(tools, own_folders):
    """Install the hooks. `own_folders` hold the scripts that call the backend."""
    installed = [folder for folder in sys.path if os.path.basename(folder).endswith("-packages")]
    folders.installed = tuple(os.path.join(folder, "") for folder in [*tools, *installed])
    archives = [folder for folder in sys.path if folder.endswith(".zip")]
    standard = [os.path.dirname(os.__file__), *archives, *own_folders]
    folders.standard = tuple(os.path.join(folder, "") for folder in standard)
    for owner, names in ((os, "lstat access readlink"), (os.path, "exists lexists isfile isdir islink realpath")):
        for name in names.split():
            watch_calls(owner, name, "probe")
    for name in ("exists", "is_file", "is_dir", "resolve"):
        watch_calls(pathlib.Path, name, "probe")
    for owner in (os, pathlib.Path):
        watch_calls(owner, "stat", "stat")
    watch_calls(shutil, "which", "which")
    for owner, name in ((glob, "iglob"), (pathlib.Path, "glob"), (pathlib.Path, "rglob")):
        watch_glob(owner, name)
    watch_variables()
    sys.meta_path.insert(0, ImportWatcher)
    sys.addaudithook(on_audit_event)


def finish(backend):
    """Stop recording, and return the report."""
    folders.finished = True
    imported = {re.split("[.:]", name)[0] for name in (*mentioned, *searched_modules, backend)}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
        if isinstance(file, str) and name.partition(".")[0] in imported - {"torch"} and not is_standard(file):
            add("read", os.path.abspath(file), "script")
    for name in sorted(searched_modules - set(sys.modules)):
        add("module", name, "script")
    # A compiled library reads a file unseen, so one that the script names counts as read.
    seen = {os.path.normpath(event[1]) for event in events if event[0] in ("read", "create", "write")}
    for name in sorted(filter(os.path.isfile, mentioned)):
        if os.path.abspath(name) not in seen and not name.endswith((".py", ".cu", ".cpp", ".c", ".h")):
            add("read", os.path.abspath(name), "script")
    # pkg_resources lists the installed packages once, so a later question leaves no trace.
    if mentioned & {"get_distribution", "working_set"}:
        for name in sorted(filter(re.compile(r"[\w.-]+").fullmatch, mentioned)):
            note_distribution(name)
    # FORCE_CUDA, which is always set, is there to overrule is_available().
    if mentioned & GPU_QUERIES or ("is_available" in mentioned and "FORCE_CUDA" not in mentioned):
        add("gpus", "", "script")
    return {"events": list(events), "unknown": unknown}


def add(*event):
    events[event] = None


@functools.lru_cache(maxsize=None)
def is_standard(file):
    """Return whether code is Python's or ours. In an embedded Python's archive, the standard library's is relative."""
    relative = not os.path.isabs(file) and file != "<string>" and not os.path.exists(file)
    return relative or (file.startswith(folders.standard) and not file.startswith(folders.installed))


def find_asker(plumbing=PLUMBING):
    """Return who made the current call, "torch" among them, and that frame. It is empty for a `plumbing` module."""
    frame, asker = sys._getframe(1), "script"
    while frame:
        file = frame.f_code.co_filename
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package in PACKAGING:
            return "packaging", frame
        if file.startswith(folders.installed):
            if package == "torch":
                return "torch", frame
            asker = "library"
        elif is_standard(file):
            if module.startswith(plumbing):
                return "", frame
        else:
            return asker, frame
        frame = frame.f_back
    return ("library" if asker == "library" else ""), None


@contextlib.contextmanager
def paused():
    """Record nothing meanwhile. Gives whether recording was on."""
    before = getattr(state, "paused", False)
    state.paused = True
    try:
        yield not (before or folders.finished)
    finally:
        state.paused = before


def note_path(kind, path, *details):
    asker, frame = find_asker()
    counts = asker not in ("", "torch") or (frame and kind in ("write", "create"))
    if counts and isinstance(path, (str, bytes, os.PathLike)):
        if kind == "list" and asker == "packaging" and not details:
            details = setuptools_patterns(frame)
        add(kind, os.path.join(os.getcwd(), os.fsdecode(path)), asker, *details)


def setuptools_patterns(frame):
    """Return the entries of a listing that matter to the setuptools function which asked for it."""
    if frame.f_code.co_name == "_cs_path_exists":
        return ["README*"]
    return ["*/__init__.py"] if getattr(frame.f_locals.get("cls"), "__name__", "") == "PackageFinder" else []


def watch_calls(owner, name, kind):
    """Record the first argument of a function that raises no audit event."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def watched(*arguments, **options):
        with paused() as recording:
            subject = next(iter([*arguments, *options.values()]), None)
            if recording and kind == "which":
                note_which(subject, options.get("path") or "".join(arguments[2:3]))
            elif recording and options.get("dir_fd") is None:
                note_path(kind, subject)
            return function(*arguments, **options)

    setattr(owner, name, watched)
    for supporting in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        if function in supporting:
            supporting.add(watched)


def note_which(program, path):
    program = os.fsdecode(program)
    if os.path.dirname(program):
        note_path("probe", program)
    elif path:
        for folder in os.fsdecode(path).split(os.pathsep):
            note_path("list", folder, program, f"{program}.*")
    elif find_asker()[0] in ("script", "library"):
        add("which", program, "script")


def watch_glob(owner, name):
    """Record a glob's listings with its pattern, so that a file which it would not match changes nothing."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def watched(*arguments, **options):
        given = [*arguments[owner is not glob :], options.get("pathname"), options.get("pattern"), "*"]
        *above, last = re.split(r"[/\\]", os.fsdecode(next(filter(None, given))))
        wild = [f"{part}/" for part in above if glob.has_magic(part)] + (["*/"] if name == "rglob" else [])
        state.patterns = [*wild, last or "*/"]
        try:
            return iter(list(function(*arguments, **options)))
        finally:
            state.patterns = []

    setattr(owner, name, watched)


def watch_variables():
    kind, listed = type(os.environ), {}
    get, iterate = kind.__getitem__, kind.__iter__

    def note(name):
        with paused() as recording:
            asker, frame = find_asker() if recording else ("", None)
            if asker == "script" or (asker and name != "*" and not importing_torch(frame)):
                add("variable", name, asker)

    def watched_get(environ, name):
        # Copying the environment looks up each name that it was just given.
        if isinstance(name, (str, bytes)) and listed.get(name) is not name:
            note(os.fsdecode(name))
        return get(environ, name)

    def watched_iterate(environ):
        note("*")
        for name in iterate(environ):
            listed[name] = name
            yield name

    kind.__getitem__, kind.__iter__ = watched_get, watched_iterate


def importing_torch(frame):
    module = str(frame.f_globals.get("__name__")) if frame else ""
    return module.partition(".")[0] == "torch" and module != "torch.utils.cpp_extension"


class ImportWatcher:
    """A finder that finds nothing, and records what the package's own code looks for."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        with paused() as recording:
            if recording and path is None and is_own_import():
                searched_modules.add(name)
            elif recording and path is not None and is_own_import():
                tail = name.rpartition(".")[2]
                for folder in path:
                    add("list", os.path.abspath(folder), "script", tail, f"{tail}.*")

    @staticmethod
    def find_distributions(context=None):
        with paused() as recording:
            if recording and find_asker(plumbing=())[0] == "script":
                note_distribution(getattr(context, "name", None) or "*")
        return ()

    @staticmethod
    def invalidate_caches():
        pass


def is_own_import():
    """Return whether the import under way stands in the package's own code, and not in the standard library."""
    frame = sys._getframe(2)
    while frame and str(frame.f_globals.get("__name__")).startswith(("importlib", "_frozen_importlib", "pkgutil")):
        frame = frame.f_back
    return bool(frame) and find_asker() == ("script", frame)


def note_distribution(name):
    for folder in folders.installed:
        add("list", folder, "script", re.sub(r"[-_.]", "?", name) + "-*-info")


def on_audit_event(event, arguments):
    handler = HANDLERS.get(event)
    if handler:
        with paused() as recording:
            if recording:
                handler(*arguments)


def on_open(path, mode, flags):
    if isinstance(path, int) or (mode is None and caller_file() == "shutil.py"):
        return  # rmtree opens folders by their bare names.
    path = os.fsdecode(path)
    if flags & (os.O_WRONLY | os.O_RDWR):
        note_path("create" if flags & os.O_TRUNC or not os.path.lexists(path) else "write", path)
    elif path.endswith(".pyc"):
        with contextlib.suppress(ValueError):
            note_path("read", importlib.util.source_from_cache(path))
    else:
        note_path("read", path, *(["copy"] if caller_file() in ("shutil.py", "file_util.py") else []))


def on_listing(path):
    # The import system lists whole folders. ImportWatcher knows what it looks for in them.
    if not caller_file().startswith("<frozen importlib"):
        note_path("list", path or ".", *getattr(state, "patterns", []))


def caller_file():
    return os.path.basename(sys._getframe(3).f_code.co_filename)


def on_exec(code):
    if isinstance(code, types.CodeType) and is_own_code(code.co_filename):
        mentioned.update(code.co_names, (value for value in code.co_consts if isinstance(value, str)))
        for inner in code.co_consts:
            on_exec(inner)


def is_own_code(file):
    if file == "<string>":
        # setuptools runs setup.py under this name.
        asker, frame = find_asker()
        return asker == "script" or bool(frame and frame.f_code.co_name == "run_setup")
    return not (file.startswith(folders.installed) or is_standard(file))


def on_unknown(reason):
    if find_asker()[0] not in ("", "torch"):
        unknown.append(reason)


def on_library_load(name):
    if name and find_asker()[0] == "script":
        unknown.append(f"what {os.path.basename(os.fsdecode(name))} read is unknown")


HANDLERS = {
    "open": on_open,
    "os.listdir": on_listing,
    "os.scandir": on_listing,
    "os.mkdir": lambda path, *rest: os.path.lexists(path) or note_path("create", path),
    "os.symlink": lambda source, path, *rest: note_path("create", path),
    "os.link": lambda source, path, *rest: (note_path("read", source, "copy"), note_path("create", path)),
    "_winapi.CopyFile2": lambda source, path, *rest: (note_path("read", source, "copy"), note_path("create", path)),
    "os.rename": lambda source, path, *rest: (note_path("read", source), note_path("create", path)),
    "sqlite3.connect": lambda path: note_path("read", path),
    "exec": on_exec,
    "ctypes.dlopen": on_library_load,
    "socket.getaddrinfo": lambda host, *rest: host and on_unknown(f"its build contacted {host}"),
    "socket.gethostname": lambda: on_unknown("it asked for the machine's name"),
    **dict.fromkeys(STARTS_PROGRAM, lambda *arguments: unknown.append("it started a process that was not followed")),
}
