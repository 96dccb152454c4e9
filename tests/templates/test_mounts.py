"""`RUN --mount`, in real sandboxes."""

import os

import pytest
from harness import MIB

# `sync` makes sure that what is mounted has reached the disk.
MOUNTS = """\
FROM base
USER root
WORKDIR /app
RUN --mount=type=bind,source=in,target=in \\
    --mount=type=tmpfs,target=in/scratch,size=1m \\
    --mount=type=cache,target=/var/cache/made/deep,uid=1000,mode=700 \\
    --mount=type=secret,id=absent --mount=type=ssh <<END
set -e
touch in/new 2>/dev/null && exit 1
head -c 2M /dev/zero >in/scratch/full 2>/dev/null && exit 2
test ! -e /run/secrets
test "$(stat -c '%u %a' /var/cache/made/deep)" = '1000 700'
cp in/large /var/cache/made/deep/
echo {word} >>/var/cache/made/deep/words
cat in/small >seen
sync
END
RUN --mount=type=cache,id=/var/cache/made/deep,target=/c,uid=1000,mode=700 cat /c/words >>seen
"""

NO_SHELL = """\
FROM {image}
RUN --mount=source=note,target=/a/note --mount=from=base,source=/etc/passwd,target=/users \\
    ["/cat", "/a/note", "/users"]
RUN <<END
#!/cat
from-a-script
END
"""


@pytest.mark.extra
def test_a_cache_mount_lasts_between_builds_and_no_mount_is_left_in_the_template(
    build, api, tmp_path
):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/small").write_text("bound\n")
    (tmp_path / "in/large").write_bytes(os.urandom(8 * MIB))
    build("app", MOUNTS.format(word="first"))
    build("app", MOUNTS.format(word="second"))

    sandbox = api.create(template="app")
    assert sandbox.run("cat", "seen") == "bound\nfirst\nsecond"
    assert sandbox.names_in("/app") == ["seen"]
    assert "made" not in sandbox.names_in("/var/cache")
    assert not [name for name in sandbox.names_in("/") if "warren" in name]
    # Nor is it in the disk's free blocks.
    app, base = (api.get(f"/v1/templates/{name}")["stored_bytes"] for name in ["app", "base"])
    assert 0 < app - base < 4 * MIB


@pytest.mark.extra
def test_mounts_and_scripts_need_no_shell_in_the_image(build, layout, public, tmp_path):
    (tmp_path / "note").write_text("from-the-context\n")
    _, log = build("app", NO_SHELL.format(image=public.push(layout, "no-shell")))
    for line in ["from-the-context", "root:x:0:0", "from-a-script"]:
        assert f"\n    {line}" in log


@pytest.mark.extra
def test_what_is_mounted_inside_a_cache_is_not_kept_in_it(build, tmp_path):
    (tmp_path / "settings.xml").write_text("password")
    run = "FROM base\nUSER root\nRUN --mount=type=cache,target=/m2"
    inner = "--mount=source=settings.xml,target=/m2/settings.xml --mount=type=cache,target=/m2/in"
    build("first", f"{run} {inner} touch /m2/jar /m2/in/other")
    _, log = build("second", f"{run} echo holds $(find /m2 -mindepth 1) only")
    assert "holds /m2/jar only" in log
