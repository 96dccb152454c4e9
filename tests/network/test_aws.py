"""Unmodified boto3 and AWS CLI in a guest that has only placeholders. SeaweedFS checks the
signatures for S3, and botocore on the host those that reach the mocks.

containment/test_aws_signing.py has more refusals. AWS's names, like all, lead to the mocks.
"""

import gzip
import json
import re
import textwrap
from pathlib import Path

import pytest

from .lab import aws, libraries, marker
from .lab.pages import Response

pytestmark = pytest.mark.host_only

pytest.importorskip("botocore", reason="botocore is not installed")
import botocore.session  # noqa: E402
from botocore import auth, awsrequest, credentials, serialize, utils  # noqa: E402

AWS = "*.amazonaws.com"
SETTINGS = {"AWS_DEFAULT_REGION": aws.REGION, "AWS_EC2_METADATA_DISABLED": "true"}
ODD_KEYS = ["a b+c", "ü/日本", "50%25 & more=?#", "a:b@c,d;e~(f)*'!$"]

# boto3 takes long to load in an emulated guest, so one process runs every test's script.
INTERPRETER = """
import boto3, functools, json, os, traceback
from botocore.exceptions import ClientError

def error_of(call, **arguments):
    try:
        call(**arguments)
    except ClientError as error:
        return [error.response["Error"]["Code"], error.response["Error"]["Message"]]

client = functools.cache(boto3.client)
os.mkfifo("/tmp/boto3-scripts")
os.mkfifo("/tmp/boto3-results")
print("ready", flush=True)
while True:
    with open("/tmp/boto3-scripts") as scripts:
        script, variables = json.load(scripts)
    try:
        exec(script, scope := globals() | variables)
        reply = {"result": scope["result"]}
    except Exception:
        reply = {"failure": traceback.format_exc()}
    with open("/tmp/boto3-results", "w") as results:
        json.dump(reply, results)
"""


@pytest.fixture(scope="module")
def boto3(internet, shared_guest):
    """Runs a script in the guest with these variables, and returns its `result`."""
    guest = shared_guest
    variables = SETTINGS | {"PYTHONPATH": libraries.install(internet, guest, "boto3")}
    # A command gets the placeholders of the policy that it starts under.
    guest.set_policy(inject=[aws.Account(guest).rule(AWS, "s3")])
    interpreter = guest.start("python3", "-c", INTERPRETER, env=variables)
    interpreter.wait_for_output(b"ready")

    def run(script, **variables):
        asking = 'printf %s "$1" >/tmp/boto3-scripts; cat /tmp/boto3-results'
        question = json.dumps([textwrap.dedent(script), variables])
        reply = json.loads(guest.run("sh", "-ec", asking, "-", question))
        assert "failure" not in reply, reply["failure"]
        return reply["result"]

    yield run
    interpreter.signal("KILL")


@pytest.fixture(scope="module")
def s3_server(internet):
    with aws.running_s3(internet) as server:
        yield server


@pytest.fixture
def s3(s3_server, boto3, guest):
    """Like `boto3`, for a script that has `s3`, a client of the real server."""
    s3_server.permit(guest)
    start = f"s3 = client('s3', endpoint_url='https://{s3_server.address}')\n"
    return lambda script, **variables: boto3(start + textwrap.dedent(script), **variables)


@pytest.fixture
def account(boto3, guest):
    return aws.Account(guest)


@pytest.mark.extra
def test_boto3_puts_lists_and_gets_objects_with_odd_keys(s3):
    keys = sorted(f"odd/{key}" for key in ODD_KEYS)
    script = """
        for key in keys:
            s3.put_object(Bucket="warren", Key=key, Body=key.encode(), Metadata={"note": "a  b"})
        listed = s3.list_objects_v2(Bucket="warren", Prefix="odd/", StartAfter="odd/ +")["Contents"]
        bodies = [s3.get_object(Bucket="warren", Key=key)["Body"].read().decode() for key in keys]
        result = sorted(it["Key"] for it in listed), bodies
    """
    assert s3(script, keys=keys) == [keys, keys]


