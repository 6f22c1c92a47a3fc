"""Projects with a private index or folder, locked by real pixi. The public index has namesakes in higher versions."""

import hashlib
import shutil
import zipfile

import pytest

from provisioner import toml
from provisioner.pixi.lock import read_lock
from tests.support.mirror import Mirror, User, committed_files
from tests.support.packages import Record, publish
from tests.support.packages_wheels import LINUX, Wheel, publish_archive, publish_wheels
from tests.support.team import INSTALL, PREFIX, append
from tests.support.trees import write_tree

pytestmark = pytest.mark.slow

CREATE = ("create", "--cuda=12.9", "--python=3.12", "--gpu=8.6", "--no-install")
KERNELS = "from torch.utils.cpp_extension import *\nsetup(name='kernels', description={!r})"
OURS = {"acme": "1.0", "acme-core": "1.0", "plain": "1.0"}
ACME = [Wheel("acme", "1.0", requires=("acme-core", "plain")), Wheel("acme-core", "1.0")]


@pytest.fixture(scope="module")
def channels(channels, tmp_path_factory):
    folder = shutil.copytree(channels, tmp_path_factory.mktemp("more") / "channels")
    wheels = [Wheel("acme", "99.0"), Wheel("acme-core", "99.0"), Wheel("plain", "1.0"), Wheel("kernels", "99.0")]
    wheels += [Wheel("outer", "1.0", requires=("acme-core",)), Wheel("copied", "1.0"), Wheel("copied", "2.0")]
    wheels += [Wheel("twins", "1.0"), Wheel("twins", "1.0", f"cp312-cp312-{LINUX}")]
    publish_wheels(folder / "simple", [*wheels, Wheel("minor", "1.0", "py312-none-any"), Wheel("minor", "2.0")])
    publish_archive(folder / "simple", "kernels", "1.0", {"setup.py": KERNELS.format("public")})
    publish(folder / "conda-forge/linux-64", [Record("acme", "99.0", depends=("python",))])
    return folder


@pytest.fixture
def private(tmp_path):
    publish_wheels(tmp_path / "private/simple", ACME)
    served = Mirror(tmp_path / "private")
    served.kernels = publish_archive(served.folder / "simple", "kernels", "1.0", {"setup.py": KERNELS.format("ours")})
    served.index = f"{served.url}simple"
    yield served
    served.stop()


@pytest.fixture
def run(user, folder):
    def provision(*arguments, expect=0, **env):
        return user.provision(*arguments, "--json", cwd=folder, env=env, expect=expect)

    return provision


def locked(folder):
    return read_lock(folder / "pixi.lock").wheels["linux-64"]


def versions(folder):
    return {name: wheel.version for name, wheel in locked(folder).items()}


def asked_publicly(mirror):
    return [path for path in mirror.requests if path.startswith(("/simple/acme", "/simple/kernels"))]


def links(folder, wheels):
    publish_wheels(folder, wheels)
    for path in list(folder.glob("*/*.whl")):
        path.rename(folder / path.name)
    return folder


