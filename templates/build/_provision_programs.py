"""Record the programs that a build starts, and have compilers and linkers list the files that they read.

Each entry of `commands` has `words`, `folder`, `search` (the folders in the search path variables) and `read`.
"""

import functools
import os
import re
import shlex
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import _provision_watch as watch

WINDOWS = sys.platform == "win32"
GNU = re.compile(r"(.*-)?(gcc|g\+\+|cc|c\+\+|clang(\+\+)?)(-[0-9.]+)?")
TOOLS = re.compile(rf"{GNU.pattern}|(.*-)?(ld|ar|ranlib)|nvcc|cl|link|lib|ninja|cmd|vswhere")
SEARCH_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "INCLUDE", "LIB")
FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "CL", "_CL_", "LINK", "_LINK_")
# cl's "Note: including file: C:\x.h", in any language.
INCLUDED = re.compile(r"(?m)^[^\r\n]*?: +((?:[A-Za-z]:|\\\\)[^\r\n:]+?)\r?$")
Popen = subprocess.Popen

commands = []


def start(scratch):
    class WatchedPopen(Popen):
        def __init__(self, args, *arguments, **options):
            self.when_done = None
            with watch.paused() as recording:
                if recording:
                    args, self.when_done = before_start(args, options, scratch)
                super().__init__(args, *arguments, **options)

        def wait(self, timeout=None):
            code = super().wait(timeout)
            when_done, self.when_done = self.when_done, None
            if when_done and code:
                watch.unknown.append("what a failed trial compile read is unknown")
            elif when_done:
                with watch.paused():
                    when_done()
            return code

    subprocess.Popen = WatchedPopen
    watch.HANDLERS["os.system"] = lambda line: note_program(os.fsdecode(line), os.getcwd())


def before_start(args, options, scratch):
    """Return the command to run, and what to call once it has succeeded."""
    folder = os.path.abspath(os.fsdecode(options.get("cwd") or "."))
    environ = options.get("env") or os.environ
    words = os.fsdecode(args) if isinstance(args, (str, bytes, os.PathLike)) else list(map(os.fsdecode, args))
    asker = watch.find_asker(plumbing=("platform", "ctypes"))[0]
    if not asker:
        return args, None
    names = [] if isinstance(words, str) else [program_name(word) for word in words[:2]]
    name = next((name for name in names if TOOLS.fullmatch(name)), "")
    if asker in ("script", "library") or not name:
        note_program(words, folder, asker)
        return args, None
    if name == "ninja" and "--version" not in words:
        return args, before_ninja(words[0], folder, environ, scratch)
    command = describe(words, folder, environ)
    listing = os.path.join(scratch, f"{uuid.uuid4().hex}.d")
    if name == "cl" and {"-c", "/c"} & set(words):
        return args, functools.partial(ask_cl, command, words, environ)
    if (name == "nvcc" or GNU.fullmatch(name)) and "-c" in words:
        return [*words, "-MD", "-MF", listing], functools.partial(read_rule, command, listing)
    if GNU.fullmatch(name) and "-o" in words:
        return [*words, "-Xlinker", f"--dependency-file={listing}"], functools.partial(read_links, command, listing)
    return args, None


def note_program(words, folder, asker="script"):
    """Record a program whose reading cannot be followed. It may only be a question, which can be asked again."""
    if isinstance(words, list) and words[1:2] == ["-c"] and words[0].endswith("sh"):
        words = words[2]
    if isinstance(words, str):
        line = re.sub(r" *2>(&1|/dev/null|nul)", "", words)
        words = ["a shell"] if re.search(r"[|&;<>$`*%]", line) else split(line) or ["a shell"]
    if asker != "torch":
        watch.add("run", folder, asker, *words)


def program_name(word):
    return re.sub(r"\.exe$", "", os.path.basename(word).lower())


def split(line):
    try:
        return [word.replace('"', "") for word in shlex.split(line, posix=False)] if WINDOWS else shlex.split(line)
    except ValueError:
        return line.split()


def describe(words, folder, environ):
    inherited = [word for name in FLAG_VARIABLES for word in split(environ.get(name, ""))]
    search = [entry for name in SEARCH_PATHS for entry in environ.get(name, "").split(os.pathsep) if entry]
    commands.append({"words": [*words, *inherited], "folder": folder, "search": search, "read": []})
    return commands[-1]


def before_ninja(ninja, folder, environ, scratch):
    """Have torch's ninja file list system headers too, and compile everything."""
    file, log = os.path.join(folder, "build.ninja"), os.path.join(folder, ".ninja_log")
    if os.path.exists(file):
        with open(file, "rb+") as stream:
            text = stream.read().replace(b" -MMD -MF ", b" -MD  -MF ")
            stream.seek(0)
            stream.write(text)
    # In a build folder that the package chose, objects may be left from other variables, which ninja does not see.
    if not folder.startswith(scratch) and os.path.exists(log):
        os.remove(log)

    def ask(tool):
        return os.fsdecode(run([ninja, "-t", tool], folder, environ, stdout=subprocess.PIPE, stderr=None))

    def when_done():
        lines = ask("commands").splitlines()
        described = [describe(split(line), folder, environ) for line in lines]
        describe([], folder, environ)["read"] = re.findall(r"(?m)^    ([^\r\n]+)", ask("deps"))
        # ninja leaves out what cl read under "Program Files", and all of it where cl does not speak English.
        of_cl = [(command, line) for command, line in zip(described, lines) if line.startswith("cl ")]
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", "1"))) as pool:
            list(pool.map(lambda pair: ask_cl(*pair, environ), of_cl))

    return when_done


def ask_cl(command, line, environ):
    """Preprocess a file again, for the list of headers."""
    with watch.paused():
        text = line if isinstance(line, str) else subprocess.list2cmdline(line)
        asking = re.sub(r" [-/]c ", " /EP /showIncludes ", text, count=1)
        notes = run(asking, command["folder"], environ, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    sources = (re.sub(r"^[-/]T[cp]", "", word) for word in command["words"])
    command["read"] = [word for word in sources if word.lower().endswith((".c", ".cc", ".cpp", ".cxx"))]
    command["read"] += INCLUDED.findall(notes.decode("oem", "replace"))


def run(command, folder, environ, **streams):
    try:
        with Popen(command, cwd=folder, env=dict(environ), stdin=subprocess.DEVNULL, **streams) as child:
            output = b"".join(filter(None, child.communicate()))
        if child.returncode == 0:
            return output
    except OSError:
        pass
    watch.unknown.append("a compiler did not list what it read")
    return b""


def read_rule(command, file):
    """Read a compiler's list, which is a rule for make."""
    rule = re.sub(r"\\\r?\n", " ", read_list(file)).partition("\n")[0].partition(": ")[2]
    command["read"] = [re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in re.findall(r"(?:\\ |\S)+", rule)]


def read_links(command, file):
    """Read a linker's list, which has a line for each file. GNU ld escapes nothing in it."""
    command["read"] = [line.replace("\\ ", " ") for line in re.findall(r"(?m)^\n(.+):$", read_list(file))]


def read_list(file):
    try:
        with open(file, "rb") as stream:
            return os.fsdecode(stream.read())
    except OSError:
        watch.unknown.append("a compiler did not list what it read")
        return ""
