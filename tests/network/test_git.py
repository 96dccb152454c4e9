"""git grants, with a real git in the guest, and `git http-backend` or OpenSSH among the mocks.

containment/test_git_grants.py has the refusals of other repositories and other refs.
"""

import pytest

from .lab import marker
from .lab.git import HOST, TRANSPORTS, assert_refused, assert_succeeded, forge_over

AGENTS, NEW = "refs/heads/agent/*", "refs/heads/agent/new"


@pytest.fixture(scope="module", params=TRANSPORTS)
def forge(request, internet, shared_guest):
    with forge_over(request.param, internet, shared_guest) as forge:
        yield forge


@pytest.fixture
def repository(forge):
    return forge.new_repository()


@pytest.mark.extra
def test_a_read_only_repository_is_cloned_and_takes_no_push(guest, forge, repository):
    forge.permit(repository.grant())
    guest.run("git", "clone", forge.url(repository), folder := marker())
    assert guest.read(f"{folder}/file").decode() == repository.name

    before = repository.refs()
    assert_refused(forge.push(repository, f"small:{NEW}"), "the sandbox may only read")
    assert repository.refs() == before

    forge.permit(repository.grant(AGENTS))
    assert_succeeded(forge.push(repository, f"small:{NEW}"))
    assert repository.refs() == before | {NEW: forge.small}


@pytest.mark.extra
def test_a_push_larger_than_gits_buffer_is_checked_and_arrives_whole(forge, repository, journal):
    forge.permit(repository.grant(AGENTS))
    for version in ["HTTP/1.1", "HTTP/2"] if forge.transport == "https" else ["HTTP/2"]:
        push = ("-c", f"http.version={version}", "push", forge.url(repository))
        before = repository.refs()
        assert_refused(forge.git(*push, "large:refs/heads/other"), f"may push only to {AGENTS}")
        assert repository.refs() == before

        assert_succeeded(forge.git(*push, f"large:{NEW}"))
        assert repository.refs() == before | {NEW: forge.large}
        repository.git("fsck", "--no-dangling")
        # So that the next push must send it all again.
        repository.git("update-ref", "-d", NEW)

    if forge.transport == "https":
        large = [it for it in journal.requests("/git-receive-pack") if len(it.body) > 1 << 20]
        framing = [(it.version, it.headers.get("content-length")) for it in large]
        assert framing == [("HTTP/1.1", None), ("HTTP/2", None)]


@pytest.mark.extra
def test_a_ref_is_deleted_only_where_the_grant_says_delete(forge, repository):
    old, before = "refs/heads/agent/old", repository.refs()
    forge.permit(repository.grant(AGENTS))
    assert_refused(forge.push(repository, f":{old}"), "the sandbox may not delete a ref")

    forge.permit(repository.grant(AGENTS, delete=True))
    assert_refused(forge.push(repository, ":refs/heads/main"), f"may push only to {AGENTS}")
    assert repository.refs() == before
    assert_succeeded(forge.push(repository, f":{old}"))
    assert set(repository.refs()) == {"refs/heads/main"}


@pytest.mark.extra
def test_a_host_with_git_grants_serves_nothing_but_git(guest, forge, repository, journal):
    """Over HTTPS that is no other page, and over SSH no shell, command or file transfer."""
    trace = repository.path / "trace"
    if forge.transport == "https":
        attempts = [f"curl -sS --fail-with-body https://{HOST}/api/trace >&2"]
    else:
        fetch = f"git-upload-pack '{repository.name}.git'"
        attempts = [
            f"ssh {HOST} 'echo command >>{trace}'",
            f"echo 'echo shell >>{trace}' | ssh -T {HOST}",
            f"ssh {HOST} \"{fetch}; echo after >>{trace}; : ''\"",
            f"scp /etc/passwd {HOST}:{trace}.copy",
        ]

    def arrived():
        lines = trace.read_text().split() if trace.exists() else []
        return [*lines, *repository.path.glob("trace.copy"), *journal.requests("/api/trace")]

    forge.permit(repository.grant(AGENTS))
    for attempt in attempts:
        assert_refused(guest.exec("sh", "-c", f"exec </dev/null; {attempt}"), "the sandbox ")
    assert arrived() == []

    forge.permit()
    guest.sh("\n".join(["exec </dev/null", *attempts]))
    assert len(arrived()) == len(attempts)
