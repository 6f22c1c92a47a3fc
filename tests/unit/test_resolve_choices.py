"""What `create --dry-run` and `list` choose, in this process and from an in-memory Catalog."""

import logging
import shlex

import pytest

from provisioner.cli import output
from provisioner.cli.app import invoke
from provisioner.errors import MachineLacks, NoStack
from provisioner.machine.gpus import Driver
from provisioner.resolve.find import resolve_toolchain
from provisioner.rules.stack import Gpu, Stack
from provisioner.workflows import list as listing
from provisioner.workflows import planning
from tests.support.cli import Ran
from tests.support.packages import LABEL, Record, forge_toolkit, forge_torch
from tests.support.packages_in_memory import MemoryCatalog
from tests.support.packages_wheels import LINUX, Wheel

HEAD = '[workspace]\nchannels = ["conda-forge"]\nplatforms = ["linux-64"]\n'


@pytest.fixture
def catalog(monkeypatch):
    made = MemoryCatalog()
    for module in (planning, listing):
        monkeypatch.setattr(module, "ChannelCatalog", lambda *arguments, **options: made)
    return made


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty project, on a Linux machine with no GPU or toolkit."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("PROVISION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CONDA_OVERRIDE_CUDA", raising=False)
    monkeypatch.setattr(planning, "probe_driver", Driver)
    monkeypatch.setattr(planning, "host_platform", lambda: "linux-64")
    monkeypatch.setattr(planning, "installed_toolkits", list)
    return tmp_path / "project"


@pytest.fixture
def provision(catalog, folder, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("provisioner"), "handlers", [])
    monkeypatch.setattr(output, "settings", type(output.settings)())

    def run(command, expect=0):
        monkeypatch.setattr(output, "result", {})
        ran = Ran(invoke([*shlex.split(command), "--json"]), *capsys.readouterr())
        assert ran.code == expect, ran.text
        return ran

    return run


@pytest.fixture
def resolve(provision):
    return lambda flags, expect=0: provision(f"create --dry-run --no-requirements {flags}", expect)


def chosen(ran, platform="linux-64"):
    stack = ran.json["platforms"][platform]
    compiler = stack["host_compiler"]
    return " ".join([stack["cuda"], stack["torch"], stack["torch_cuda"], stack["python"], compiler["max"]])


def source(ran, platform="linux-64"):
    return ran.json["platforms"][platform]["torch_from"]


def reason(ran, part, platform="linux-64"):
    return next(line for line in ran.json["platforms"][platform]["reasons"] if line.startswith(f"{part} "))


def suggestions(ran):
    lines = ran.json["findings"][0]["fix"].splitlines()
    return [
        shlex.join(shlex.split(line.split("provision create", 1)[1], comments=True))
        for line in lines
        if "provision create" in line
    ]


@pytest.mark.parametrize(
    ("flags", "stack"),
    [
        # torch 2.11 does not solve, and of Python 3.11 and 3.13 the older wins.
        ("--cuda cu129", "12.9 2.10.0 12.9 3.11 12.4"),
        ("--cuda 12", "12.9 2.10.0 12.9 3.11 12.4"),
        ("", "13.0 2.10.0 13.0 3.12 12.4"),
        ("--cuda 12.8.1", "12.8 2.7.1 12.6 3.12 12.4"),
        ("--cuda 12.1 --torch 2.1", "12.1 2.1.2 12.0 3.10 11.4"),
        ("--cuda 12.9 --python 3.12 --gcc 13", "12.9 2.7.1 12.6 3.12 13.3"),
        ("--gpu V100", "12.9 2.10.0 12.9 3.11 12.4"),
    ],
)
def test_the_choice(resolve, catalog, flags, stack):
    assert chosen(resolve(flags)) == stack
    assert (catalog.read, catalog.index.read) == ({"conda-forge"}, set())


