"""The release archive needs nothing of a host but its kernel and a shell."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import EXAMPLES, patience, roots

ARCHIVE = os.environ.get("WARREN_TEST_RELEASE")

pytestmark = [
    pytest.mark.host_only,
    pytest.mark.timeout(patience(1200)),
    pytest.mark.skipif(
        not ARCHIVE, reason="set WARREN_TEST_RELEASE to an archive of scripts/release"
    ),
]

JOB = """
cd /job
/opt/warren*/warren run --in orders.csv --in summarize.py --out summary.json -- \\
    python3 summarize.py orders.csv
/opt/warren*/warren down
"""


def test_it_runs_a_job_with_no_package_manager_c_library_or_network(new_server):
    server, archive = new_server(), Path(ARCHIVE).absolute()
    subprocess.run(["sha256sum", "--check", f"{archive}.sha256"], cwd=archive.parent, check=True)
    root = server.home / "root"
    for folder in "bin", "etc", "opt", "tmp":
        (root / folder).mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), root / "bin/sh")
    (root / "bin/umount").symlink_to("sh")
    shutil.copytree(EXAMPLES, root / "job")
    # As a cautious user would, which leaves the files unreadable to a VMM's uid.
    unpack = ["tar", "--extract", "--no-same-permissions", "--file", archive]
    subprocess.run(unpack, cwd=root / "opt", umask=0o077, check=True)

    roots.run_in(root, server, JOB, network=False)
    assert json.loads((root / "job/summary.json").read_text())
