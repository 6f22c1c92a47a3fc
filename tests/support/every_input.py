"""A package whose result depends on every kind of input, and one change to each."""

import os
import sqlite3
import subprocess
from contextlib import closing

from tests.support.building import MODULE, git, records, repository
from tests.support.trees import write_tree

SETUP = """
import glob, importlib.metadata, importlib.util, os, pathlib, shutil, sqlite3, subprocess, zlib
from setuptools import Extension, find_packages, setup
import helper, installed_helper

OUTSIDE = {outside!r}
def version_of(name):
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None

facts = [
    helper.WORD,
    installed_helper.WORD,
    sorted(map(os.path.basename, glob.glob("kernels/*.in"))),
    sorted(path.name for path in pathlib.Path("deep").rglob("*.in")),
    sorted(os.listdir("listed")),
    open("number.txt").read(),
    os.path.getsize("sized.bin"),
    pathlib.Path("current/a").resolve().parent.name,
    sqlite3.connect("facts" + ".db").execute("pragma user_version").fetchall(),
    bool(shutil.which("some-tool")),
    os.path.exists(OUTSIDE + "/flag"),
    pathlib.Path("switch").is_dir(),
    bool(importlib.util.find_spec("optional_module")),
    version_of("other-package"),
    os.environ.get("ops" + "_level"),
    subprocess.check_output(["git", "describe", "--tags", "--abbrev=0"]),
]
shutil.copy("template.h", "copied.h")
module = Extension(
    "ops._C",
    ["m.c", *sorted(glob.glob("linked/*.c"))],
    include_dirs=["first", "second"],
    define_macros=[("FACTS", str(zlib.crc32(repr(facts).encode()) % 10**6))],
    extra_compile_args=["-isystem", OUTSIDE + "/include"],
    extra_link_args=["-L" + OUTSIDE + "/early", "-L" + OUTSIDE + "/lib", "-lstatic"],
)
setup(name="ops", packages=find_packages(), libraries=[("above", {{"sources": ["../above.c"]}})], ext_modules=[module])
"""
TOP = """
#include <system.h>
#include "shadowed.h"
#include "copied.h"
#if __has_include("optional.h")
#define OPTIONAL 1
#else
#define OPTIONAL 0
#endif
int from_static(void), from_above(void), linked;
"""
VALUE = "FACTS + SYSTEM + SHADOWED + COPIED + OPTIONAL * 3 + from_static() + from_above() + linked + FLAG"
ANSWER = "ops._C.value, ops.word, sorted(__import__('glob').glob('**/*.py', root_dir=ops.__path__[0], recursive=True))"


class EveryInput:
    def __init__(self, lab, monkeypatch):
        self.lab, self.setenv = lab, monkeypatch.setenv
        self.outside = write_tree(lab.folder / "outside", {"include/system.h": "#define SYSTEM 1", "bin": None})
        self.static_library("lib", 1)
        write_tree(lab.site, {"installed_helper.py": "WORD = 'one'", **records("other_package", "1.0")})
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{self.outside}/bin")
        monkeypatch.setenv("CPPFLAGS", "-DFLAG=1")
        files = {
            "setup.py": SETUP.format(outside=str(self.outside)),
            "m.c": MODULE % (TOP, VALUE),
            "helper.py": "WORD = 'one'",
            "number.txt": "1",
            "template.h": "#define COPIED 1",
            "second/shadowed.h": "#define SHADOWED 1",
            "ops/__init__.py": "word = 'first'",
            **dict.fromkeys(
                ["ops/dist/__init__.py", "kernels/a.in", "deep/a/a.in", "listed/a", "sized.bin", "facts.db"], ""
            ),
        }
        files = {f"ops/{name}": text for name, text in files.items()}
        self.top = lab.folder / "top"
        write_tree(self.top, {"shared/a.c": "", "ops": None})
        (self.top / "ops/linked").symlink_to("../shared")
        (self.top / "ops/current").symlink_to("listed")
        repository(self.top, files | {"above.c": "int from_above(void) { return 1; }"})
        git(self.top, "tag", "v1.0")
        self.folder = self.top / "ops"

    def static_library(self, folder, value):
        where = write_tree(self.outside / folder, {"s.c": f"int from_static(void) {{ return {value}; }}"})
        subprocess.run("gcc -fPIC -c s.c && ar rcs libstatic.a s.o", shell=True, cwd=where, check=True)

    def write(self, name, text=""):
        write_tree(self.folder, {name: text})

    def install_tool(self):
        (write_tree(self.outside, {"bin/some-tool": ""}) / "bin/some-tool").chmod(0o755)

    def upgrade(self):
        (self.lab.site / "other_package-1.0.dist-info").rename(self.lab.site / "other_package-2.0.dist-info")
        write_tree(self.lab.site, records("other_package", "2.0"))

    def retarget(self):
        (self.folder / "current").unlink()
        (self.folder / "current").symlink_to("deep")

    def change_database(self):
        with closing(sqlite3.connect(self.folder / "facts.db")) as database:
            database.execute("pragma user_version = 2")

    def tag(self):
        git(self.top, "tag", "-d", "v1.0")
        git(self.top, "tag", "v2.0")


