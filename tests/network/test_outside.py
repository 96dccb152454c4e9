"""A step lists what left the sandbox and cannot be undone."""

import pytest

from .lab import Guest, marker
from .lab.guest import bearer

API, OTHER = "api.example.com", "other.example.com"


def sent(host, method=None, path=None):
    return {"host": host, "port": 443, "method": method, "path": path}


def test_steps_and_their_undo_name_writes_and_uninspected_connections(api):
    guest = Guest(api.create()).start_probe()
    guest.set_secret("token", value := marker())
    guest.set_policy(allow=[API, OTHER], passthrough=[OTHER], inject=[bearer(API)])
    guest.get(API, "/read")
    guest.get("refused.example.com", "/never", method="POST")
    guest.probe("hold", "kept", OTHER)
    guest.get(API, "/issues?token=hidden", method="POST", body="{}")
    guest.probe("request_on", "kept", OTHER, "/")

    post, connection = sent(API, "POST", "/issues"), sent(OTHER)
    steps = guest.steps()[1:]
    assert [step["outside"] for step in steps] == [[], [], [connection], [post], [connection]]
    assert value not in str(steps)
    assert guest.undo(before=steps[3]["n"])["outside"] == [post, connection]


@pytest.mark.extra
def test_an_undo_names_what_an_earlier_job_has_sent_since_but_not_before(api):
    guest = Guest(api.create(network={"allow": [API]}))
    script = f"while read path; do curl -s -d x https://{API}/$path; echo; echo sent $path; done"
    job = guest.start("sh", "-c", script, open_stdin=True)
    for path in "early", "late":
        guest.write(path, b"")
        job.send(f"{path}\n".encode())
        job.wait_for_output(f"sent {path}".encode())
    assert guest.step(1)["outside"] == [sent(API, "POST", "/early"), sent(API, "POST", "/late")]
    assert guest.undo()["outside"] == [sent(API, "POST", "/late")]
