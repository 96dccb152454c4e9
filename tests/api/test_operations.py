"""Operations, lists and idempotency."""

import json
from concurrent.futures import ThreadPoolExecutor

from harness import MEMORY_MIB, MIB, Sandbox, wait_until

from .replies import authorized, database_bytes, once, plain_client, problem


def test_an_operation_is_accepted_at_once_and_can_be_waited_for(api):
    response = api.http.post("/v1/sandboxes", json={"memory_mib": MEMORY_MIB})
    assert response.status_code == 202
    location = response.headers["location"]
    assert location == f"/v1/operations/{response.json()['id']}"
    ended = api.http.get(location, headers={"Prefer": "wait=600"})
    assert (ended.status_code, ended.json()["state"]) == (200, "succeeded")

    path = f"/v1/sandboxes/{ended.json()['result']['id']}"
    deleted = api.http.delete(path, headers={"Prefer": "wait=600"})
    assert (deleted.status_code, deleted.json()["state"]) == (200, "succeeded")


def test_sandboxes_are_paged_newest_first_and_filtered(api):
    labels = [{"team": "a", "x&y": "é ="}, {"team": "a"}, {"team": "b"}]
    first, second, third = (api.create(metadata=metadata).id for metadata in labels)
    Sandbox(api, second).pause(memory=False)

    def found(**query):
        return [sandbox.id for sandbox in api.sandboxes(**query)]

    page = api.get("/v1/sandboxes", limit=2)
    assert [item["id"] for item in page["items"]] == [third, second]
    rest = api.get("/v1/sandboxes", limit=2, cursor=page["next_cursor"])
    assert ([item["id"] for item in rest["items"]], rest["next_cursor"]) == ([first], None)
    assert found(state="paused") == [second]
    assert found(limit=1, **{"metadata.team": "a"}) == [second, first]
    assert found(**{"metadata.team": "a", "metadata.x&y": "é ="}) == [first]
    assert found(state="paused", **{"metadata.team": "b"}) == []


def test_commands_are_paged_oldest_first(shared):
    ids = [shared.exec("true")["id"] for _ in range(3)]
    listed = [command["id"] for command in shared.api.items(f"{shared.path}/commands", limit=2)]
    assert listed[-3:] == ids and len(set(listed)) == len(listed)


def test_replies_carry_the_generation_and_a_request_can_demand_one(api, sandbox):
    def touch(generation):
        headers = {"Warren-Generation": generation}
        return api.http.put(f"{sandbox.path}/files?path=touched", headers=headers)

    checkpoint = sandbox.checkpoint()["id"]
    assert touch("1").headers["warren-generation"] == "1"
    rolled_back = api.http.post(
        f"{sandbox.path}/rollback", json={"checkpoint": checkpoint}, headers={"Prefer": "wait=600"}
    )
    assert rolled_back.headers["warren-generation"] == "2"

    stale = touch("1")
    problem(stale, 409, "generation_mismatch")
    untouched = api.http.get(f"{sandbox.path}/files?path=touched")
    problem(untouched, 404, "file_not_found")
    assert stale.headers["warren-generation"] == untouched.headers["warren-generation"] == "2"
    assert touch("2").status_code == 200


def test_a_repeated_create_gives_the_same_operation_as_it_is_now(api):
    def create(headers=None, **options):
        return once(api, "/v1/sandboxes", "create", headers, memory_mib=MEMORY_MIB, **options)

    first = create()
    waited = create({"Prefer": "wait=600"})
    assert (first.status_code, waited.status_code) == (202, 200)
    assert (waited.json()["id"], waited.json()["state"]) == (first.json()["id"], "succeeded")
    assert create().json() == waited.json()
    problem(create(name="another"), 422, "idempotency_key_reused")
    assert len(api.sandboxes()) == 1


def test_a_command_runs_once_though_its_client_hangs_up(server, shared):
    script = "echo ran >>runs; until [ -e go ]; do sleep 0.05; done; echo the-$((6*7))-output"
    # The step keeps the end of the output, so only the stored reply has the start.
    script += "; seq 2000"
    route, body = f"{shared.path}/exec", json.dumps({"cmd": ["sh", "-c", script]})
    headers = authorized(shared.api, **{"Idempotency-Key": "hang-up"})

    def repeat():
        return shared.api.http.post(route, content=body, headers=headers)

    with plain_client(server) as client:
        client.request("POST", route, body, headers)
        wait_until(lambda: "runs" in shared.names_in("."), "the command runs")
    problem(repeat(), 409, "idempotency_key_busy")
    shared.write("go", b"")
    wait_until(lambda: repeat().status_code == 200, "the reply is remembered")
    assert repeat().json()["stdout"].startswith("the-42-output\n1\n")
    assert repeat().headers["warren-generation"] == "1"
    assert shared.read("runs") == b"ran\n"
    assert b"the-42-output" not in database_bytes(server)


def test_requests_that_race_with_one_key_take_effect_once(api):
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: once(api, "/v1/keys", "race", name="raced"), range(8)))
    assert {201} <= {reply.status_code for reply in replies} <= {201, 409}
    assert [key["name"] for key in api.items("/v1/keys")].count("raced") == 1


def test_a_refusal_frees_its_idempotency_key_and_api_keys_do_not_share_them(server, api):
    problem(once(api, "/v1/keys", "retry", name="no spaces"), 400, "invalid_request")
    created = once(api, "/v1/keys", "retry", name="fine").json()
    again = once(server.client(created["key"]), "/v1/keys", "retry", name="fine").json()
    assert again["id"] != created["id"]


def test_a_reply_too_large_to_keep_is_not_made_twice(shared):
    cmd = ["sh", "-c", f"echo ran >>large; yes | head -c {MIB}"]
    assert len(once(shared.api, f"{shared.path}/exec", "large", cmd=cmd).json()["stdout"]) == MIB
    repeat = once(shared.api, f"{shared.path}/exec", "large", cmd=cmd)
    assert "too large" in problem(repeat, 422, "idempotency_key_reused")
    assert shared.read("large") == b"ran\n"
