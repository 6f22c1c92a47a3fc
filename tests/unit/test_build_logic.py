from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from provisioner.errors import BadInput
from provisioner.extensions.backend import Progress
from provisioner.extensions.binaries import (
    missing_gpu_findings,
    module_name,
    shared_architectures,
)
from provisioner.extensions.request import Binary
from provisioner.extensions.requirements import Installed, constraints, sort_requirements
from provisioner.extensions.targets import empty_submodules, find_source
from provisioner.machine.room import measure_room
from provisioner.rules.jobs import BYTES_PER_JOB, Room, choose_jobs
from provisioner.rules.stack import Gpu
from tests.support.trees import write_tree

MB = 1_000_000


@given(st.integers(0, 2 * 10**12), st.integers(1, 512))
def test_jobs_fit_the_memory_and_the_cores(memory, cores):
    jobs, warnings = choose_jobs(Room(memory=memory, cores=cores), None, "")
    assert 1 <= jobs <= cores
    assert jobs == 1 or jobs * BYTES_PER_JOB <= memory
    assert jobs == cores or (jobs + 1) * BYTES_PER_JOB > memory
    assert not warnings


def test_the_users_number_of_jobs_stands_with_a_warning_if_it_is_too_high():
    room = Room(memory=2 * BYTES_PER_JOB, cores=1)
    assert choose_jobs(room, None, " 2 ") == (2, [])
    jobs, [warning] = choose_jobs(room, 16, "nonsense")
    assert (jobs, warning.cause, warning.fix) == (16, "out-of-memory", "provision build --jobs 2")


@pytest.mark.parametrize("text", ["0", "-1", "many", "2.5", "²"])
def test_max_jobs_that_is_no_number(text):
    with pytest.raises(BadInput, match="MAX_JOBS"):
        choose_jobs(Room(memory=0, cores=1), None, text)


V2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
    "sys/fs/cgroup/job/memory.max": f"{100 * MB}\n",
    "sys/fs/cgroup/job/memory.current": f"{90 * MB}\n",
    "sys/fs/cgroup/job/memory.stat": f"anon 1\ninactive_file {50 * MB}\nactive_file {10 * MB}\n",
    "sys/fs/cgroup/job/cpu.max": "50000 100000\n",
}
# Docker mounts the container's own group at the top, while /proc names its path on the host.
V1 = {
    "proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{100 * MB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{90 * MB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {60 * MB}\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [V1, V2])
def test_container_limits(tmp_path, files):
    assert measure_room(write_tree(tmp_path, files)) == Room(memory=70 * MB, cores=1)


def test_no_container_limit(tmp_path):
    unlimited = {name: "-1" if "quota" in name else "9" * 19 if "limit" in name else text for name, text in V1.items()}
    room = measure_room(write_tree(tmp_path / "a", unlimited))
    assert room.cores == measure_room(tmp_path / "b").cores
    assert 100 * MB < room.memory < 10**15


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("  [3/15] ccache /e/bin/nvcc -MF /t/a.o.d -I/e -c -c /p/src/a.cu -o /t/a.o -O3\n", "[3/15] a.cu"),
        ("[1/2] c++ -c '/my project/my op.cpp' -o x.o", "[1/2] my op.cpp"),
        (r'[1/2] cl /nologo -c "C:\Users\A B\op.cpp" /FoC:\t\op.obj', "[1/2] op.cpp"),
        (r"cl.exe /c /nologo /Tpsrc\op.cpp /Fobuild\op.obj", "[1] op.cpp"),
        ("gcc -fPIC -c src/op.c -o build/op.o", "[1] op.c"),
        ("[2/9] Building CUDA object CMakeFiles/op.dir/src/k.cu.o", "[2/9] k.cu"),
        ("[ 50%] Building CXX object CMakeFiles/op.dir/op.cpp.obj", "[ 50%] op.cpp"),
        ("building 'pkg._C' extension", "compiling pkg._C"),
        ("[3/3] c++ a.o b.o -shared -o op.so", ""),
        ("copying src/op.cu -> build/lib", ""),
        ("op.cu(3): warning: unused", ""),
    ],
)
def test_progress(line, shown):
    assert Progress(clock=lambda: 0).read(line).strip().removesuffix(" (0:00)") == shown


def test_progress_shows_the_time_and_the_files_left_also_while_one_file_takes_long():
    now = [100]
    progress = Progress(clock=lambda: now[0])
    progress.read("provision: 3 files to compile")
    assert not progress.tick()
    now[0] += 25
    assert [progress.tick(), progress.tick()] == ["  still compiling (0:25, 3 of 3 files left)", ""]
    now[0] += 40
    assert progress.read("[1/2] nvcc -c a.cu") == "  [1/2] a.cu (1:05, 2 of 3 files left)"


def test_a_failed_command_is_not_counted_twice():
    progress = Progress()
    for line in ["[1/2] nvcc -c a.cu", "FAILED: a.o", "nvcc -c a.cu"]:
        progress.read(line)
    assert progress.files == ["a.cu"]


INSTALLED = Installed(
    versions={"torch": "2.5.1.post303", "numpy": "2.1.0", "typing-extensions": "4.9", "tqdm": "4.0", "odd": "1 beta"},
    locked=frozenset({"torch", "numpy", "typing-extensions", "odd"}),
    programs=frozenset({"ninja"}),
    markers={"python_version": "3.9", "python_full_version": "3.9.1"},
)


