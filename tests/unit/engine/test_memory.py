import pytest

from splitserve.host_memory import available_bytes

V1 = {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 700, "memory.stat": "total_inactive_file 50"}
V2 = {"memory.max": 1000, "memory.current": 700, "memory.stat": "anon 650\ninactive_file 50"}


@pytest.mark.parametrize(
    ("membership", "groups"),
    [
        ("0::/a/b", {"a/b": V2}),
        ("0::/a/b", {"a/b": V2 | {"memory.max": "max"}, "a": V2}),
        ("0::/a/b", {"a/b": V2 | {"memory.max": 5000}, "a": V2}),
        ("5:cpu:/other\n4:memory:/a\n0::/", {"memory/a": V1}),
        ("4:memory:/named/by/the/host", {"memory": V1}),
    ],
)
def test_the_tightest_cgroup_limit_applies_and_page_cache_counts_as_free(tmp_path, membership, groups):
    (tmp_path / "cgroup").write_text(membership)
    for name, files in groups.items():
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        for file, content in files.items():
            (tmp_path / name / file).write_text(f"{content}\n")
    assert available_bytes(tmp_path / "cgroup", tmp_path) == 350


def test_without_cgroups_the_machine_is_the_limit(tmp_path):
    assert available_bytes(tmp_path / "absent", tmp_path) > 2**20