@pytest.mark.extra
def test_boto3_uploads_in_parts_and_downloads_a_range(s3):
    script = """
        import io
        content, where = os.urandom(1 << 16) * 130, {"Bucket": "warren", "Key": "large"}
        s3.upload_fileobj(io.BytesIO(content), **where)
        # It spans the two parts.
        start, end = (8 << 20) - 1000, (8 << 20) + 1000
        piece = s3.get_object(Range=f"bytes={start}-{end - 1}", **where)
        is_same = piece["Body"].read() == content[start:end]
        result = piece["ETag"].strip('"').partition("-")[2], piece["ContentRange"], is_same
    """
    assert s3(script) == ["2", f"bytes 8387608-8389607/{130 << 16}", True]


@pytest.mark.extra
def test_the_s3_server_rejects_a_signature_made_with_the_wrong_secret(guest, s3_server, s3):
    script = 'result = error_of(s3.put_object, Bucket="warren", Key="secret", Body=b"text")'
    s3_server.permit(guest, secret=marker())
    assert s3(script)[0] == "SignatureDoesNotMatch"
    s3_server.permit(guest)
    assert s3(script) is None


@pytest.mark.extra
def test_the_aws_cli_copies_a_large_file_both_ways_and_lists_it(guest, internet, s3_server):
    variables = SETTINGS | {"PYTHONPATH": libraries.install(internet, guest, "awscli")}
    variables["AWS_ENDPOINT_URL"] = f"https://{s3_server.address}"
    s3_server.permit(guest)

    def cli(*arguments):
        return guest.run("python3", "-m", "awscli", "s3", *arguments, env=variables)

    # Above 8 MiB it uploads in parts, and downloads in ranges.
    guest.sh("head -c 9000000 /dev/urandom >/tmp/cli-sent")
    cli("cp", "/tmp/cli-sent", url := f"s3://warren/cli/{ODD_KEYS[0]}")
    assert cli("ls", "s3://warren/cli/").endswith(f" 9000000 {ODD_KEYS[0]}")
    cli("cp", url, "/tmp/cli-returned")
    guest.run("cmp", "/tmp/cli-sent", "/tmp/cli-returned")


def is_signed_with(secret, service, request):
    """Whether botocore arrives at the request's signature, and that covers the session token."""
    fields = dict(re.findall(r"(\w+)=([^,]+)", request.headers["authorization"]))
    headers = {name: request.headers[name] for name in fields["SignedHeaders"].split(";")}
    assert {"host", "x-amz-date", "x-amz-security-token"} <= set(headers)
    url = f"https://{request.headers['host']}{request.target}"
    same = awsrequest.AWSRequest(request.method, url, headers, request.body)
    same.context["timestamp"] = request.headers["x-amz-date"]
    kind = auth.S3SigV4Auth if service == "s3" else auth.SigV4Auth
    signer = kind(credentials.Credentials("unused", secret), service, aws.REGION)
    text = signer.string_to_sign(same, signer.canonical_request(same))
    return signer.signature(text, same) == fields["Signature"]


@pytest.mark.parametrize(
    ("service", "call"),
    [
        ("sts", "get_caller_identity()"),
        ("dynamodb", "list_tables(Limit=5)"),
        # Every service but S3 encodes the path a second time for the signature.
        ("lambda", "get_function(FunctionName='123456789012:function:f', Qualifier='$LATEST')"),
        ("s3", "delete_object(Bucket='mock', Key='a b/../ü//%2F', VersionId='1+ 1')"),
    ],
    ids=["query", "json", "rest", "s3"],
)
@pytest.mark.extra
def test_a_signature_with_a_session_token_is_the_one_that_botocore_makes(
    guest, internet, journal, boto3, account, monkeypatch, service, call
):
    body = b"<R><GetCallerIdentityResult/></R>" if service == "sts" else b""
    monkeypatch.setattr(internet.pages, "respond", lambda _: Response(body=[body]))
    guest.set_policy(allow=[AWS], inject=[account.rule(AWS, service)])
    script = f"result = client('{service}').{call}['ResponseMetadata']['HTTPStatusCode']"
    assert boto3(script) == 200

    [request] = journal.requests("/")
    assert account.has_signed(request)
    assert is_signed_with(account.secret, service, request)
    assert not is_signed_with(marker(), service, request)
    assert not journal.holding(account.secret) and not journal.holding("warren-placeholder")


