"""Reading failed locks. Each fixture is what the real `pixi lock` printed, for packages on a generated index."""

from pathlib import Path

import pytest

from provisioner.pixi.failures import failure
from provisioner.requirements.uv_errors import parse_lock_failure

CAPTURED = Path(__file__).parents[1] / "fixtures" / "pixi-0.69"
REQUIRED = ("attention", "legacy", "old-reader", "new-reader", "fast", "outer", "helper")


def error_of(case):
    return failure("lock", (CAPTURED / f"{case}.txt").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("case", "blamed", "signs"),
    [
        ("another-torch", ["attention"], {"needs_other_torch"}),
        ("conda-pin", ["legacy"], set()),
        ("two-requirements", ["old-reader", "new-reader"], set()),
        ("other-python", ["fast"], set()),
        ("no-wheel", ["outer"], {"lacks_wheel"}),
        ("build-failed", [], {"build_failed"}),
        ("needs-install", [], set()),
    ],
)
def test_the_requirements_at_fault_and_the_reason(case, blamed, signs):
    parsed = parse_lock_failure(error_of(case).detail)
    assert parsed.platform == "linux-64"
    assert [name for name in parsed.mentions if name in REQUIRED] == blamed
    assert {name for name, value in vars(parsed).items() if value is True} == signs


def test_the_limits_that_packages_set():
    assert parse_lock_failure(error_of("conda-pin").detail).dependencies == [("legacy==1.0", "numpy", "<2")]
    assert parse_lock_failure(error_of("two-requirements").detail).dependencies == [
        ("old-reader==1.0", "plain", ">=0.5,<2"),
        ("old-reader", "plain", ">=0.5,<2"),
        ("new-reader==1.0", "plain", ">=2"),
    ]


def test_a_lock_that_needs_an_install_is_told_from_a_conflict():
    assert error_of("needs-install").findings[0].cause == "lock-needs-install"
    assert error_of("conda-pin").findings[0].cause == "no-stack"


def test_a_platform_is_found_in_the_longer_name_that_a_newer_pixi_gives_it():
    detail = error_of("conda-pin").detail.replace("'linux-64'", "'win-64-cuda-13'")
    assert parse_lock_failure(detail).platform == "win-64"