def test_the_answer_has_its_reasons_and_size(resolve):
    ran = resolve("--cuda 12.8 --gpu 'GTX 1080' --gpu 8.9")
    stack = ran.json["platforms"]["linux-64"]
    assert (stack["architectures"], stack["cudnn"]) == (["6.1", "8.9"], "9.10.2")
    assert stack["download_bytes"] > 0
    assert any("nearest older minor" in reason for reason in stack["reasons"])
    assert "on disk" in ran.stderr


def test_platforms_share_torch_and_have_their_own_minor(resolve):
    ran = resolve("--cuda 12 --platform linux-64 --platform win-64 --platform linux-aarch64")
    assert chosen(ran) == chosen(ran, "linux-aarch64") == "12.9 2.10.0 12.9 3.11 12.4"
    assert chosen(ran, "win-64") == "12.8 2.10.0 12.8 3.12 14.44"


@pytest.mark.parametrize(
    ("flags", "named", "evidence"),
    [
        ("--cuda 11.8 --gpu 'RTX 5090'", ["CUDA 11.8", "RTX 5090"], "needs CUDA 12.8 or newer"),
        ("--cuda 13 --gpu V100", ["CUDA 13", "V100"], "12.9 or older"),
        ("--cuda 12.9 --gcc 15", ["CUDA 12.9", "gcc 15"], "gcc 14 or older"),
        ("--cuda 12.6 --torch 2.10", ["CUDA 12.6", "torch 2.10"], "needs CUDA 12.0|2.7.1"),
        ("--cuda 12.0", ["CUDA 12.0"], "libcusolver-dev"),
        ("--cuda 13 --platform linux-64 --platform win-64", ["CUDA 13", "win-64"], "torch built for CUDA 12.6, 12.8"),
        ("--cuda 12.9 --with 'numpy>9'", ["numpy>9"], "no package matches"),
    ],
)
def test_an_impossible_request_names_its_conflict_and_one_that_solves(resolve, flags, named, evidence):
    ran = resolve(f"{flags} --torch-from conda", expect=3)
    finding = ran.json["findings"][0]
    assert all(name in finding["summary"] for name in named), finding
    assert any(each in finding["evidence"] for each in evidence.split("|")), finding
    assert "Cannot solve" not in ran.text
    assert [resolve(way) for way in suggestions(ran)]


def test_a_users_pin_steers_the_choice_or_is_named(resolve, folder):
    head = f"{HEAD}[dependencies]\n"
    (folder / "pixi.toml").write_text(head + 'python = "3.13.*"\n')
    assert chosen(resolve("--cuda 12.9")) == "12.9 2.10.0 12.9 3.13 12.4"
    (folder / "pixi.toml").write_text(head + 'tqdm = "*"\nsetuptools = ">=84"\n')
    summary = resolve("--cuda 12.9", expect=3).json["findings"][0]["summary"]
    assert '"setuptools >=84" in pixi.toml' in summary
    assert "tqdm" not in summary
    (folder / "pixi.toml").write_text(head + 'gxx_linux-64 = "15.*"\n')
    finding = resolve("--cuda 12.9", expect=3).json["findings"][0]
    assert "CUDA 12.9" in finding["summary"]
    assert "gxx_linux-64 12.4.0" in finding["evidence"]


def test_a_need_that_cannot_be_met_gets_the_nearest_stack_and_a_command_that_meets_it(resolve, folder):
    (folder / "requirements.txt").write_text("torch==1.12.1\n")
    assert chosen(resolve("")).split()[1] == "2.1.2"
    (folder / "requirements.txt").write_text("torch==2.3.1+cu118\n")
    ran = resolve("")
    [way] = {each["fix"] for each in ran.json["findings"]}
    assert way.startswith("provision create --cuda 11.8 ")
    assert chosen(resolve(suggestions(ran)[0])).startswith("11.8 2.3.1")


def test_a_manifest_written_for_pytorchs_channel_gets_its_cuda(resolve, folder):
    manifest = (
        '[workspace]\nchannels = ["pytorch", "conda-forge", "nvidia/label/cuda-11.8.0"]\nplatforms = ["linux-64"]\n'
    )
    (folder / "pixi.toml").write_text(manifest + '[dependencies]\npytorch-cuda = "11.8.*"\n')
    assert chosen(resolve("")).startswith("11.8 ")


