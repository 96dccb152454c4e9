"""A checkpoint as one file, which another installation runs."""

import json

import lz4.frame
import pytest
from harness import refused, witness

SECRET = "a-secret-that-must-stay-behind"


def export(api, checkpoint, **query):
    return api.request("GET", f"/v1/checkpoints/{checkpoint}/export", params=query).content


def import_(api, file, **query):
    return api.request("POST", "/v1/checkpoints/import", params=query, content=file).json()


@pytest.fixture(scope="module")
def original(server):
    """A project, and its sandbox at step 1 with a checkpoint called `moving`."""
    api = server.new_project()
    api.request("PUT", "/v1/secrets/token", json={"value": SECRET})
    inject = [{"host": "example.com", "value": "Bearer ${secret:token}"}]
    network = {"allow": ["example.com"], "inject": inject}
    sandbox = api.create(
        env={"COLOUR": "green"}, network=network, checkpoint_interval_s=0, undo=False
    )
    witness.start(sandbox, 1).checkpoint(name="moving")
    yield api
    api.delete_everything()


@pytest.fixture(scope="module")
def file(original):
    return export(original, "moving")


@pytest.fixture
def admin(server, api):
    return server.client(server.admin.post("/v1/keys", project=api.project, admin=True)["key"])


@pytest.mark.extra
def test_another_installation_runs_an_export_with_its_memory_and_is_trusted(
    new_server, file, tmp_path
):
    elsewhere = new_server().restore()
    # It makes its own, where the seed gave it the exporter's.
    (elsewhere.data_dir / "authority.pem").unlink()
    api = elsewhere.start().admin
    (tmp_path / "moving.warren").write_bytes(file)
    imported = elsewhere.cli("import", tmp_path / "moving.warren").stdout.strip()

    sandbox = api.create(checkpoint=imported)
    assert witness.step(sandbox, 2) == (1, 2)
    assert sandbox.sh("echo $COLOUR") == "green"
    assert sandbox.info()["network"]["allow"] == []
    authority = (elsewhere.data_dir / "authority.pem").read_text()
    certificate = authority.split("BEGIN CERTIFICATE-----")[1].split("-----")[0]
    assert certificate.encode() in sandbox.read("/etc/ssl/certs/ca-certificates.crt")

    # And on again, from what it has become.
    sandbox.pause()
    again = tmp_path / "again.warren"
    elsewhere.cli("export", sandbox.info()["checkpoint_id"], again)
    checkpoint = json.loads(elsewhere.cli("import", "--json", again, "--name", "again").stdout)
    assert (checkpoint["name"], checkpoint["has_memory"]) == ("again", True)
    assert witness.verified_steps(api.create(checkpoint="again")) == (1, 2)
    assert len(list(elsewhere.store.glob("checkpoints/modules*"))) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["export", "any", "new/"], "is a folder"),
        (["export", "any", "absent/file"], "there is no folder"),
        (["import"], "name a file"),
    ],
)
def test_a_mistyped_command_names_its_cause(server, tmp_path, arguments, cause):
    assert cause in server.cli(*arguments, check=False, cwd=tmp_path).stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.extra
def test_only_an_admin_imports_memory_and_anyone_the_disk(api, admin, file):
    with refused("forbidden"):
        import_(api, file[:1000], memory=True)
    disk = import_(api, file)
    assert not disk["has_memory"]
    booted = api.create(checkpoint=disk["id"])
    assert witness.file_is_at(booted, (1,)) and not witness.is_running(booted)
    assert witness.verified_steps(api.create(checkpoint=import_(admin, file)["id"])) == (1,)


@pytest.mark.one_machine("it reads the server's own keys")
@pytest.mark.extra
def test_an_export_holds_no_secret_or_key(server, original, file):
    plain = lz4.frame.decompress(file[8:])
    assert b"green" in plain and witness.program.DATA_FILE.encode() in plain
    names = ["admin.key", "installation.key", "secrets.key"]
    keys = [(server.data_dir / name).read_text().strip() for name in names]
    authority = (server.data_dir / "authority.pem").read_text()
    keys.append(authority.split("PRIVATE KEY-----")[1].split()[0])
    assert [key for key in (SECRET, original.key, *keys) if key.encode() in plain] == []


@pytest.mark.extra
def test_a_bad_file_is_refused_by_name_and_leaves_nothing(api, admin, file):
    middle = len(file) // 2
    for bad, cause in [
        (b"", "not made by"),
        (b"FROM debian\n", "not made by"),
        (b"WRNXPRT2" + file[8:100], "later format"),
        (file[:100_000], "cut short"),
        (file[:middle] + bytes(64) + file[middle + 64 :] + b"x", "cannot be imported"),
    ]:
        with refused("invalid_request") as refusal:
            import_(admin, bad)
        assert cause in refusal.value.detail
    assert api.items("/v1/checkpoints") == []


@pytest.mark.extra
def test_an_import_counts_against_the_quota(server, api, file):
    server.admin.patch(f"/v1/projects/{api.project}", quotas={"storage_mib": 20})
    with refused("quota_exceeded"):
        import_(api, file)
    assert api.items("/v1/checkpoints") == []


def test_neither_another_project_nor_a_sandboxs_own_key_exports(server, api, original):
    [checkpoint] = original.items("/v1/checkpoints")
    with refused("checkpoint_not_found"):
        export(api, checkpoint["id"])
    own = server.client(original.post("/v1/keys", sandbox=checkpoint["sandbox_id"])["key"])
    with refused("forbidden"):
        export(own, checkpoint["id"])
    with refused("forbidden"):
        import_(own, b"")
