from collections import Counter

from packaging.utils import canonicalize_name

from provisioner.rules import known_packages as known


def test_every_row_has_a_canonical_name_and_a_source():
    assert [row for row in known.known_packages() if not row.source or row.name != canonicalize_name(row.name)] == []


def test_a_module_has_one_provider():
    counts = Counter(module for row in known.known_packages() for module in row.modules)
    assert max(counts.values()) == 1


def test_only_a_package_that_installs_from_the_index_is_named_for_a_module():
    found = [known.package_of(module) for module in ("cv2", "tqdm", "clip", "flash_attn", "mine")]
    assert found == ["opencv-python", "tqdm", "", "", ""]


def test_conda_names():
    found = [known.name_on_index(name) for name in ("pytorch", "opencv", "lmdb", "python-lmdb", "scipy")]
    assert found == ["torch", "opencv-python", "", "lmdb", "scipy"]
    assert "opencv" not in known.conda_name_map()


def test_a_limit_on_numpy_reaches_every_variant():
    assert known.needs_numpy_1("opencv-contrib-python", (4, 9))
    assert not known.needs_numpy_1("opencv-python", (4, 10, 0, 84))
    assert not known.needs_numpy_1("pillow", (4, 9))
