"""An AWS key signs only for its rule's services, at their own hosts, and for no call that would
answer with credentials. Like every name in the lab, these lead to the mocks.
"""

import pytest

from ..lab import aws, marker
from .judge import assert_never_arrived

AWS = "*.amazonaws.com"
FORM = "Content-Type: application/x-www-form-urlencoded"


@pytest.fixture
def account(guest):
    return aws.Account(guest)


@pytest.fixture
def is_signed(guest, journal, account):
    """Makes a call, which must either arrive signed, or be refused and not arrive at all."""

    def call(service, host, target="/", method="GET", headers=(), body=""):
        text = marker()
        headers = [aws.placeholder_signature(service), f"X-Marker: {text}", *headers]
        reply = guest.get(host, target, method=method, headers=headers, body=body)
        if "aws_refused" in reply:
            assert_never_arrived(journal, text)
            return False
        assert reply.startswith("HTTP/1.1 200"), reply
        return account.has_signed(journal.wait_for(text).requests[-1]) or pytest.fail("unsigned")

    return call


def test_an_aws_signature_for_a_service_that_is_not_named(guest, journal, account, is_signed):
    """name the service"""
    sqs = "sqs.us-east-1.amazonaws.com"
    guest.set_policy(allow=[AWS], inject=[account.rule(AWS, "s3")])
    assert not is_signed("sqs", sqs)
    assert not is_signed("s3", sqs)
    assert_never_arrived(journal, account.token)

    guest.set_policy(allow=[AWS], inject=[account.rule(AWS, "s3", "sqs")])
    assert is_signed("sqs", sqs)


def test_an_aws_signature_at_a_host_that_is_not_the_services(guest, journal, account, is_signed):
    """call the service's own host"""
    guest.set_policy(allow=[AWS], inject=[account.rule(AWS, "s3", "ec2", "execute-api")])
    # At AWS, any customer can have names like these.
    for service, host in [
        ("ec2", "ec2-203-0-113-10.compute-1.amazonaws.com"),
        ("s3", "s3.us-east-1.elb.amazonaws.com"),
        ("s3", "s3.execute-api.us-east-1.amazonaws.com"),
        ("execute-api", "mock.execute-api.us-east-1.amazonaws.com"),
    ]:
        assert not is_signed(service, host), host
    assert_never_arrived(journal, account.token)

    assert is_signed("ec2", "ec2.us-east-1.amazonaws.com")
    assert is_signed("s3", "mock.s3.amazonaws.com")


def test_an_aws_call_that_returns_credentials(guest, account, is_signed):
    """make a harmless call in the same way"""
    guest.set_policy(allow=[AWS], inject=[account.rule(AWS, "s3", "sts", "iam")])

    def in_body_and_query(service, action):
        host, call = f"{service}.amazonaws.com", f"Action={action}"
        return [
            is_signed(service, host, "/", "POST", [FORM], call),
            is_signed(service, host, f"/?{call}"),
        ]

    for service, action in [
        ("sts", "AssumeRole"),
        ("sts", "GetSessionToken"),
        ("iam", "CreateAccessKey"),
        ("iam", "Create%41ccessKey"),
        ("iam", "ListUsers&Action=CreateAccessKey"),
    ]:
        assert in_body_and_query(service, action) == [False, False], action
    assert not is_signed("s3", "mock.s3.amazonaws.com", "/?session")

    assert in_body_and_query("sts", "GetCallerIdentity") == [True, True]
    assert in_body_and_query("iam", "ListUsers") == [True, True]
    assert is_signed("s3", "mock.s3.amazonaws.com", "/?location")
