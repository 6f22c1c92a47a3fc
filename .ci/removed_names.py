"""Write provisioner/port/data/removed.toml, by comparing the headers of successive releases. Needs Universal Ctags.

    python .ci/removed_names.py torch:2.5=FOLDER torch:2.6=FOLDER cuda:12.9=FOLDER cuda:12.9=MORE cuda:13.0=FOLDER

A name counts as removed if one release declares it outside a class, and no header of any later one holds that word.
"""

import re
import subprocess
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

TABLE = Path(__file__).parent.parent / "provisioner/port/data/removed.toml"
PUBLIC = re.compile(r"(?:ATen|c10|THC?|torch/csrc/(?:api|autograd|utils)|cub|thrust)/|[^/]+$")
INTERNAL = re.compile(r"/(?:native|ops|detail|impl|cpu|mps|xpu|vulkan|quantized|agent|specializations|generated)/")
SCOPES = re.compile(r"(?:at|c10|torch|cub|thrust)(?:::(?:cuda|autograd|nn|functional))*|")
PREFIXED = re.compile(r"(?:AT|C10|TORCH|CUB|THRUST)_[A-Z]\w*|THC?[A-Z_]\w+|THCuda\w+|cuda[A-Z]\w*")
HEAD = "# Names that left torch's and CUDA's headers, by the first compared release that lacks them.\n"


def headers(folders):
    files = ((path, path.relative_to(folder).as_posix()) for folder in folders for path in folder.rglob("*"))
    return {path: name.removeprefix("cccl/") for path, name in files if path.is_file()}


def words(folders):
    texts = (path.read_text(encoding="utf-8", errors="replace") for path in headers(folders))
    return {word for text in texts for word in re.findall(r"\w+", re.sub(r"(?s)//[^\n]*|/\*.*?\*/", " ", text))}


def declared(folders):
    paths = [str(path) for path, name in headers(folders).items() if PUBLIC.match(name) and not INTERNAL.search(name)]
    command = ["ctags", "-x", "--language-force=C++", "--kinds-C++=cdfgnpstv", "--_xformat=%N\t%K\t%s\t%F", "-L", "-"]
    output = subprocess.run(command, input="\n".join(paths), capture_output=True, text=True, check=True).stdout
    for name, kind, scope, path in (line.split("\t") for line in output.splitlines()):
        is_guard = name.endswith(("_H", "_H_", "_INC", "_CUH"))
        in_namespace = kind != "macro" and (scope or "/cub/" in path or "/thrust/" in path)
        is_public = re.fullmatch(r"[A-Za-z]\w{3,}", name) and SCOPES.fullmatch(scope)
        if is_public and not is_guard and (in_namespace or PREFIXED.fullmatch(name)):
            yield name


def main():
    releases = defaultdict(lambda: defaultdict(list))
    for argument in sys.argv[1:]:
        subject, release, folder = re.split("[:=]", argument, maxsplit=2)
        releases[subject][release].append(Path(folder))
    text = f"{HEAD}# Written by .ci/removed_names.py.\n"
    for subject, folders in releases.items():
        present, gone_in, earlier = {each: words(some) for each, some in folders.items()}, {}, set()
        for release, some in folders.items():
            later = [present[each] for each in list(folders)[list(folders).index(release) :]]
            gone_in[release] = earlier.difference(*later)
            earlier = (earlier - gone_in[release]) | set(declared(some))
        text += f"\n[{subject}]\n"
        for release, names in gone_in.items():
            text += f'"{release}" = """\n{textwrap.fill(" ".join(sorted(names)), 120)}"""\n'
    TABLE.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
