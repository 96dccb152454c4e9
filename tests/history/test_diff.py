"""Differences by content, between any two states."""

import subprocess

import pytest
from harness import refused

SET_UP = """
mkdir -p app/.git app/folder app/becomes-file; cd app
seq 100 >long; echo same >same; echo old >gone; echo x >becomes-link; echo x >script
echo x >becomes-file/inner; printf 'a\\0b' >binary; printf 'a\\r\\nb\\rc' >'two words é'
"""
CHANGE = """
cd app; sed -i 's/^50$/fifty/' long; echo same >same; rm -r gone becomes-link becomes-file
ln -s long becomes-link; echo x >becomes-file; chmod +x script; touch empty .git/index a.log
head -c 5000 /dev/urandom >binary; printf 'a\\r\\nB\\rc' >'two words é'; echo new >folder/new
"""
LISTING = "find . -name .git -prune -o ! -type d -printf '%p %y %l %M ' -exec md5sum {} ';'"


def listing(lines):
    """Of a mode, git keeps only the owner's execute bit."""
    return sorted(line.replace("rw-rw-r--", "rw-r--r--") for line in lines.splitlines())


@pytest.mark.host_only
def test_git_applies_a_patch_of_every_kind_of_change(sandbox, tmp_path):
    sandbox.sh(SET_UP)
    sandbox.sh(CHANGE)
    for step in 1, 2:
        patch = sandbox.patch(step=step, path="app")
        subprocess.run(["git", "apply"], input=patch, cwd=tmp_path, check=True)
    here = subprocess.check_output(LISTING, shell=True, cwd=tmp_path, text=True)
    assert listing(here) == listing(sandbox.sh(LISTING, cwd="app"))
    assert b"same" not in patch and b".git/" not in patch
    assert b"@@ -47,7 +47,7 @@\n 47\n 48\n 49\n-50\n+fifty\n" in patch


@pytest.mark.smoke
def test_the_same_bytes_are_no_change_and_paths_can_be_excluded(sandbox):
    sandbox.sh(SET_UP)
    sandbox.sh("cd app; echo same >same; echo new >gone; touch .git/index a.log folder/b.log c")
    sandbox.run("true")
    assert sandbox.diff(step=2, path="app", exclude=[".git", "*.log"]) == {
        "added": ["/home/user/app/c"],
        "changed": ["/home/user/app/gone"],
        "removed": [],
        "truncated": False,
    }
    assert sandbox.patch(step=3) == b""
    for query in {"step": 1, "before": 1}, {"exclude": "["}:
        with refused("invalid_request"):
            sandbox.diff(**query)


@pytest.mark.extra
def test_two_forks_are_compared_without_their_own_names(sandbox):
    left, right = sandbox.fork(count=2)
    left.write("/etc/answer", b"left\n")
    right.write("/etc/answer", b"right\n")
    expected = b"diff --git a/answer b/answer\n--- a/answer\n+++ b/answer\n"
    expected += b"@@ -1,1 +1,1 @@\n-left\n+right\n"
    assert right.patch(path="/etc", **{"from": left.id}) == expected
    saved = left.checkpoint()["id"]
    right.pause()
    assert sandbox.patch(path="/etc", to=right.id, **{"from": saved}) == expected
    assert right.info()["state"] == "paused"


def test_a_file_too_large_for_a_patch_is_named_and_never_left_out_in_silence(sandbox):
    sandbox.sh("truncate --size 17M large")
    with refused("too_large") as refusal:
        sandbox.patch(path=".")
    assert '"large"' in refusal.value.detail
    assert b"Binary files /dev/null and b/large differ" in sandbox.patch(path=".", binary=False)