@pytest.mark.parametrize(
    ("requirement", "for_pip", "fix"),
    [
        ("torch", [], None),
        ("Torch[opt-einsum]==2.5.1+cu118", [], None),
        ("torch<=2.5.1", [], None),
        ("torch==2.1.0+cu118", [], "--torch 2.1.0"),
        ("torch @ https://me:secret@wheels.example/torch.whl", [], "--torch VERSION"),
        ("torchvision", [], "--with torchvision"),
        ("numpy<2", [], "numpy<2"),
        ("Typing_Extensions>=4", [], None),
        ("ninja", [], None),
        ("cmake", ["cmake"], None),
        ("tqdm", [], None),
        ("tqdm>=4.5", ["tqdm>=4.5"], None),
        ('tomli; python_version < "3.10"', ["tomli"], None),
        ('pytest; extra == "dev"', [], None),
        ("odd>=2", [], None),
        ("--index-url=elsewhere", [], None),
    ],
)
def test_what_pip_may_install(requirement, for_pip, fix):
    wanted = sort_requirements([requirement], INSTALLED)
    assert wanted.for_pip == for_pip
    assert [fix in each.fix for each in wanted.warnings] == [True] * bool(fix)
    assert "secret" not in repr(wanted.warnings)


def test_constraints_hold_what_the_lock_holds():
    assert constraints(INSTALLED).split() == [
        *("numpy==2.1.0", "torch==2.5.1.post303", "typing-extensions==4.9", "torchaudio<0", "torchvision<0")
    ]


def causes(architectures, gpu=(8, 9)):
    binaries = [Binary(path=Path("x"), module="x", loading="loaded", architectures=each) for each in architectures]
    return [each.cause for each in missing_gpu_findings(binaries, [Gpu(capability=gpu)] * 2)]


def test_device_code_warnings():
    assert causes([()]) == causes([(), ("8.0",)]) == causes([("7.5+PTX",)]) == []
    assert causes([("7.5", "9.0+PTX")]) == causes([("9.0a+PTX",)], gpu=(12, 0)) == ["binary-missing-gpu-arch"]


def test_a_wheel_covers_what_all_its_cuda_binaries_cover():
    lists = [("8.6", "9.0+PTX"), (), ("7.5", "8.6", "9.0")]
    binaries = [Binary(path=Path("x"), module="x", loading="loaded", architectures=each) for each in lists]
    assert shared_architectures(binaries) == ["8.6", "9.0"]


def test_module_names(tmp_path):
    write_tree(tmp_path, {"src/pkg/__init__.py": "", "src/pkg/ops/__init__.py": ""})
    assert module_name(tmp_path / "src/pkg/ops/_C.abi3.so", []) == "pkg.ops._C"
    assert module_name(tmp_path / "bare/_C.cp312-win_amd64.pyd", ["other._C", "bare._C"]) == "bare._C"
    assert module_name(tmp_path / "top.so", []) == "top"


def test_the_folder_to_build(tmp_path, monkeypatch):
    root = write_tree(
        tmp_path.resolve(), {"pyproject.toml": "[tool.pixi]", "ops/a b/setup.py": "", "ops/a b/src": None}
    )
    monkeypatch.chdir(root / "ops/a b/src")
    assert find_source(None, root) == find_source(Path("../setup.py"), root) == root / "ops/a b"
    monkeypatch.chdir(root)
    with pytest.raises(BadInput, match=r"has no setup\.py") as refusal:
        find_source(None, root)
    assert "a b" in refusal.value.findings[0].fix
    for path, why in [("nowhere", "does not exist"), ("ops/a b/src", "has no setup")]:
        with pytest.raises(BadInput, match=why):
            find_source(Path(path), root)


def test_empty_submodules_of_the_whole_repository(tmp_path):
    files = {
        ".git": None,
        ".gitmodules": "path = deps/full\npath = deps/empty\npath = deps/deinit\npath = removed\npath = .\n",
        "deps/empty": None,
        "deps/deinit/.git": "gitdir: x",
        "deps/full/.gitmodules": "path = inner",
        "deps/full/inner": None,
        "bindings/setup.py": "",
    }
    [finding] = empty_submodules(write_tree(tmp_path, files) / "bindings")
    assert finding.evidence == "deps/deinit, deps/empty, deps/full/inner"
    assert finding.fix.endswith("submodule update --init --recursive")
    assert empty_submodules(write_tree(tmp_path / "other", {".git": None, "setup.py": ""})) == []


def test_an_archive_cannot_fetch_its_submodules(tmp_path):
    [finding] = empty_submodules(write_tree(tmp_path, {".gitmodules": "path = glm", "glm": None}))
    assert "git clone --recursive" in finding.fix


def test_advice_on_a_folder_without_a_package_keeps_the_python(tmp_path, monkeypatch):
    monkeypatch.chdir(write_tree(tmp_path, {"ops/setup.py": ""}))
    with pytest.raises(BadInput) as raised:
        find_source(None, python="venv")
    assert raised.value.findings[0].fix == "provision build --python venv ops"
