"""An OCI layout that holds the test images."""

import hashlib
import io
import json
import shutil
import subprocess
import tarfile
from pathlib import Path
from tarfile import BLKTYPE, CHRTYPE, DIRTYPE, FIFOTYPE, LNKTYPE, SYMTYPE

INDEX = "application/vnd.oci.image.index.v1+json"
TAG = "org.opencontainers.image.ref.name"
Member = tuple[tarfile.TarInfo, bytes]


def run(*argv: object) -> str:
    return subprocess.run(
        list(map(str, argv)), check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def member(name: str, content: bytes = b"", **fields: object) -> Member:
    info = tarfile.TarInfo(name)
    info.size, info.mtime = len(content), 1_700_000_000
    info.mode = 0o755 if fields.get("type") == DIRTYPE else 0o644
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content


def symlink(name: str, target: str) -> Member:
    return member(name, type=SYMTYPE, linkname=target, mode=0o777)


def busybox_program(name: str) -> Member:
    """Needs Debian's busybox-static."""
    return member(name, Path(str(shutil.which("busybox"))).read_bytes(), mode=0o755)


def busybox_layer() -> list[Member]:
    applets = set(run("busybox", "--list").split()) - {"busybox"}
    return [
        busybox_program("bin/busybox"),
        *(symlink(f"bin/{applet}", "busybox") for applet in sorted(applets)),
        member("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/srv:/bin/sh\n"),
        member("etc/group", b"root:x:0:\napp:x:1000:\n"),
        member("srv", type=DIRTYPE, uid=1000, gid=1000),
        member("tmp", type=DIRTYPE, mode=0o1777),
    ]


def nasty_layers() -> list[list[Member]]:
    long = "long/" + "n" * 200 + "/" + "é" * 100
    # cap_dac_override and cap_fowner, whose bits make a newline.
    capability = "\x01\0\0\x02\n" + "\0" * 15
    xattrs = {"SCHILY.xattr.user.note": "a\nb=c", "SCHILY.xattr.security.capability": capability}
    doomed = [
        "gone/deep/file",
        "gone-not",
        "opaque/old",
        "opaque/sub/old",
        "was-dir/file",
        "was-file",
    ]
    return [
        [
            *(member(name, b"old") for name in [*doomed, "usr/lib/old", "linked", "rewritten"]),
            symlink("lib", "usr/lib"),
            symlink("absolute", "/usr/lib"),
            symlink("up", "../../.."),
            symlink("dangling", "/made/later"),
            symlink("was-link", "usr"),
            member("keeps-old", type=LNKTYPE, linkname="rewritten"),
            member("setuid", b"x", mode=0o6755, uid=3_000_000, gid=7, pax_headers=xattrs),
            member("private", type=DIRTYPE, mode=0o2750, uid=5, gid=6),
            member("nodes/null", type=CHRTYPE, devmajor=1, devminor=3),
            member("nodes/loop", type=BLKTYPE, devmajor=7, devminor=300),
            member("nodes/fifo", type=FIFOTYPE),
            member(long, b"long"),
            symlink("long-link", long),
        ],
        [
            member(".wh.gone"),
            member("opaque/sub/before", b"new"),
            member("opaque/.wh..wh..opq"),
            member("opaque/after", b"new"),
            member("lib/.wh.old"),
            *(
                member(f"{link}/by-{link}", b"new")
                for link in ["lib", "absolute", "up", "dangling"]
            ),
            *(
                member(name, b"new")
                for name in ["../outside", "was-dir", "rewritten", "private/file"]
            ),
            member("was-file", type=DIRTYPE),
            member("was-link", type=DIRTYPE),
            member("across", type=LNKTYPE, linkname="linked"),
            member("across-long", type=LNKTYPE, linkname=long),
            member("across-lib", type=LNKTYPE, linkname="lib/by-lib"),
        ],
        [member(".wh.linked"), member(".wh.never-there"), member("gone/again", b"new")],
    ]


class Layout:
    """Has the tags `busybox`, `nasty`, `no-shell`, `foreign` (for s390x) and `multi`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        run("umoci", "init", "--layout", path)
        settings = ["--config.env=GREETING=hello", "--config.user=app", "--config.workingdir=/srv"]
        self.add("busybox", [busybox_layer()], *settings, "--config.cmd=sh")
        self.add("nasty", [busybox_layer(), *nasty_layers()])
        self.add("no-shell", [[busybox_program("cat"), member("greeting", b"hello\n")]])
        self.add("foreign", [[member("foreign")]], "--architecture=s390x")
        self._add_index("multi", ["foreign", "busybox"])

    def add(self, tag: str, layers: list[list[Member]], *settings: str) -> None:
        image, layer = f"{self.path}:{tag}", self.path / "layer.tar"
        run("umoci", "new", "--image", image)
        for members in layers:
            with tarfile.open(layer, "w", format=tarfile.PAX_FORMAT) as archive:
                for info, content in members:
                    archive.addfile(info, io.BytesIO(content))
            run("umoci", "raw", "add-layer", "--image", image, layer)
            layer.unlink()
        if settings:
            run("umoci", "config", "--image", image, *settings)

    def copy(self, tag: str, destination: str, *options: str) -> None:
        """To any of skopeo's transports, such as `oci-archive:FILE` or `docker-archive:FILE`."""
        run(
            "skopeo",
            "--insecure-policy",
            "copy",
            "-q",
            *options,
            f"oci:{self.path}:{tag}",
            destination,
        )

    def save_zstd(self, tag: str, file: Path) -> None:
        self.copy(tag, f"oci-archive:{file}", "--dest-compress", "--dest-compress-format=zstd")

    def unpack(self, tag: str, bundle: Path) -> Path:
        """Returns the root that umoci makes of the image. Needs root."""
        run("umoci", "unpack", "--image", f"{self.path}:{tag}", bundle)
        return bundle / "rootfs"

    def _add_index(self, tag: str, tags: list[str]) -> None:
        top = json.loads((self.path / "index.json").read_text())
        tagged = {entry["annotations"][TAG]: entry for entry in top["manifests"]}
        entries = []
        for name in tags:
            config = json.loads(run("skopeo", "inspect", "--config", f"oci:{self.path}:{name}"))
            platform = {"os": config["os"], "architecture": config["architecture"]}
            entries.append({**tagged[name], "annotations": {}, "platform": platform})
        index = json.dumps({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries}).encode()
        digest = hashlib.sha256(index).hexdigest()
        (self.path / "blobs/sha256" / digest).write_bytes(index)
        entry = {"mediaType": INDEX, "digest": f"sha256:{digest}", "size": len(index)}
        top["manifests"].append({**entry, "annotations": {TAG: tag}})
        (self.path / "index.json").write_text(json.dumps(top))