ADDS = "extern int linked; __attribute__((constructor)) static void add(void) { linked += 7; }"
CHANGES = {
    "static library": lambda it: it.static_library("lib", 20),
    "library in an earlier folder": lambda it: it.static_library("early", 300),
    "source above the folder": lambda it: it.write("../above.c", "int from_above(void) { return 4000; }"),
    "new file in a linked folder": lambda it: it.write("../shared/b.c", ADDS),
    "new match of a glob": lambda it: it.write("kernels/b.in"),
    "new match in a new folder": lambda it: it.write("deep/b/c/b.in"),
    "new entry of a listing": lambda it: it.write("listed/b"),
    "new module in dist": lambda it: it.write("ops/dist/new.py"),
    "new subpackage": lambda it: it.write("ops/build/__init__.py"),
    "packaged module": lambda it: it.write("ops/__init__.py", "word = 'second'"),
    "imported helper": lambda it: it.write("helper.py", "WORD = 'another'"),
    "installed helper": lambda it: write_tree(it.lab.site, {"installed_helper.py": "WORD = 'another'"}),
    "file that is read": lambda it: it.write("number.txt", "2"),
    "size of a file": lambda it: it.write("sized.bin", "12"),
    "file that is copied": lambda it: it.write("template.h", "#define COPIED 50"),
    "program on PATH": EveryInput.install_tool,
    "absolute path": lambda it: write_tree(it.outside, {"flag": ""}),
    "relative path": lambda it: it.write("switch", None),
    "module that is looked for": lambda it: write_tree(it.lab.site, {"optional_module.py": ""}),
    "version of a package": EveryInput.upgrade,
    "target of a link": EveryInput.retarget,
    "file that a C library reads": EveryInput.change_database,
    "tag": EveryInput.tag,
    "system header": lambda it: write_tree(it.outside, {"include/system.h": "#define SYSTEM 600"}),
    "header in an earlier folder": lambda it: it.write("first/shadowed.h", "#define SHADOWED 80"),
    "header that is tested for": lambda it: it.write("second/optional.h"),
    "variable with a computed name": lambda it: it.setenv("ops_level", "2"),
    "compiler flag": lambda it: it.setenv("CPPFLAGS", "-DFLAG=9000"),
}
UNRELATED = {
    "script beside setup.py": lambda it: it.write("train.py"),
    "output folder": lambda it: it.write("outputs/run/log.txt"),
    "no match of a glob": lambda it: it.write("kernels/notes.txt"),
    "header that nothing includes": lambda it: it.write("second/unused.h"),
    "another package": lambda it: write_tree(it.lab.site, records("unrelated", "1.0")),
    "another variable": lambda it: it.setenv("UNRELATED", "1"),
}