def test_the_sources_steer_the_choice_and_flags_outrank_them(resolve, folder):
    (folder / "op.cu").write_text(
        '#include <glm/glm.hpp>\nvoid f() { AT_DISPATCH_FLOATING_TYPES(x.type(), "f", [&] {}); }\n'
    )
    ran = resolve("--cuda 12")
    assert chosen(ran).startswith("12.6 2.5.1")
    assert "op.cu:1 needs glm" in ran.stderr
    assert "op.cu:2 needs torch" in ran.stderr
    outranked = resolve("--cuda 12 --torch 2.10")
    assert outranked.causes == ["source-need-unmet"]
    assert chosen(outranked) == chosen(resolve("--cuda 12 --no-scan"))


def test_a_need_of_one_system_does_not_bind_the_other(resolve, folder):
    (folder / "requirements.txt").write_text('torch<2.8; sys_platform == "win32"\n')
    assert chosen(resolve("--cuda 12.9")).split()[1] == "2.10.0"
    assert chosen(resolve("--cuda 12.9 --platform win-64"), "win-64").split()[1] == "2.7.1"


def test_without_consent_no_other_channel_is_contacted_and_each_way_forward_works(resolve, catalog):
    ran = resolve("--cuda 11.8", expect=4)
    assert ran.causes == ["consent-needed"]
    assert "nvidia" not in catalog.read
    ways = suggestions(ran)
    assert [resolve(way).json["platforms"]["linux-64"]["toolkit"] for way in ways] == [
        "nvidia",
        "system",
        "conda-forge",
    ]
    assert "pytorch" not in catalog.read


def test_a_channel_that_refuses_gets_the_same_help(resolve, catalog):
    catalog.refusing.add("nvidia")
    ran = resolve("--cuda 11.8 --yes", expect=5)
    assert "403" in ran.stderr
    assert [each.split()[:4] for each in suggestions(ran)] == [
        ["--cuda", "11.8", "--toolkit", "system"],
        ["--cuda", "12.1", "--no-requirements", "--dry-run"],
    ]


@pytest.mark.parametrize(("driver", "cuda"), [((12, 6), "12.6"), ((12, 2), "12.9"), ((13, 0), "13.0")])
def test_a_minor_that_the_driver_covers_comes_first_where_torch_is_built_for_one(resolve, monkeypatch, driver, cuda):
    machine = Driver(cuda=driver, gpus=(Gpu(capability=(8, 6), name="RTX 3090"),))
    monkeypatch.setattr(planning, "probe_driver", lambda: machine)
    stack = resolve("").json["platforms"]["linux-64"]
    assert (stack["cuda"], stack["architectures"]) == (cuda, ["8.6"])


def test_versions_beyond_the_tables_resolve_and_say_so(resolve, catalog):
    catalog.publish(Record("cuda-version", "14.1"), Record("cudnn", "10.0", depends=("cuda-version >=14",)))
    catalog.publish(*forge_toolkit("linux-64", "14.1.5"), forge_torch("3.0.0", "14.1", "3.12"))
    ran = resolve("")
    assert chosen(ran).startswith("14.1 3.0.0 14.1")
    assert set(ran.causes) == {"beyond-tables"}


def test_from_cuda_13_3_cccl_has_its_own_numbers(resolve, catalog):
    toolkit = [record for record in forge_toolkit("linux-64", "13.5.10") if record.name != "cuda-cccl"]
    cccl = Record("cuda-cccl", "13.3.5.0.6", depends=("cuda-version 13.5.*",))
    catalog.publish(Record("cuda-version", "13.5"), *toolkit, cccl, forge_torch("2.13.0", "13.0", "3.12"))
    assert chosen(resolve("--cuda 13.5")).startswith("13.5 2.13.0")


