"""E2B's volume API, from its own SDK."""

import pytest

e2b = pytest.importorskip("e2b")


def test_a_volume_is_filled_mounted_read_and_destroyed(create):
    volume = e2b.Volume.create("data")
    assert [(it.volume_id, it.name) for it in e2b.Volume.list()] == [(volume.volume_id, "data")]
    assert volume.make_dir("/a/b", mode=0o750, force=True).mode == 0o750
    written = volume.write_file("/a/run", "echo 42 > /mnt/data/out", uid=1000)
    assert (written.name, written.path, written.size) == ("run", "/a/run", 23)
    assert volume.update_metadata("/a/run", mode=0o755).mode == 0o755
    assert [it.path for it in volume.list("/", depth=2)] == ["/a", "/a/b", "/a/run"]

    sandbox = create(volume_mounts={"/mnt/data": volume})
    sandbox.commands.run("/mnt/data/a/run")
    assert sandbox.get_info().volume_mounts == [{"name": "data", "path": "/mnt/data"}]
    assert e2b.Volume.connect(volume.volume_id).read_file("/out") == "42\n"
    volume.remove("/a")
    assert not volume.exists("/a/run")
    for cause, options in [("exists already", {"force": False}), ("owners", {"uid": 0})]:
        with pytest.raises(e2b.VolumeException, match=cause):
            volume.write_file("/out", "other", **options)

    sandbox.kill()
    assert [e2b.Volume.destroy(volume.volume_id) for _ in range(2)] == [True, False]


def test_a_token_opens_one_volume_for_as_long_as_its_key_lasts(api):
    key = api.post("/v1/keys")
    one, other = (e2b.Volume.create(name, api_key=key["key"]) for name in ("one", "other"))
    assert one.list("/") == []
    with pytest.raises(e2b.AuthenticationException):
        other.list("/", token=one.token)
    api.delete(f"/v1/keys/{key['id']}")
    with pytest.raises(e2b.AuthenticationException):
        one.list("/")
