"""Written by provision. Builds and installs extensions.json's list with pixi alone: pixi run build-extensions"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

from pip._vendor.packaging.requirements import Requirement
from pip._vendor.packaging.utils import canonicalize_name

HERE = Path(__file__).resolve().parent
ROOT, PIP = HERE.parent, [sys.executable, "-I", "-m", "pip"]
# Windows limits a path to 260 characters unless it starts like this.
LONG, GIT = "\\\\?\\" if os.name == "nt" else "", ["git", "-c", "core.longpaths=true"]
ALONE = ["--no-deps", "--no-build-isolation"]
# Where stacks share the sources, each one's compiled modules stay in its environment, and this line finds them.
FINDER = (
    "import sys, types, importlib.util as u; sys.meta_path.insert(0, types.SimpleNamespace(find_spec=lambda name, "
    "path=None, target=None, u=u, at={}: u.spec_from_file_location(name, at[name]) if name in at else None))\n"
)


def run(*command, **options):
    subprocess.run([str(word) for word in command], check=True, **options)


def fetch(extension, work):
    if "git" in extension:
        run(*GIT, "clone", "--quiet", "--no-checkout", "--", extension["git"], work / "f")
        run(*GIT, "-C", work / "f", "checkout", "--quiet", extension["rev"], "--")
        run(*GIT, "-C", work / "f", "submodule", "update", "--init", "--recursive")
        return work / "f" / extension.get("subdirectory", "")
    wanted = extension.get("file", extension["archive"])
    wanted = (ROOT / wanted).as_uri() if "file" in extension and "://" not in wanted else wanted
    (work / "r.txt").write_text(f"{wanted} --hash=sha256:{extension['sha256']}", encoding="utf-8")
    kind = "--only-binary=:all:" if extension.get("wheel") else "--no-binary=:all:"
    run(*PIP, "download", *ALONE, kind, "-r", work / "r.txt", "--dest", work / "a")
    if extension.get("wheel"):
        return next((work / "a").iterdir())
    shutil.unpack_archive(str(next((work / "a").iterdir())), f"{LONG}{work / 'f'}")
    tops = list((work / "f").iterdir())
    return tops[0] if len(tops) == 1 else work / "f"


def patched(extension, folder, port, work):
    """A copy, which reaches as far above the folder as its build does."""
    top, copy = (folder, *folder.parents)[extension.get("up", 0)], work / "c"
    ignore = shutil.ignore_patterns(".git", ".pixi", "build", "*.egg-info")
    shutil.copytree(f"{LONG}{top}" if work in top.parents else top, f"{LONG}{copy}", symlinks=True, ignore=ignore)
    inner, alone = copy / folder.relative_to(top), {**os.environ, "GIT_DIR": str(work / "none")}
    (work / "port").write_bytes("\n".join(port).encode("latin-1"))
    for patch in [*(ROOT / name for name in extension.get("patches", [])), *([work / "port"] if port else [])]:
        ways = [(start, f"-p{strip}") for strip in (1, 0, *range(2, 8)) for start in (copy, inner)]
        apply = ["git", "apply", "--ignore-whitespace", "--whitespace=nowarn", str(patch)]
        if all(subprocess.run([*apply, p], cwd=at, env=alone, capture_output=True).returncode for at, p in ways):
            raise ValueError(f"{patch.name} does not apply; if the sources have changed, run: provision update")
    return inner


def install_requirements(wheel, work):
    """Add those that the lock lacks. Nothing that is installed changes."""
    with zipfile.ZipFile(wheel) as archive:
        [info] = (path for path in zipfile.Path(archive).iterdir() if path.name.endswith(".dist-info"))
        wanted = list(map(Requirement, metadata.PathDistribution(info).requires or ()))
    present = {
        canonicalize_name(package.metadata["Name"] or ""): package.version for package in metadata.distributions()
    }
    needed = [item for item in wanted if not item.marker or item.marker.evaluate({"extra": ""})]
    lacking = [str(item) for item in needed if canonicalize_name(item.name) not in present]
    if lacking and PLAN["requirements"] == "private":
        raise ValueError(f"it requires {', '.join(lacking)}, which the lock lacks; run: provision build")
    if lacking and PLAN["requirements"] == "pip":
        pins = (f"{name}==={version}" for name, version in present.items() if name and version)
        (work / "held.txt").write_text("\n".join(pins), encoding="utf-8")
        run(*PIP, "install", "--prefer-binary", "--constraint", work / "held.txt", *lacking)


def build(extension, work):
    (work / "cfg").write_text(f"[build]\nbuild_base = {str(work / 'b').replace('%', '%%')}", encoding="utf-8")
    os.environ.update(PLAN["variables"][PLATFORM], DIST_EXTRA_CONFIG=str(work / "cfg"))
    folder = (ROOT / extension["path"]).resolve() if "path" in extension else fetch(extension, work)
    port = extension.get("port", {}).get(PLATFORM, [])
    folder = patched(extension, folder, port, work) if port or "patches" in extension else folder
    settings = [f"--config-settings={setting}" for setting in extension.get("settings", [])]
    variables = {**os.environ, **extension.get("variables", {})}
    before = {*folder.glob("*.egg-info"), *folder.glob("*/*.egg-info")}
    run(*PIP, "wheel", *ALONE, *settings, "--wheel-dir", work / "w", folder, env=variables)
    for leftover in {*folder.glob("*.egg-info"), *folder.glob("*/*.egg-info")} - before:
        shutil.rmtree(leftover)
    wheel = next((work / "w").glob("*.whl"))
    install_requirements(wheel, work)
    run(*PIP, "install", "--no-deps", "--no-index", "--force-reinstall", wheel)
    # From the top folder, Python finds a package's sources before the installed copy.
    with zipfile.ZipFile(wheel) as archive:
        binaries = [name for name in archive.namelist() if "path" in extension and name.endswith((".so", ".pyd"))]
        hidden = [name for name in binaries if (ROOT / name.partition("/")[0] / "__init__.py").is_file()]
        if not PLAN.get("shares_sources"):
            archive.extractall(ROOT, hidden)
        elif hidden:
            site = Path(sysconfig.get_path("platlib"))
            places = {name.partition(".")[0].replace("/", "."): str(site / name) for name in hidden}
            (site / f"_locate_{wheel.name.partition('-')[0]}.pth").write_text(FINDER.format(ascii(places)), "ascii")


STACK = "".join(sys.argv[1:2])
PLAN = json.loads(HERE.joinpath(*(["stacks", STACK] if STACK else []), "extensions.json").read_text(encoding="utf-8"))
PLATFORM = "win-64" if os.name == "nt" else "linux-" + os.uname().machine.replace("x86_64", "64")
toml = __import__("tomllib" if sys.version_info >= (3, 11) else "pip._vendor.tomli", fromlist=["loads"])
table = toml.loads((ROOT / PLAN["manifest"]).read_text(encoding="utf-8"))["tool"]["provision"]
listed = {**table, **table.get("stacks", {}).get(STACK, {})}.get("extensions")
if listed != [{key: entry[key] for key in entry.keys() - {"up", "port", "file"}} for entry in PLAN["extensions"]]:
    sys.exit(f"the extensions in {PLAN['manifest']} have been edited; first run: provision update")
failed = []
for entry in (entry for entry in PLAN["extensions"] if PLATFORM in entry.get("platforms", [PLATFORM])):
    try:
        with tempfile.TemporaryDirectory(prefix="pv", dir=LONG + tempfile.gettempdir()) as scratch:
            build(entry, Path(scratch[len(LONG) :]).resolve())
    except (subprocess.CalledProcessError, OSError, ValueError) as error:
        failed.append(f"{entry.get('name') or entry['path']} failed: {error}")
sys.exit("\n".join(failed) or 0)
