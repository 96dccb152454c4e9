"""Dockerfiles, built by the command line in real sandboxes."""

import os
import re
import signal
import tarfile

import pytest
from cli.program import finish
from harness import VMM, host, refused, wait_until

from . import BUILD

EVERY_INSTRUCTION = """\
ARG FLAVOUR=plain
FROM --platform=$BUILDPLATFORM {image} AS maker
USER root
RUN <<END
mkdir /out
echo made >/out/artefact
END

FROM base AS app
MAINTAINER someone
ARG FLAVOUR TARGETOS
ENV GREETING="hello world" FLAVOURED=$FLAVOUR
USER root
WORKDIR /app
COPY --from=maker /out/artefact .
COPY --chown=user:user --chmod=640 src/ src/
COPY --link --parents --exclude=**/link --chmod=go-r src tree/
ADD bundle.tar.* bundle/
VOLUME /data
STOPSIGNAL SIGINT
SHELL ["/bin/bash", "-c"]
RUN mkdir /run/app
RUN [[ -n $BASH ]] && echo "$FLAVOUR $TARGETOS $(id -un) $PWD" >seen
USER user
CMD sleep 3; touch /tmp/up; sleep 1000
HEALTHCHECK --interval=1m30s CMD test -e /tmp/up

FROM app
RUN false
"""

THREE_STEPS = """\
FROM base
RUN echo ran-first; \\
    date +%N >first
RUN echo ran-second
RUN echo ran-{last}; echo {last} >last
"""


def steps_run(log):
    return re.findall(r"^ +ran-(\w+)$", log, re.MULTILINE)


@pytest.mark.extra
def test_every_instruction_does_what_dockers_does(build, api, layout, public, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/kept").write_text("kept")
    (tmp_path / "src/ignored.log").write_text("ignored")
    (tmp_path / "src/link").symlink_to("/etc/machine-id")
    (tmp_path / ".dockerignore").write_text("src\n")
    (tmp_path / "Dockerfile.dockerignore").write_text("**/*.log\n")
    for kind in ["gz", "xz", "bz2"]:
        with tarfile.open(tmp_path / f"bundle.tar.{kind}", f"w:{kind}") as bundle:
            bundle.add(tmp_path / "src/kept", f"inner/{kind}")
    dockerfile = EVERY_INSTRUCTION.format(image=public.push(layout, "busybox"))
    build("app:v1", dockerfile, "--build-arg=FLAVOUR=spicy", "--target=app", "--start-entrypoint")

    sandbox = api.create(template="app:v1")
    assert "up" in sandbox.names_in("/tmp")
    assert sandbox.sh('echo "$GREETING,$FLAVOURED,${FLAVOUR-unset},$(id -un),$PWD"') == (
        "hello world,spicy,unset,user,/app"
    )
    assert sandbox.run("cat", "seen", "artefact") == "spicy linux root /app\nmade"
    assert sandbox.sh("cd bundle/inner; cat gz xz bz2") == "kept" * 3
    assert sandbox.sh("stat -c '%n %a' tree/src/*", user="root") == "tree/src/kept 600"
    assert "data" in sandbox.names_in("/")
    assert "app" in sandbox.names_in("/run")
    assert sandbox.names_in("src") == ["kept", "link"]
    assert sandbox.run("stat", "-c", "%U:%G %a", "src/kept") == "user:user 640"
    assert sandbox.run("readlink", "src/link") == "/etc/machine-id"


@pytest.mark.smoke
@pytest.mark.extra
def test_a_rebuild_runs_only_what_changed_and_touches_no_sandbox(build, api):
    dockerfile = THREE_STEPS.format(last="old")
    old, log = build("app", dockerfile)
    assert steps_run(log) == ["first", "second", "old"]
    sandbox = api.create(template="app")

    as_saved = dockerfile.replace("RUN", "run").replace("\\\n", "\\\n# a comment\n")
    for same in [dockerfile, "\ufeff" + as_saved.replace("\n", "\r\n").removesuffix("\r\n")]:
        version, log = build("app", same)
        assert (version, steps_run(log)) == (old, [])

    new, log = build("app", THREE_STEPS.format(last="new"))
    assert steps_run(log) == ["new"] and new != old
    assert api.get("/v1/templates/app")["id"] == new
    assert sandbox.read("last") == b"old\n"


def test_a_failed_step_shows_its_output_and_leaves_the_previous_version(build, api):
    good, _ = build("app", "FROM base\nENV A=b\n")
    _, log = build("app", "FROM base\n\nRUN echo the-reason >&2; exit 3\n", status=1)
    error = log[log.rindex("line 3") :]
    assert "exited with 3" in error and "the-reason" in error
    assert api.get("/v1/templates/app")["id"] == good


@pytest.mark.parametrize("instruction", ["RUN --mount=type=ssh,required true", "FORM base"])
def test_what_cannot_be_done_is_refused_with_its_line(build, instruction):
    _, log = build("app", f"FROM base\n# a comment\n{instruction}\n", status=1)
    assert "line 3" in log


@pytest.mark.extra
def test_a_step_as_an_unknown_user_names_the_user(build):
    _, log = build("app", "FROM base\nUSER nosuch\nRUN true\n", status=1)
    assert 'line 3: RUN true: there is no user "nosuch"' in log


@pytest.mark.extra
def test_a_templates_onbuild_instructions_get_the_folder_of_the_next_build(build, tmp_path):
    build("parent", "FROM base\nONBUILD COPY note .\nONBUILD RUN cat note\n")
    (tmp_path / "note").write_text("ran-trigger\n")
    _, log = build("child", "FROM parent\n")
    assert steps_run(log) == ["trigger"]


def test_a_context_cannot_copy_the_hosts_files(build, tmp_path):
    (tmp_path / "link").symlink_to("/etc")
    for source in ["link/passwd", "../" * 20 + "etc/passwd"]:
        _, log = build("app", f"FROM base\nCOPY {source} /stolen\n", status=1)
        assert "line 2" in log and "passwd" in log


@pytest.mark.extra
def test_ctrl_c_cancels_a_build_and_ends_its_vm(warren, server, api, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM base\nRUN echo waiting; sleep 1000\n")
    process = warren.start(*BUILD, "app", ".", bufsize=0)
    while (line := process.stderr.readline()).strip() != b"waiting":
        assert line, "the build ended before its step ran"
    assert server.vms()

    process.send_signal(signal.SIGINT)
    finish(process, status=130)
    wait_until(lambda: not server.vms(), "the build's VM has gone")
    assert api.http.get("/v1/templates/app").status_code == 404


@pytest.mark.skipif(VMM != "qemu", reason="on KVM, a boot is over too soon to be caught")
def test_a_cancelled_build_does_not_wait_for_its_vm_to_boot(server, api):
    build = api.post("/v1/templates", name="app", dockerfile="FROM base\nRUN sleep 1000")
    [vmm] = wait_until(server.vmm_processes, "the build has a VM")
    wait_until(lambda: host.cpu_seconds(vmm) > 0.5, "its guest is booting")
    os.kill(vmm, signal.SIGSTOP)

    api.post(f"/v1/templates/builds/{build['id']}/cancel")
    with refused("cancelled"):
        api.finish(build)
    wait_until(lambda: not server.vmm_processes(), "the VM has gone", seconds=30)