@pytest.mark.extra
def test_boto3_raises_the_gateways_reason_for_a_refusal(guest, journal, boto3, account):
    guest.set_policy(allow=[AWS], inject=[account.rule(AWS, "s3", "sts")])
    script = """
        role = {"RoleArn": "arn:aws:iam::123456789012:role/mock", "RoleSessionName": "mock"}
        result = [
            error_of(client("sts").assume_role, **role),
            error_of(client("sts").get_session_token),
            error_of(client("s3").create_session, Bucket="mock"),
            error_of(client("dynamodb").list_tables),
        ]
    """
    reasons = [f"{name} would give" for name in ("AssumeRole", "GetSessionToken", "CreateSession")]
    reasons.append("does not sign for dynamodb")
    for (code, message), reason in zip(boto3(script), reasons, strict=True):
        assert code.startswith("AccessDenied") and reason in message
    assert journal.requests("/") == []

    script = "result = client('s3').get_object(Bucket='mock', Key='a')['Body'].read().decode()"
    assert boto3(script) == "served"
    assert [account.has_signed(request) for request in journal.requests("/")] == [True]


def holds_secret_key(shape, seen):
    if shape is None or shape.name in seen:
        return False
    seen.add(shape.name)
    members = getattr(shape, "members", {})
    inner = [*members.values(), getattr(shape, "member", None), getattr(shape, "value", None)]
    is_here = "secretaccesskey" in map(str.lower, members)
    return is_here or any(holds_secret_key(it, seen) for it in inner)


def operations_that_return_secret_keys(session):
    for file in sorted(Path(botocore.__file__).with_name("data").glob("*/*/service-2.json*")):
        # To parse every model would take ten times as long.
        text = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        if b'"secretaccesskey"' in text.lower():
            service = session.get_service_model(file.parts[-3], file.parts[-2])
            operations = map(service.operation_model, service.operation_names)
            yield from (it for it in operations if holds_secret_key(it.output_shape, set()))


def requests_for(operation, host):
    """One in each protocol of its service, signed with the placeholder."""
    service, shape = operation.service_model, operation.input_shape
    arguments = {}
    if shape:
        examples = utils.ArgumentGenerator(use_member_names=True).generate_skeleton(shape)
        arguments = {name: examples[name] for name in shape.required_members}
    placeholders = credentials.Credentials(aws.PLACEHOLDER, "placeholder")
    for protocol in service.metadata.get("protocols", [service.protocol]):
        serializer = serialize.create_serializer(protocol, include_validation=False)
        parts = serializer.serialize_to_request(arguments, operation)
        parts.pop("host_prefix", None)
        awsrequest.prepare_request_dict(parts, f"https://{host}")
        request = awsrequest.create_request_object(parts)
        auth.SigV4Auth(placeholders, service.signing_name, aws.REGION).add_auth(request)
        ready = request.prepare()
        body = ready.body.encode() if isinstance(ready.body, str) else ready.body or b""
        target = ready.url.removeprefix(f"https://{host}")
        name = f"{service.service_name} {operation.name} in {protocol}"
        yield name, [ready.method, target, body.hex(), dict(ready.headers)]


@pytest.mark.extra
def test_every_operation_that_botocore_says_returns_a_secret_key_is_refused(
    guest, journal, boto3, account
):
    host, session = "aws.example.com", botocore.session.get_session()
    operations = list(operations_that_return_secret_keys(session))
    assert {"AssumeRole", "CreateAccessKey", "CreateSession"} <= {it.name for it in operations}
    control = session.get_service_model("sts").operation_model("GetCallerIdentity")
    requests = dict(it for each in [*operations, control] for it in requests_for(each, host))
    services = {operation.service_model.signing_name for operation in operations}
    guest.set_policy(allow=[host], inject=[account.rule(host, *services)])

    script = """
        import http.client
        peer, result = http.client.HTTPSConnection(host), {}
        for name, (method, target, body, headers) in requests.items():
            peer.request(method, target, bytes.fromhex(body), headers)
            result[name] = peer.getresponse().read().decode()
    """
    replies = boto3(script, host=host, requests=requests)
    others = {name: it for name, it in replies.items() if "real credentials" not in it}
    assert others == {"sts GetCallerIdentity in query": "served"}
    assert [account.has_signed(request) for request in journal.requests("/")] == [True]
