"""Find the scripts and modules that a repository is started by, and tell the main ones from side scripts."""

import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from provisioner.scan.imports import Code, Import
from provisioner.scan.instructions import Run
from provisioner.scan.tree import Tree

MOST_MAIN = 5
_SURE = 5
"""The score of a training script that a document runs."""
_SCRIPT_FOLDERS = re.compile(r"tools|scripts|demo|bin|src|apps?")
_TRAINS = re.compile(r"(?i)(?:^|_)(?:train|main)")
_STARTS = re.compile(
    r"(?i)(?:^|_)(?:demo|infer|gen(?:erate)?(?:_|$)|sample|test|eval|run(?:_|$)|render|example|predict|cli)"
)
_ASIDE = re.compile(
    r"(?i)^data/|convert|scrape|export|prepar|process|download|visual|analy[sz]|bench|submitit|slurm|dataset|onnx|install|hubconf|blender|(?:^|/)cog_"
)
_CONSOLE_SCRIPT = re.compile(r"""[\w-]+["']?\s*=\s*["']?([A-Za-z_][\w.]*):[\w.]+""")


@dataclass(frozen=True, kw_only=True)
class EntryPoints:
    main: list[str]
    """Paths of scripts, and dotted names of modules."""
    side: dict[str, list[Import]]
    """The other scripts that need more than the main ones, each with what."""


def find_entry_points(
    tree: Tree,
    code: Code,
    runs: Sequence[Run],
    is_aside: Callable[[Import], bool],
    is_foreign: Callable[[Import], bool],
) -> EntryPoints:
    """`is_aside` tells an undeclared module that is not to be added for a second script, `is_foreign` not for any."""
    documented = [run.target for run in runs if code.files_of(run.target)]
    named = [*_console_scripts(tree, code), *documented, *_scripts(code, documented)]
    candidates = list({code.files_of(target)[-1]: target for target in reversed(named)}.values())[::-1]
    chains = {target: code.chain([target]) for target in candidates}

    run_files = {code.files_of(target)[-1] for target in documented}

    def score(target: str) -> int:
        name = target.removesuffix(".py").replace(".", "/").rpartition("/")[2]
        by_name = 3 if _TRAINS.search(name) else 1 if _STARTS.search(name) else 0
        return 0 if _ASIDE.search(target) else by_name + 2 * (code.files_of(target)[-1] in run_files)

    ranked = sorted(candidates, key=lambda target: (-score(target), target.count("/"), len(target)))
    likely = [target for target in ranked if score(target)]
    packages = code.packages()
    pool = likely or ([] if packages else ranked)
    with_torch = [target for target in pool if any(each.module == "torch" for each in chains[target])] or pool
    # What the first script needs has to be got anyway. For another framework, the README has to say that it trains.
    welcome = (target for target in with_torch if score(target) == _SURE or not any(map(is_foreign, chains[target])))
    first = next(welcome, next(iter(with_torch), ""))
    given = {each.module for each in chains.get(first, ())}
    others = [
        target
        for target in with_torch
        if not any(each.module not in given and is_aside(each) for each in chains[target])
    ]
    main = list(dict.fromkeys([first, *others]))[:MOST_MAIN] if first else packages[:MOST_MAIN] or ranked[:1]
    needed = {each.module for each in code.chain(main)}
    more = {target: [each for each in chains[target] if each.module not in needed] for target in ranked}
    return EntryPoints(main=main, side={target: needs for target, needs in more.items() if needs})


def _console_scripts(tree: Tree, code: Code) -> list[str]:
    files = filter(None, map(tree.read, ("pyproject.toml", "setup.cfg", "setup.py")))
    sections = (
        re.findall(r"(?s)(?:console_scripts|\.scripts\])(.{0,3000}?)(?:\n\[|\]|\Z)", file.text) for file in files
    )
    modules = (module for found in sections for text in found for module in _CONSOLE_SCRIPT.findall(text))
    return [module for module in modules if code.files_of(module)]


def _scripts(code: Code, documented: Sequence[str]) -> list[str]:
    """List the scripts at the top, in folders such as tools/, and beside those that a document runs."""
    folders = {posixpath.dirname(target) for target in documented if target.endswith(".py")}

    def is_usual(folder: str) -> bool:
        return not folder or folder in folders or bool(_SCRIPT_FOLDERS.fullmatch(folder))

    scripts = code.scripts()
    usual = [path for path in scripts if is_usual(posixpath.dirname(path))]
    # The code may all lie one or two folders down.
    return usual or [path for path in scripts if path.count("/") <= 2 and _TRAINS.search(posixpath.basename(path))]