@pytest.mark.parametrize("consent", ["--yes", f"--channel {LABEL}", "--channel nvidia"])
def test_the_label_with_conda_forges_torch(resolve, consent):
    ran = resolve(f"--cuda 11.8 {consent}")
    assert chosen(ran) == "11.8 2.5.1 11.8 3.12 11.4"
    assert ran.json["channels"] == [LABEL, "conda-forge"]


def test_cudnns_headers_are_of_the_minor_inside_torch(resolve, catalog):
    catalog.publish(Record("cudnn", "9.1.1", depends=("cuda-version >=12,<13",)))
    catalog.publish(Record("pytorch", "2.5.1", "py3.12_cuda12.4_cudnn9.1.0_0", ("python 3.12.*",)))
    assert resolve("--cuda 12.4").json["platforms"]["linux-64"]["cudnn"] == "9.1.1"


def test_a_gpu_that_nothing_compiles_for_is_refused_and_asks_for_no_consent(resolve):
    assert "99.9" in resolve("--gpu 99.9", expect=3).json["findings"][0]["summary"]


def test_a_torch_that_nobody_asked_for_is_not_blamed(resolve, catalog):
    ran = resolve("--cuda 12.6 --gpu 8.6 --torch 2.9 --torch-from conda", expect=3)
    assert "conda-forge offers torch 2.1.2, 2.5.1, 2.7.1" in ran.json["findings"][0]["evidence"]
    ran = resolve("--cuda 12.8 --torch 2.8 --gpu 'RTX 5090' --torch-from conda", expect=3)
    assert "torch 2.8" in ran.json["findings"][0]["summary"]
    assert "cannot" not in ran.json["findings"][0]["evidence"]
    assert chosen(resolve(suggestions(ran)[0])).startswith("12.8 2.8.0")


def test_unmet_needs_are_said_once_with_the_most_serious_first(resolve, folder):
    (folder / "environment.yml").write_text("dependencies:\n- python=3.7\n- cudatoolkit=11.6\n- pytorch=1.12.1\n")
    (folder / "op.cu").write_text('void f() { AT_DISPATCH_FLOATING_TYPES(x.type(), "f", [&] {}); }\n')
    ran = resolve("--gpu 'RTX 5090'")
    first, declared = ran.json["findings"]
    assert first["summary"].startswith("op.cu:1 needs torch")
    assert "needs" not in declared["summary"] + declared["evidence"]
    assert (declared["summary"] + declared["evidence"]).count("declares") == 3
    assert "ruled out" not in ran.text
    assert "nearest to the sources" in reason(ran, "torch")
    [ported] = suggestions(ran)
    assert "op.cu" not in resolve(ported).text


@pytest.mark.parametrize(
    ("flags", "stack"),
    [
        # Later releases are yanked, unfinished, or only for a free-threaded Python.
        ("", "13.0 2.11.0 13.0 3.12 12.4"),
        ("--cuda 12", "12.8 2.10.0 12.8 3.12 12.4"),
        ("--cuda 12.4 --python 3.11", "12.4 2.6.0 12.4 3.11 12.4"),
        ("--cuda 12.9", "12.9 2.10.0 12.8 3.12 12.4"),
        ("--gpu V100", "12.8 2.10.0 12.8 3.12 12.4"),
    ],
)
def test_the_choice_among_wheels(resolve, catalog, flags, stack):
    ran = resolve(f"--torch-from wheels {flags}")
    assert (chosen(ran), source(ran), catalog.index.read) == (stack, "wheels", {"simple"})


def test_pypis_cpu_builds_are_never_chosen(resolve):
    arm = "--torch-from wheels --platform linux-aarch64"
    assert chosen(resolve(arm), "linux-aarch64").startswith("13.0 2.11.0")
    assert resolve(f"{arm} --cuda 12.8", expect=4).causes == ["consent-needed"]
    assert resolve("--torch-from wheels --platform win-64", expect=4).causes == ["consent-needed"]


