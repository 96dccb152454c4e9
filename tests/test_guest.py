"""The guest behaves as an ordinary Debian machine does."""

import pytest

TOOLS = "/opt/tool/bin:/usr/local/bin:/usr/bin:/bin"
# As in most images, which have neither kmod nor anything of ours.
WITHOUT_MODPROBE = "rm /sbin/modprobe"


@pytest.fixture(scope="module")
def untouched(server):
    """For the tests that only look."""
    api = server.new_project()
    yield api.create(env={"PATH": TOOLS})
    api.delete_everything()


def search_path(sandbox, *shell, **options):
    """Without the user's own folder, which Debian's profile puts first."""
    folders = sandbox.run(*shell, 'echo "$PATH"', **options).split(":")
    return ":".join(folder for folder in folders if not folder.endswith("/.local/bin"))


@pytest.mark.parametrize("shell", ["bash", "sh"])
def test_a_login_shell_keeps_the_path_that_was_set_and_adds_its_own(untouched, shell):
    assert search_path(untouched, shell, "-c") == TOOLS
    assert search_path(untouched, shell, "-lc") == f"{TOOLS}:/usr/local/games:/usr/games"
    assert search_path(untouched, shell, "-lc", user="root").startswith(f"{TOOLS}:")

    callers = "/a b/*:/$(exit)/'\":/usr/bin"
    found = search_path(untouched, shell, "-lc", env={"PATH": callers})
    assert found == f"{callers}:/usr/local/bin:/bin:/usr/local/games:/usr/games"


def test_devices_have_debians_modes_and_groups(untouched):
    expected = [
        "/dev/fuse crw-rw-rw- root",
        "/dev/net/tun crw-rw-rw- root",
        "/dev/loop-control crw-rw---- disk",
        "/dev/mapper/control crw------- root",
        "/dev/vda brw-rw---- disk",
        "/dev/ptmx crw-rw-rw- tty",
        "/dev/tty crw-rw-rw- tty",
        "/dev/ttyS0 crw-rw---- dialout",
        "/dev/mem crw-r----- kmem",
        "/dev/null crw-rw-rw- root",
        "/dev/shm drwxrwxrwt root",
        "/dev/mqueue drwxrwxrwt root",
    ]
    paths = [line.split()[0] for line in expected]
    assert untouched.run("stat", "-c", "%n %A %G", *paths).splitlines() == expected


def test_the_usual_links_and_file_systems_are_there(untouched):
    links = untouched.run("readlink", "/dev/fd", "/dev/core", "/run/shm", "/etc/mtab").split()
    assert links == ["/proc/self/fd", "/proc/kcore", "/dev/shm", "../proc/self/mounts"]
    mounts = untouched.run("findmnt", "-rno", "TARGET,FSTYPE,PROPAGATION").splitlines()
    assert {
        "/ ext4 shared",
        "/dev/mqueue mqueue shared",
        "/dev/hugepages hugetlbfs shared",
        "/sys/fs/bpf bpf shared",
        "/sys/kernel/tracing tracefs shared",
    } <= set(mounts)


def test_limits_are_no_lower_than_under_systemd(untouched):
    names = ["fs.file-max", "kernel.pid_max", "net.unix.max_dgram_qlen"]
    assert untouched.run("/sbin/sysctl", "-n", *names).split() == [str(2**63 - 1), "4194304", "512"]
    limits = untouched.run("bash", "-c", "ulimit -Sn; ulimit -Hn; ulimit -l; ulimit -s; ulimit -Hc")
    assert limits.split() == ["65536", "1048576", "8192", "8192", "unlimited"]


@pytest.mark.parametrize("preparation", ["true", WITHOUT_MODPROBE], ids=["kmod", "no kmod"])
def test_modules_load_on_demand(sandbox, preparation):
    sandbox.sh(preparation, user="root")
    assert "fuse" not in sandbox.run("cat", "/proc/modules")
    sandbox.sh("exec 3<>/dev/fuse 4<>/dev/net/tun")
    # The bridge needs two other modules first, and `dummy` must not take the name for itself.
    script = """
        ip link add bridge0 type bridge; ip link add dummy0 type dummy
        truncate -s 1M /tmp/disk; device=$(losetup --find --show /tmp/disk)
        until [ "$(stat -c %A:%G "$device")" = brw-rw----:disk ]; do sleep 0.1; done
        until mountpoint -q /sys/fs/fuse/connections; do sleep 0.1; done
        ! ip link add other type no-such-kind
    """
    sandbox.sh(script, user="root", timeout_s=60)
