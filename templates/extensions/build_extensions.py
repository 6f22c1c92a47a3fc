"""Written by provision. Builds and installs extensions.json's list with pixi alone: pixi run build-extensions"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT, PIP = HERE.parent, [sys.executable, "-I", "-m", "pip"]
ALONE = ["--no-deps", "--no-build-isolation"]
PRODUCTS = re.compile(r"\..*|build|dist|__pycache__|.*\.(egg-info|so|pyd)")


def run(*command, **options):
    subprocess.run([str(word) for word in command], check=True, **options)


def fetch(extension, work):
    if "git" in extension:
        run("git", "clone", "--quiet", "--no-checkout", "--", extension["git"], work / "f")
        run("git", "-C", work / "f", "checkout", "--quiet", extension["rev"], "--")
        run("git", "-C", work / "f", "submodule", "update", "--init", "--recursive")
        return work / "f" / extension.get("subdirectory", "")
    wanted = extension.get("file", extension["archive"])
    wanted = (ROOT / wanted).as_uri() if "file" in extension and "://" not in wanted else wanted
    (work / "r.txt").write_text(f"{wanted} --hash=sha256:{extension['sha256']}", encoding="utf-8")
    run(*PIP, "download", *ALONE, "--no-binary=:all:", "-r", work / "r.txt", "--dest", work / "a")
    shutil.unpack_archive(str(next((work / "a").iterdir())), str(work / "f"))
    tops = list((work / "f").iterdir())
    return tops[0] if len(tops) == 1 else work / "f"


def patched(extension, folder, port, work):
    """A copy, which reaches as far above the folder as its build does."""
    top, copy = (folder, *folder.parents)[extension.get("up", 0)], work / "c"
    shutil.copytree(top, copy, symlinks=True, ignore=shutil.ignore_patterns(".git", ".pixi", "build", "*.egg-info"))
    inner, alone = copy / folder.relative_to(top), {**os.environ, "GIT_DIR": str(work / "none")}
    (work / "port").write_bytes("\n".join(port).encode("latin-1"))
    for patch in [*(ROOT / name for name in extension.get("patches", [])), *[work / "port"] * bool(port)]:
        ways = [(start, f"-p{strip}") for strip in (1, 0, *range(2, 8)) for start in (copy, inner)]
        apply = ["git", "apply", "--ignore-whitespace", "--whitespace=nowarn", str(patch)]
        if all(subprocess.run([*apply, p], cwd=at, env=alone, capture_output=True).returncode for at, p in ways):
            raise ValueError(f"{patch.name} does not apply; if the sources have changed, run: provision update")
    return inner


def store_for(extension):
    files = [ROOT / "pixi.lock", HERE / "stack.json", *(ROOT / name for name in extension.get("patches", []))]
    top = (ROOT / extension["path"] / ("../" * extension.get("up", 0))).resolve() if "path" in extension else ""
    for folder, folders, names in os.walk(top):
        folders[:] = sorted(name for name in folders if not PRODUCTS.fullmatch(name))
        files += [Path(folder, name) for name in sorted(names) if not PRODUCTS.fullmatch(name)]
    key = hashlib.sha256(json.dumps([extension, PLATFORM, os.environ.get("TORCH_CUDA_ARCH_LIST")]).encode())
    for file in filter(Path.is_file, files):
        key.update(hashlib.sha256(file.name.encode() + file.read_bytes()).digest())
    return Path(os.environ["PROVISION_WHEELS"], "pixi", key.hexdigest()[:32])


def build(extension, work):
    wheels = store_for(extension) if os.environ.get("PROVISION_WHEELS") else work / "w"
    if not any(wheels.glob("*.whl")):
        (work / "cfg").write_text(f"[build]\nbuild_base = {str(work / 'b').replace('%', '%%')}", encoding="utf-8")
        os.environ.update(PLAN["variables"][PLATFORM], DIST_EXTRA_CONFIG=str(work / "cfg"))
        folder = (ROOT / extension["path"]).resolve() if "path" in extension else fetch(extension, work)
        port = extension.get("port", {}).get(PLATFORM, [])
        folder = patched(extension, folder, port, work) if port or "patches" in extension else folder
        settings = [f"--config-settings={setting}" for setting in extension.get("settings", [])]
        variables = {**os.environ, **extension.get("variables", {})}
        before = {*folder.glob("*.egg-info"), *folder.glob("*/*.egg-info")}
        run(*PIP, "wheel", *ALONE, *settings, "--wheel-dir", wheels, folder, env=variables)
        for leftover in {*folder.glob("*.egg-info"), *folder.glob("*/*.egg-info")} - before:
            shutil.rmtree(leftover)
    wheel = next(wheels.glob("*.whl"))
    run(*PIP, "install", "--no-deps", "--no-index", "--force-reinstall", wheel)
    # From the top folder, Python finds a package's sources before the installed copy.
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist() if "path" in extension else []:
            if name.endswith((".so", ".pyd")) and (ROOT / name.partition("/")[0] / "__init__.py").is_file():
                archive.extract(name, ROOT)


PLAN = json.loads((HERE / "extensions.json").read_text(encoding="utf-8"))
PLATFORM = "win-64" if os.name == "nt" else "linux-" + os.uname().machine.replace("x86_64", "64")
toml = __import__("tomllib" if sys.version_info >= (3, 11) else "pip._vendor.tomli", fromlist=["loads"])
listed = toml.loads((ROOT / PLAN["manifest"]).read_text(encoding="utf-8"))["tool"]["provision"].get("extensions")
if listed != [{key: entry[key] for key in entry.keys() - {"up", "port", "file"}} for entry in PLAN["extensions"]]:
    sys.exit(f"the extensions in {PLAN['manifest']} have been edited; first run: provision update")
failed = []
for entry in PLAN["extensions"]:
    try:
        with tempfile.TemporaryDirectory(prefix="pv") as scratch:
            build(entry, Path(scratch).resolve())
    except (subprocess.CalledProcessError, OSError, ValueError) as error:
        failed.append(f"{entry.get('name') or entry['path']} failed: {error}")
sys.exit("\n".join(failed) or 0)