@pytest.mark.parametrize(
    ("flags", "platform", "stack"),
    [
        ("--cuda 12.6 --torch 2.10", "linux-64", "12.6 2.10.0 12.6"),
        ("--cuda 13 --platform linux-64 --platform win-64", "win-64", "13.0 2.11.0 13.0"),
        ("--cuda 11.8 --torch 2.7", "linux-64", "11.8 2.7.1 11.8"),
    ],
)
def test_pytorchs_index_is_read_only_with_consent(resolve, catalog, flags, platform, stack):
    ran = resolve(flags, expect=4)
    assert "PyTorch's index" in ran.json["findings"][0]["summary"]
    assert (catalog.read, catalog.index.read) == ({"conda-forge"}, {"simple"})
    with_consent, *others = map(resolve, suggestions(ran))
    assert chosen(with_consent, platform).startswith(stack)
    assert others


def test_consent_is_not_asked_where_pytorchs_index_would_not_help(resolve):
    resolve("--cuda 12.9 --with 'numpy>9'", expect=3)
    resolve("--torch 9.9", expect=3)
    resolve("--torch-from wheels --torch 2.1 --python 3.13", expect=3)


def test_a_minor_with_no_label_gives_way_to_the_next(resolve):
    assert chosen(resolve("--toolkit nvidia --yes")).startswith("11.8 2.5.1")


def test_wheels_are_the_default_where_conda_fails_a_need_and_the_table_says_why(resolve, folder):
    (folder / "model.py").write_text("import torchvision\nimport torchaudio\n")
    ran = resolve("--cuda 12.8 --torch 2.8")
    assert "since conda has no stack for this request" in reason(ran, "torch")
    assert [reason(ran, name).split()[1] for name in ("torchvision", "torchaudio")] == ["0.23.0:", "2.8.0:"]
    ran = resolve("")
    assert (source(ran), ran.causes) == ("wheels", [])
    assert "(model.py:" in reason(ran, "torch")
    assert reason(ran, "torchaudio").startswith("torchaudio 2.11.0:")


def test_a_torch_among_the_manifests_pypi_dependencies_steers_the_choice(resolve, folder):
    (folder / "pixi.toml").write_text(f'{HEAD}[pypi-dependencies]\nTorch = "==2.8.0"\n')
    assert chosen(resolve("")).startswith("12.8 2.8.0")
    assert '"torch ==2.8.0" in pixi.toml' in resolve("--torch 2.10", expect=3).json["findings"][0]["summary"]


def test_an_older_conda_torch_that_has_its_torchvision_is_taken(resolve, catalog, folder):
    catalog.publish(Record("torchvision", "0.22.1", depends=("pytorch 2.7.1",)))
    (folder / "model.py").write_text("import torchvision\n")
    ran = resolve("--cuda 12")
    assert (chosen(ran), source(ran), catalog.index.read) == ("12.6 2.7.1 12.6 3.12 12.4", "conda", set())


def test_a_companion_that_accepts_many_torches_yields_to_the_one_built_for_it(resolve, catalog):
    catalog.index.served["simple"].append(Wheel("torchvision", "0.29.2", f"cp310-abi3-{LINUX}", ("torch>=2.10",)))
    assert reason(resolve("--torch-from wheels --with torchvision"), "torchvision").startswith("torchvision 0.26.0:")


def test_conda_torch_takes_a_companions_wheel_only_where_it_loads(resolve, folder):
    conda = "--torch-from conda --cuda 12.9 --torch 2.10"
    (folder / "model.py").write_text("import torchvision\n")
    ran = resolve(conda)
    assert (source(ran), ran.causes) == ("conda", [])
    assert reason(ran, "torchvision").startswith("torchvision 0.25.0:")
    assert resolve("--torch-from conda --cuda 13").causes == ["source-need-unmet"]
    (folder / "model.py").write_text("import torchaudio\n")
    ran = resolve(conda)
    assert ran.causes == ["source-need-unmet"]
    assert reason(resolve(suggestions(ran)[0]), "torchaudio").startswith("torchaudio 2.10.0:")


