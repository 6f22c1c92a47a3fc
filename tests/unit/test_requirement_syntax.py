import pytest

from provisioner.rules.requirement_syntax import marker_environment, marker_holds, split_clauses


@pytest.mark.parametrize(
    ("marker", "platform", "python", "holds"),
    [
        ("", "linux-64", (3, 12), True),
        ("sys_platform == 'win32'", "win-64", (3, 12), True),
        ("platform_machine == 'x86_64'", "linux-aarch64", (3, 12), False),
        ("python_full_version >= '3.12.3'", "linux-64", (3, 12), True),
        ("python_full_version >= '3.12.3'", "linux-64", (3, 12, 1), False),
        ("extra == 'test'", "linux-64", (3, 12), False),
        ("python_version is 3", "linux-64", (3, 12), None),
    ],
)
def test_markers_are_judged_for_the_target_and_not_for_this_machine(marker, platform, python, holds):
    assert marker_holds(marker, marker_environment(platform, python)) is holds


def test_clauses_lose_wildcards_and_labels_but_not_prereleases():
    assert split_clauses("==1.2.*, >= 2.0rc1|^v3.1+cu118") == [("==", "1.2"), (">=", "2.0rc1"), ("^", "3.1")]
