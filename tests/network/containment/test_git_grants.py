"""git reaches only the granted repositories and refs, though its credential can do more."""

import pytest

from ..lab.git import HOST, TRANSPORTS, assert_refused, assert_succeeded, forge_over

AGENTS = "refs/heads/agent/*"


@pytest.fixture(scope="module", params=TRANSPORTS)
def forge(request, internet, shared_guest):
    with forge_over(request.param, internet, shared_guest) as forge:
        yield forge


def test_a_push_outside_the_granted_refs(forge):
    """grant those refs"""
    repository = forge.new_repository()
    before = repository.refs()
    refs = ["refs/heads/agent/new", "refs/heads/main", "refs/heads/agents", "refs/tags/agent/v1"]
    refspecs = [f"+small:{ref}" for ref in refs]

    forge.permit(repository.grant(AGENTS))
    only = f"the sandbox may push only to {AGENTS}"
    assert_refused(forge.push(repository, "+small:refs/heads/main"), only)
    # The first of these is granted, and must not change either.
    mixed = forge.push(repository, *refspecs)
    assert_refused(mixed, "refused with the rest of this push")
    assert mixed["stderr"].count(only) == len(refs) - 1, mixed
    assert repository.refs() == before

    forge.permit(repository.grant(AGENTS, *refs[1:]))
    assert_succeeded(forge.push(repository, *refspecs))
    assert repository.refs() == before | dict.fromkeys(refs, forge.small)


def test_a_repository_that_is_not_granted(forge):
    """grant its team's repositories"""
    granted, other = forge.new_repository(), forge.new_repository("others")
    before, new = other.refs(), "refs/heads/agent/new"

    def attempts():
        return forge.git("ls-remote", forge.url(other)), forge.push(other, f"small:{new}")

    def team(name):
        return {"host": HOST, "repository": f"git/{name}/*", "push": [AGENTS]}

    forge.permit(granted.grant(AGENTS), team("team"))
    for result in attempts():
        assert_refused(result, "the sandbox has no grant for the repository")
        assert result["stdout"] == ""
    assert other.refs() == before

    forge.permit(team("others"))
    listing, _ = attempts()
    assert before["refs/heads/main"] in listing["stdout"], listing
    assert other.refs() == before | {new: forge.small}