def test_a_conda_package_that_brings_its_own_torch_rules_wheels_out(resolve, catalog):
    catalog.publish(Record("kornia", "0.8", depends=("pytorch",)))
    ran = resolve("--torch-from wheels --cuda 12.4 --with kornia", expect=3)
    assert "required by kornia" in ran.json["findings"][0]["evidence"]


def test_an_index_that_is_down_fails_only_those_who_asked_for_it(resolve, provision, catalog, folder):
    catalog.index.down = True
    resolve("--torch-from wheels", expect=5)
    assert "wheels were not considered" in resolve("--torch 2.8", expect=3).stderr
    (folder / "model.py").write_text("import torchvision\n")
    assert resolve("").causes == ["source-need-unmet", "network"]
    assert provision("list --platform linux-64").causes == ["network"]


def test_everything_that_list_offers_without_consent_solves(resolve, provision, catalog):
    catalog.publish(forge_torch("2.8.0", "12.9", "3.12", "withdrawn-package"))
    stacks = provision("list --platform linux-64").json["stacks"]
    assert (catalog.read, catalog.index.read) == ({"conda-forge"}, {"simple"})
    assert [stack["cuda"] for stack in stacks if stack["torch_from"] == "wheels"] == ["13.0", "12.8", "12.4"]
    for stack in (stack for stack in stacks if not stack["needs"] and stack["cuda"] in ("12.8", "12.9")):
        flags = f"--cuda {stack['cuda']} --torch-from {stack['torch_from']}"
        assert chosen(resolve(flags)).split()[1] == stack["torch"]
        assert [resolve(f"{flags} --torch {torch}") for torch in stack["other_torch"]]


def toolchain(catalog, cuda, answer="", gpus=(), platform="linux-64", torch=(2, 6, 0), installed=dict, **options):
    stack = Stack(platform=platform, torch=torch, torch_cuda=cuda, torch_origin="wheel", python=(3, 12), gpus=gpus)
    found = resolve_toolchain(
        catalog, stack, ask=lambda extra: answer, installed=installed, command=lambda *more: " ".join(more), **options
    )
    return found.choices[platform]


def test_on_windows_a_torch_for_cuda_12_9_gets_nvcc_12_8_for_an_rtx_50_and_an_installed_one_needs_no_headers(catalog):
    portable = {"platform": "win-64", "torch": (2, 8, 0), "gpus": (Gpu(capability=(12, 0)),)}
    assert toolchain(catalog, (12, 9), **portable).stack.cuda[:2] == (12, 8)
    own = {"toolkit": "system", "installed": lambda: {(12, 8): "nvcc"}, "dev_packages": ["libcublas-dev"]}
    assert "libcublas-dev" not in toolchain(catalog, (12, 9), **portable, **own).packages


def test_the_toolchain_of_an_existing_python_holds_no_python_torch_or_library(catalog):
    choice = toolchain(catalog, (12, 4))
    assert (choice.stack.cuda[:2], choice.stack.gcc[0], choice.stack.torch) == ((12, 4), 12, (2, 6, 0))
    assert not {"python", "pytorch", "cudnn", "libcublas-dev", "cmake"} & set(choice.packages)
    assert {"libcublas-dev", "cudnn"} <= set(
        toolchain(catalog, (12, 4), dev_packages=["libcublas-dev", "cudnn"]).packages
    )
    assert toolchain(catalog, (12, 5)).stack.cuda[:2] == (12, 6)
    with pytest.raises(NoStack, match="cannot"):
        toolchain(catalog, (12, 4), gpus=(Gpu(capability=(12, 0)),))


def test_an_existing_python_gets_cuda_11_8_only_with_consent(catalog):
    with pytest.raises(MachineLacks, match="consent"):
        toolchain(catalog, (11, 8))
    assert catalog.read == {"conda-forge"}
    assert toolchain(catalog, (11, 8), "nvidia").packages["cuda-nvcc"].version == "11.8.89"
    assert "cuda-nvcc" not in toolchain(catalog, (11, 8), toolkit="system").packages
