"""What one sandbox's traffic can cost the server and the other sandboxes."""

from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from harness import MIB, host, patience

API = "api.example.com"
CONNECTIONS = 256


@pytest.mark.extra
def test_a_large_download_adds_under_20_mib_to_the_server(guest, server, full, record_property):
    def resident():
        return int(host.proc_fields(Path(f"/proc/{server.pid}/status"))["VmRSS"].split()[0]) << 10

    def download(mib):
        curl = ["curl", "-fsS", "--http1.1", "-o", "/dev/null", "-w", "%{size_download}"]
        command = guest.start(*curl, f"https://{API}/zeros/{mib}")
        assert command.output().stdout == b"%d" % (mib * MIB)

    mib = 1024 if full else 64
    guest.allow(API)
    download(0)
    before = peak = resident()
    with ThreadPoolExecutor() as pool:
        downloading = pool.submit(download, mib)
        while wait([downloading], timeout=0.01).not_done:
            peak = max(peak, resident())
    downloading.result(patience())

    added = (peak - before) / MIB
    record_property(f"server memory added by a download of {mib} MiB", f"{added:.1f} MiB")
    assert added < 20


@pytest.mark.extra
def test_a_sandbox_at_its_connection_limit_does_not_stall_another(guest, api):
    guest.probe("close_all")
    guest.allow(f"{API}:8080")
    neighbour = api.create(network={"allow": [API]})
    try:
        assert guest.probe("hold_many", CONNECTIONS + 4, API, 8080) == CONNECTIONS
        assert guest.decisions(reason="connection_limit")
        assert neighbour.run("curl", "-fsS", f"https://{API}/") == "served"
        assert guest.probe("echo_on", 0, "still open") == "still open"
    finally:
        guest.probe("close_all")
