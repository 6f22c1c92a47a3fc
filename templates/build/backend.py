"""Call one hook of a package's build backend, and report what the build depended on.

    python backend.py PLAN HOOK_SCRIPT ARGUMENT...

PLAN is a JSON file from provisioner/extensions/backend.py, and the rest is pyproject-hooks' command line. It
names the folders to put first on sys.path, since an embedded Python ignores PYTHONPATH.
"""

import json
import os
import re
import runpy
import sys

GENCODE = re.compile(r"(?:(?:-gencode|--generate-code)[= ])?arch=compute_\w+,code=(sm|compute)_([0-9]+)([0-9])([af]?)")

modules = []
dropped_architectures = set()


def without_unwanted_architectures(flags, wanted):
    """Return nvcc flags less each fixed -gencode that no wanted GPU would use. Unless all are served, none goes."""
    fixed = {index: match for index, match in enumerate(map(GENCODE.fullmatch, map(str, flags))) if match}
    used = set()
    for entry in wanted:
        major, minor = map(int, re.findall(r"[0-9]+", entry))
        fitting = [
            int(match[3])
            for match in fixed.values()
            if match[1] == "sm" and int(match[2]) == major and int(match[3]) <= minor
            if match[4] != "a" or int(match[3]) == minor
        ]
        if not fitting:
            return flags
        used.add((str(major), str(max(fitting))))
    ptx = any(entry.endswith("+PTX") for entry in wanted)
    dropped = {
        index
        for index, match in fixed.items()
        if used and (match[2], match[3]) not in used and not (ptx and match[1] == "compute")
    }
    dropped_architectures.update(f"{fixed[index][2]}.{fixed[index][3]}" for index in dropped)
    dropped |= {index - 1 for index in dropped if flags[index].startswith("arch=")}
    return [flag for index, flag in enumerate(flags) if index not in dropped]


def with_absolute_includes(flags):
    """Return flags whose -I folders ninja finds too. It runs in the build folder, and not where setup.py does."""
    found = []
    for before, flag in zip(["", *flags], flags):
        option = "" if before in ("-I", "/I", "-isystem") else str(flag)[:2]
        folder = str(flag)[len(option) :]
        is_include = option in ("", "-I", "/I") and os.path.isdir(folder) and not os.path.isabs(folder)
        found.append(option + os.path.abspath(folder) if is_include else flag)
    return found


def watch_setuptools(wanted):
    """Record the extension modules that setuptools builds, and mend their flags."""
    import setuptools

    base = next(kind for kind in setuptools.Distribution.__mro__ if "run_commands" in vars(kind))
    run_commands = base.run_commands

    def watched(distribution):
        extensions = distribution.ext_modules or []
        for flags in (getattr(extension, "extra_compile_args", None) for extension in extensions):
            for some in flags.values() if isinstance(flags, dict) else [flags]:
                if isinstance(some, list):
                    some[:] = with_absolute_includes(some)
            if isinstance(flags, dict) and flags.get("nvcc"):
                flags["nvcc"] = without_unwanted_architectures(flags["nvcc"], wanted)
        sources = [file for extension in extensions for file in extension.sources]
        print(f"provision: {len(sources)} files to compile", flush=True)
        run_commands(distribution)
        for extension in getattr(distribution.command_obj.get("build_ext"), "extensions", None) or extensions:
            name = ".".join(filter(None, [distribution.ext_package, extension.name]))
            modules.append({"name": name, "sources": [os.path.abspath(file) for file in extension.sources]})

    base.run_commands = watched


def run_setup_in(folder):
    from setuptools.build_meta import _BuildMetaBackend

    run_setup = _BuildMetaBackend.run_setup

    def moved(backend, setup_script="setup.py"):
        script = os.path.abspath(setup_script)
        os.chdir(folder)
        run_setup(backend, script)

    _BuildMetaBackend.run_setup = moved


if __name__ == "__main__":
    with open(sys.argv[1], encoding="utf-8") as file:
        plan = json.load(file)
    sys.argv[:2] = []
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path.insert(0, here)
    import _provision_programs as programs
    import _provision_watch as watch

    sys.path[:] = plan["tools"] + [folder for folder in sys.path if os.path.abspath(folder) != here]
    watch.start(plan["tools"], [here, os.path.dirname(sys.argv[0])])
    programs.start(plan["scratch"])
    if plan["backend"].startswith("setuptools."):
        watch_setuptools(plan["architectures"])
        if not os.path.samefile(plan["start"], "."):
            run_setup_in(plan["start"])
    runpy.run_path(sys.argv[0], run_name="__main__")
    report = {**watch.finish(plan["backend"]), "commands": programs.commands, "modules": modules}
    with open(plan["report"], "w", encoding="utf-8") as file:
        json.dump({**report, "dropped": sorted(dropped_architectures, key=float)}, file)