SETTINGS = {
    "requirements": ("requirements.txt", "--extra-index-url {}\nacme\nkernels", ""),
    "pip": ("../pip.conf", "[install]\nextra-index-url = {}", "PIP_CONFIG_FILE"),
    "uv": ("../own-uv.toml", '[[index]]\nurl = "{}"', "UV_CONFIG_FILE"),
    "pyproject": ("pyproject.toml", '[[tool.uv.index]]\nname = "ours"\nurl = "{}"', ""),
    "pixi": (".pixi/config.toml", '[pypi-config]\nextra-index-urls = ["{}"]', ""),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_private_wheels_and_archives_are_locked_with_no_password(run, folder, mirror, private, setting):
    private.login = "me:hunter 2"
    name, text, variable = SETTINGS[setting]
    write_tree(folder, {"requirements.txt": "acme\nkernels"})
    write_tree(folder, {name: text.format(private.index.replace("//", "//me:hunter%202@"))})
    ran = run(*CREATE, "--yes", "--verbose", **({variable: folder / name} if variable else {}))
    assert versions(folder) == OURS and not asked_publicly(mirror)
    assert locked(folder)["acme"].location.startswith(private.index)
    [kernels] = toml.loads((folder / "pixi.toml").read_text())["tool"]["provision"]["extensions"]
    assert kernels["sha256"] == private.kernels
    written = [content for file, content in committed_files(folder).items() if file != name]
    assert not any(b"hunter" in content for content in (*written, ran.text.encode()))
    run("check")


@pytest.mark.parametrize("fault", ["consent", "down", 401, 403, 500])
def test_an_index_that_cannot_be_used_stops_the_lock(run, folder, mirror, private, fault):
    write_tree(folder, {"requirements.txt": f"--extra-index-url {private.index}\nacme==1.0"})
    if fault == "down":
        private.stop()
    elif fault != "consent":
        private.faults["/simple/"] = fault
    run(*CREATE, *([] if fault == "consent" else ["--yes"]), expect=4 if fault == "consent" else 5)
    assert not asked_publicly(mirror) and list(committed_files(folder)) == ["requirements.txt"]
    assert fault != "consent" or not private.requests


def test_a_teammate_installs_with_their_own_login(user, folder, private):
    private.login = "me:hunter 2"
    login = {"PIP_EXTRA_INDEX_URL": private.index.replace("//", "//me:hunter%202@")}
    write_tree(folder, {"requirements.txt": "acme"})
    user.provision(*CREATE, cwd=folder, env=login, expect=0)
    shutil.rmtree(user.home / "cache")
    user.provision(*INSTALL, cwd=folder, expect=5)
    user.provision(*INSTALL, cwd=folder, env=login, expect=0)
    assert list((folder / PREFIX).glob("lib/python*/site-packages/acme-1.0.dist-info"))


def test_a_pack_needs_the_login_only_where_it_is_made(user, folder, private, tmp_path):
    private.login = "me:hunter2"
    login = {"PIP_EXTRA_INDEX_URL": private.index.replace("//", "//me:hunter2@")}
    write_tree(folder, {"requirements.txt": "acme"})
    user.provision(*CREATE, cwd=folder, env=login, expect=0)
    user.provision("pack", "--out", file := tmp_path / "a.pack", cwd=folder, expect=5)
    assert not list(tmp_path.glob("*.pack*"))
    user.provision("pack", "--out", file, cwd=folder, env=login, expect=0)
    with zipfile.ZipFile(file) as archive:
        assert not any(b"hunter2" in archive.read(name) for name in archive.namelist())
    shutil.rmtree(user.home / "cache")
    private.requests.clear()
    user.provision(*INSTALL, "--from", file, cwd=folder, expect=0)
    assert list((folder / PREFIX).glob("lib/python*/site-packages/acme-1.0.dist-info")) and not private.requests


def test_files_that_the_manifest_names_are_installed_and_their_hashes_checked(user, folder, private):
    links(folder / "wheels", ACME[:1])
    write_tree(folder, {"requirements.txt": f"-f wheels\n-f {private.index}/acme-core/\nacme"})
    user.provision(*CREATE, "--yes", cwd=folder, expect=0)
    shutil.rmtree(user.home / "cache")
    private.faults["acme_core-1.0"] = "corrupt"
    assert "hash-mismatch" in user.provision(*INSTALL, "--json", cwd=folder, expect=5).causes
    private.faults.clear()
    user.provision(*INSTALL, cwd=folder, expect=0)
    installed = {path.stem for path in (folder / PREFIX).glob("lib/python*/site-packages/*.dist-info")}
    assert {"acme-1.0", "acme_core-1.0", "plain-1.0"} <= installed and not asked_publicly(user.mirror)


def test_a_main_index_replaces_the_public_one(run, folder, mirror, private):
    write_tree(folder, {"requirements.txt": f"-i {private.index}\nacme-core\nplain"})
    assert "requirement-left-out" in run(*CREATE, "--yes").causes
    assert versions(folder) == {"acme-core": "1.0"} and not mirror.contacted("simple")
    write_tree(folder, {"requirements.txt": "plain"})
    run("update", "--no-install")
    assert versions(folder) == {"plain": "1.0"} and private.index not in (folder / "pixi.toml").read_text()


def test_the_stacks_wheels_still_come_from_the_index_that_a_file_replaces(run, folder, mirror, private):
    write_tree(folder, {"requirements.txt": f"-i {private.index}\nacme-core"})
    run("create", "--cuda=12.8", "--torch=2.10", "--torch-from=wheels", *CREATE[2:], "--yes")
    assert versions(folder).items() >= {"acme-core": "1.0", "torch": "2.10.0"}.items() and not asked_publicly(mirror)


def test_a_teammate_without_the_setting_keeps_the_index(run, folder, mirror, private, tmp_path, pixi_program):
    run(*CREATE)
    run("add", "acme", "--no-install", PIP_INDEX_URL=private.index, PIP_EXTRA_INDEX_URL=f"{mirror.url}simple")
    assert versions(folder) == OURS and mirror.url not in (folder / "pixi.toml").read_text()
    before = committed_files(folder)
    User(tmp_path / "teammate", mirror, pixi_program).provision("update", "--no-install", cwd=folder, expect=0)
    assert committed_files(folder) == before and not asked_publicly(mirror)


def test_archives_come_from_the_manifests_index_and_not_from_pips(run, folder, mirror, private):
    run(*CREATE)
    append(folder / "pixi.toml", f'\n[pypi-options]\nindex-url = "{private.index}"\n')
    run("add", "kernels", "--no-install", PIP_INDEX_URL=f"{mirror.url}simple")
    assert private.kernels in (folder / "pixi.toml").read_text() and not asked_publicly(mirror)
    assert private.index in (folder / ".provision/extensions.json").read_text()


def test_an_environment_that_would_get_the_namesake_is_refused(run, folder, mirror, private):
    run(*CREATE)
    manifest = folder / "pixi.toml"
    text = manifest.read_text().replace("[environments]\n", '[environments]\ndev = ["dev"]\n')
    manifest.write_text(f'{text}\n[feature.dev.pypi-dependencies]\nacme = "*"\n')
    assert run("update", "--no-install", expect=2, PIP_EXTRA_INDEX_URL=private.index).causes == ["private-package"]
    assert not asked_publicly(mirror)


def test_an_explicit_index_serves_only_its_packages(run, folder, mirror, private):
    project = '[project]\nname = "p"\ndependencies = ["acme-core", "plain"]\n'
    index = f'[[tool.uv.index]]\nname = "ours"\nurl = "{private.index}"\nexplicit = true\n'
    write_tree(folder, {"pyproject.toml": f'{project}{index}[tool.uv.sources]\nacme_core = {{ index = "ours" }}'})
    run(*CREATE, "--yes")
    assert versions(folder) == {"acme-core": "1.0", "plain": "1.0"} and not asked_publicly(mirror)
    assert not [path for path in private.requests if "plain" in path]


@pytest.mark.parametrize("no_index", [False, True])
def test_a_folder_in_the_project_owns_its_names(run, folder, mirror, no_index):
    links(folder / "wheels", [*ACME, *([Wheel("plain", "1.0")] if no_index else [])])
    write_tree(folder, {"requirements.txt": f"{'--no-index' if no_index else ''}\n-f wheels\nacme"})
    run(*CREATE)
    assert versions(folder) == OURS and not asked_publicly(mirror)
    assert mirror.contacted("simple") != no_index
    assert not any(str(folder).encode() in content for content in committed_files(folder).values())
    run("check")


def test_a_folder_owns_a_name_that_only_a_public_package_asks_for(run, folder, tmp_path):
    write_tree(folder, {"requirements.txt": "outer"})
    ran = run(*CREATE, PIP_FIND_LINKS=links(tmp_path / "wheels", ACME))
    assert versions(folder) == {"outer": "1.0", "acme-core": "1.0"} and "outside the project" in ran.text
    shutil.rmtree(tmp_path / "wheels")
    run("update", "--no-install", expect=5)


def test_a_machines_copies_of_public_packages_stay_out_of_the_lock(run, folder, tmp_path):
    publish_wheels(tmp_path / "store", [Wheel("copied", "1.0"), Wheel("setuptools", "80.0"), *ACME])
    cpu = links(tmp_path / "cpu", [Wheel("torch", "2.13.0+cpu")])
    machine = {"PIP_EXTRA_INDEX_URL": (tmp_path / "store").as_uri(), "PIP_FIND_LINKS": f"{cpu} {tmp_path}/absent"}
    write_tree(folder, {"requirements.txt": "copied"})
    run("create", "--cuda=12.8", "--torch=2.10", "--torch-from=wheels", *CREATE[2:], **machine)
    assert versions(folder).items() >= {"copied": "2.0", "torch": "2.10.0"}.items()
    assert not any(str(tmp_path).encode() in content for content in committed_files(folder).values())
    run("add", "acme-core", "--no-install", **machine)
    assert versions(folder)["acme-core"] == "1.0"


def test_a_store_of_public_packages_never_stands_in_for_a_private_index(run, folder, mirror, private, tmp_path):
    store = links(tmp_path / "store", [Wheel("acme", "99.0"), Wheel("copied", "1.0"), Wheel("setuptools", "80.0")])
    write_tree(folder, {"requirements.txt": "acme"})
    run(*CREATE, PIP_EXTRA_INDEX_URL=private.index)
    run("update", "--no-install", PIP_FIND_LINKS=store)
    assert versions(folder) == OURS and not asked_publicly(mirror)
    assert private.index in run("add", "acme-core", "--no-install", PIP_FIND_LINKS=store).stderr
    private.faults["/copied/"] = 500
    run("add", "--pypi", "copied", "--no-install", PIP_FIND_LINKS=store, expect=5)


def test_a_wheel_for_one_minor_of_any_python_keeps_its_pin(run, folder):
    write_tree(folder, {"requirements.txt": "minor==1.0"})
    assert "requirement-relaxed" not in run(*CREATE).causes and versions(folder) == {"minor": "1.0"}


ZEROS = "0" * 64


@pytest.mark.parametrize(
    "line",
    [
        f"plain==1.0 --hash=sha256:{ZEROS}",
        f"plain==1.0 \\\n  --hash=sha512:{ZEROS * 2}",
        f"kernels==1.0 --hash=sha256:{ZEROS}",
        "outer\n-c hashed.txt",
        f"URL/plain/plain-1.0-py3-none-any.whl#sha256={ZEROS}",
        f"kernels @ URL/kernels/kernels-1.0.tar.gz --hash=sha256:{ZEROS}",
        f"URL/kernels/kernels-1.0.tar.gz#md5={ZEROS[:32]}",
    ],
)
def test_a_file_with_another_hash_is_refused(run, folder, mirror, line):
    files = {"requirements.txt": line.replace("URL", f"{mirror.url}simple")}
    write_tree(folder, files | {"hashed.txt": f"acme-core==99.0 --hash=sha256:{ZEROS}"})
    assert run(*CREATE, "--yes", expect=1).causes == ["hash-mismatch"] and not (folder / "pixi.lock").exists()


def test_only_a_file_that_the_hashes_allow_is_locked(run, folder, channels):
    def pinned(name, algorithm):
        digest = hashlib.new(algorithm, (channels / f"simple/{name}/{name}-1.0-py3-none-any.whl").read_bytes())
        return f"{name}==1.0 --hash=sha256:{ZEROS} --hash={algorithm}:{digest.hexdigest()}\n"

    text = pinned("twins", "sha256") + pinned("plain", "sha512") + f"copied==0.5 --hash=sha256:{ZEROS}"
    write_tree(folder, {"requirements.txt": text})
    assert run(*CREATE).causes == ["requirement-left-out"]
    assert versions(folder) == {"twins": "1.0", "plain": "1.0"} and "py3-none-any" in locked(folder)["twins"].location
    run("check")
    write_tree(folder, {"requirements.txt": text.replace("sha512:", "sha512:0")})
    run("check", expect=1)
