"""What deploy/ holds is accepted by Helm, a real Kubernetes API server and systemd.

There is no kubelet and no container engine here, so no image is built and no pod runs.
"""

import base64
import json
import os
import re
import secrets
import shutil
import socket
import ssl
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
from harness import BINARY, patience, wait_until

yaml = pytest.importorskip("yaml")

pytestmark = pytest.mark.host_only

CHECKOUT = Path(__file__).parents[1]
DEPLOY = CHECKOUT / "deploy"
CHART = DEPLOY / "helm/warren"
UNITS = sorted(DEPLOY.glob("systemd/*.service"))

CONTROLS_SECRETS = {
    "databaseUrl": "postgres://warren:password@postgresql.example.com/warren",
    "clusterKey": "c" * 32,
    "adminKey": "e2b_" + "a" * 40,
}
PLACES = {"image": {"repository": "example.com/warren"}, "objectStore": {"url": "s3://bucket/a"}}
DEFAULT = PLACES | {"secrets": CONTROLS_SECRETS | {"joinToken": "j" * 32}}
KIND = yaml.safe_load((DEPLOY / "kind/values.yaml").read_text())
ROLE_OPTIONS = {
    "serviceAccountAnnotations": {"example.com/role": "warren"},
    "extraEnv": [{"name": "https_proxy", "value": "http://proxy.example.com"}],
}
# Takes the branches of the templates that the other two leave.
OPTIONS = {
    "image": PLACES["image"] | {"pullSecrets": ["registry"]},
    "objectStore": PLACES["objectStore"] | {"endpoint": "https://s3.example.com"},
    "extraCa": {"certificates": "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"},
    "allowInternal": ["10.1.0.0/16", "10.2.0.1"],
    "control": {
        **ROLE_OPTIONS,
        "existingSecret": "own-control",
        "domain": "sandboxes.example.com",
        "tlsSecret": "certificate",
        "leaseSeconds": 20,
        "objectRetentionSeconds": 2_592_000,
        "service": {"type": "LoadBalancer", "port": 443, "annotations": {"example.com/a": "b"}},
    },
    "node": {
        **ROLE_OPTIONS,
        "existingSecret": "own-node",
        "standbyMemoryMib": 0,
        "cacheMib": 2_000_000,
        "updateStrategy": "OnDelete",
    },
    "networkPolicy": {"apiFrom": [{"ipBlock": {"cidr": "10.3.0.0/16"}}]},
}
VALUES = {"default": DEFAULT, "kind": KIND, "options": OPTIONS}
each_set_of_values = pytest.mark.parametrize("values", VALUES.values(), ids=VALUES)


def tool(name):
    folder = os.environ.get("WARREN_TEST_CLUSTER_TOOLS")
    found = (folder and shutil.which(name, path=folder)) or shutil.which(name)
    return found or pytest.skip(f"NOT TESTED: no {name} in WARREN_TEST_CLUSTER_TOOLS or on PATH")


def helm(*arguments, values, kubeconfig=os.devnull):
    # Nothing that is inherited can point it at the user's own cluster.
    with tempfile.TemporaryDirectory() as home:
        return subprocess.run(
            [tool("helm"), *arguments, *([] if values is None else ["--values=-"])],
            input=json.dumps(values),
            env={"KUBECONFIG": str(kubeconfig), "HOME": home},
            capture_output=True,
            text=True,
            timeout=patience(),
        )


def succeeded(process):
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def documents(text):
    return [document for document in yaml.safe_load_all(text) if document]


def render(values, namespace="warren"):
    return documents(succeeded(helm("template", "warren", CHART, "-n", namespace, values=values)))


def changed(values, path, value):
    """A copy of `values`, with the one at a dotted path replaced."""
    key, _, rest = path.partition(".")
    return values | {key: changed(values.get(key, {}), rest, value) if rest else value}


def pod_of(objects, role):
    kind = {"control": "Deployment", "node": "DaemonSet"}[role]
    (template,) = (item["spec"]["template"] for item in objects if item["kind"] == kind)
    metadata = template["metadata"] | {"name": role}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def environment_of(objects, role):
    """Its plain variables, and those that it gets from the chart's own Secrets."""
    stored = {
        item["metadata"]["name"]: item["data"] for item in objects if item["kind"] == "Secret"
    }
    (container,) = pod_of(objects, role)["spec"]["containers"]
    environment = {}
    for variable in container["env"]:
        source = variable.get("valueFrom", {}).get("secretKeyRef")
        if "value" in variable:
            environment[variable["name"]] = variable["value"]
        elif source and source["name"] in stored:
            data = stored[source["name"]]
            if source["key"] in data or not source["optional"]:
                environment[variable["name"]] = base64.b64decode(data[source["key"]]).decode()
    return environment


class Kubernetes:
    def __init__(self, client, kubeconfig):
        self.client, self.kubeconfig = client, kubeconfig

    def new_namespace(self, level="privileged"):
        name = f"test-{secrets.token_hex(4)}"
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": level}}
        self.client.post("/api/v1/namespaces", json={"metadata": metadata}).raise_for_status()
        return name

    def create(self, namespace, item):
        version = item["apiVersion"]
        group = "/api/v1" if version == "v1" else f"/apis/{version}"
        plural = re.sub("y$", "ie", item["kind"].lower()) + "s"
        path = f"{group}/namespaces/{namespace}/{plural}"
        return self.client.post(path, params={"fieldValidation": "Strict"}, json=item)

    def accept(self, namespace, objects):
        assert objects
        for item in objects:
            reply = self.create(namespace, item)
            assert reply.status_code == 201, reply.text

    def helm(self, namespace, *arguments, values=None):
        return helm(*arguments, "-n", namespace, values=values, kubeconfig=self.kubeconfig)


def free_ports(count):
    with ExitStack() as held:
        return [
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(count)
        ]


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    etcd, apiserver = tool("etcd"), tool("kube-apiserver")
    home = tmp_path_factory.mktemp("kubernetes")
    key, certificate, log = home / "key.pem", home / "certificate.pem", home / "log"
    openssl = (
        "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*openssl.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    token = secrets.token_hex(16)
    (home / "tokens").write_text(f"{token},test,test,system:masters\n")
    port, *etcd_ports = free_ports(3)
    url = f"https://127.0.0.1:{port}"
    store, peer = (f"http://127.0.0.1:{number}" for number in etcd_ports)
    flags = {
        etcd: {
            "data-dir": home / "etcd",
            "listen-client-urls": store,
            "advertise-client-urls": store,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
        },
        apiserver: {
            "etcd-servers": store,
            "bind-address": "127.0.0.1",
            "secure-port": port,
            # It advertises a loopback address only if it publishes no endpoint for itself.
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "tls-cert-file": certificate,
            "tls-private-key-file": key,
            "token-auth-file": home / "tokens",
            "authorization-mode": "RBAC",
            "service-account-issuer": url,
            "service-account-key-file": certificate,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.96.0.0/24",
            "allow-privileged": "true",
        },
    }
    kubeconfig = {
        "clusters": [
            {"name": "test", "cluster": {"server": url, "certificate-authority": str(certificate)}}
        ],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (home / "kubeconfig").touch(0o600)
    (home / "kubeconfig").write_text(json.dumps(kubeconfig))

    with ExitStack() as cleanup:
        output = cleanup.enter_context(log.open("w"))
        processes = []
        for program, settings in flags.items():
            command = [program, *(f"--{name}={value}" for name, value in settings.items())]
            process = subprocess.Popen(command, env={}, stdout=output, stderr=output)
            processes.append(cleanup.enter_context(process))
            cleanup.callback(process.kill)
        client = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=certificate),
            timeout=patience(),
            trust_env=False,
        )
        cleanup.enter_context(client)

        def ready():
            assert all(process.poll() is None for process in processes), log.read_text()[-4000:]
            with suppress(httpx.TransportError):
                return client.get("/readyz").status_code == 200

        wait_until(ready, "the API server is ready")
        yield Kubernetes(client, home / "kubeconfig")


@each_set_of_values
def test_the_chart_passes_helm_lint(values):
    succeeded(helm("lint", "--strict", CHART, values=values))


@each_set_of_values
@pytest.mark.extra
def test_kubernetes_accepts_the_chart_and_its_pods(kubernetes, values):
    namespace = kubernetes.new_namespace()
    objects = render(values, namespace)
    kubernetes.accept(namespace, [*objects, pod_of(objects, "control"), pod_of(objects, "node")])


@pytest.mark.parametrize("name", ["postgresql", "seaweedfs"])
@pytest.mark.extra
def test_kubernetes_accepts_the_manifests_for_kind(kubernetes, name):
    objects = documents((DEPLOY / f"kind/{name}.yaml").read_text())
    kubernetes.accept(kubernetes.new_namespace(), objects)


def test_kubernetes_refuses_a_misspelt_field(kubernetes):
    pod = changed(pod_of(render(DEFAULT), "control"), "spec.hostPid", False)
    reply = kubernetes.create(kubernetes.new_namespace(), pod)
    assert reply.status_code == 400 and "spec.hostPid" in reply.text


@each_set_of_values
def test_control_passes_the_restricted_level_where_a_node_does_not(kubernetes, values):
    namespace = kubernetes.new_namespace("restricted")
    objects = render(values, namespace)
    accounts = [item for item in objects if item["kind"] == "ServiceAccount"]
    kubernetes.accept(namespace, [*accounts, pod_of(objects, "control")])
    reply = kubernetes.create(namespace, pod_of(objects, "node"))
    assert reply.status_code == 403 and "violates PodSecurity" in reply.text


@pytest.mark.parametrize("role", ["control", "node"])
def test_a_pod_is_given_no_token_for_kubernetes(kubernetes, role):
    namespace = kubernetes.new_namespace()
    objects = render(DEFAULT, namespace)
    kubernetes.accept(namespace, objects)
    pod = pod_of(objects, role)

    def has_token(pod):
        volumes = kubernetes.create(namespace, pod).raise_for_status().json()["spec"]["volumes"]
        return "serviceAccountToken" in json.dumps(volumes)

    assert not has_token(pod)
    asking = changed(pod, "spec.automountServiceAccountToken", True)
    assert has_token(changed(asking, "metadata.name", "asking"))


@pytest.mark.extra
def test_the_cluster_key_outlasts_an_upgrade_and_an_uninstall(kubernetes):
    namespace = kubernetes.new_namespace()

    def install(values):
        return kubernetes.helm(namespace, "upgrade", "--install", "warren", CHART, values=values)

    def refuses_another_key():
        refusal = install(changed(DEFAULT, "secrets.clusterKey", "d" * 32))
        return refusal.returncode != 0 and "secrets.clusterKey differs" in refusal.stderr

    succeeded(install(DEFAULT))
    assert refuses_another_key()
    succeeded(install(changed(DEFAULT, "secrets.joinToken", "k" * 32)))
    succeeded(kubernetes.helm(namespace, "uninstall", "warren"))
    assert refuses_another_key()
    succeeded(install(DEFAULT))

    rotated = changed(DEFAULT, "secrets.clusterKey", "d" * 32)
    succeeded(install(changed(rotated, "secrets.previousClusterKey", "c" * 32)))
    succeeded(install(rotated))


@pytest.mark.parametrize("values", [DEFAULT, KIND], ids=["default", "kind"])
def test_a_node_is_given_none_of_controls_secrets(values):
    objects = render(values)

    def within_reach(role):
        """Its pod, and all that is in any Secret that the pod names."""
        pod = pod_of(objects, role)
        text = json.dumps(pod)
        for item in objects:
            if item["kind"] == "Secret" and json.dumps(item["metadata"]["name"]) in json.dumps(pod):
                text += " ".join(base64.b64decode(data).decode() for data in item["data"].values())
        return text

    for name in CONTROLS_SECRETS:
        assert values["secrets"][name] in within_reach("control")
        assert values["secrets"][name] not in within_reach("node")
    for role in "control", "node":
        assert environment_of(objects, role)["WARREN_JOIN_TOKEN"] == values["secrets"]["joinToken"]


def test_existing_secrets_take_the_place_of_the_charts_own():
    objects = render(OPTIONS)
    assert not [item for item in objects if item["kind"] == "Secret"]
    for role in "control", "node":
        named = re.findall(r'"secretKeyRef": {"name": "(.*?)"', json.dumps(pod_of(objects, role)))
        assert set(named) == {f"own-{role}"}


def test_a_changed_secret_replaces_only_the_pods_that_hold_it():
    before = render(DEFAULT)

    def replaced(name, value):
        after = render(changed(DEFAULT, f"secrets.{name}", value))
        return {role for role in ("control", "node") if pod_of(before, role) != pod_of(after, role)}

    assert replaced("databaseUrl", "postgres://other.example.com/warren") == {"control"}
    assert replaced("joinToken", "k" * 32) == {"control", "node"}


def test_a_node_joins_by_a_service_that_leads_to_controls_cluster_port():
    objects = render(DEFAULT)
    name, port = environment_of(objects, "node")["WARREN_JOIN"].split(":")
    services = {item["metadata"]["name"]: item for item in objects if item["kind"] == "Service"}
    service, control = services[name]["spec"], pod_of(objects, "control")
    assert service["selector"].items() <= control["metadata"]["labels"].items()
    (target,) = (entry["targetPort"] for entry in service["ports"] if entry["port"] == int(port))
    ports = {entry["name"]: entry for entry in control["spec"]["containers"][0]["ports"]}
    listening = environment_of(objects, "control")["WARREN_CLUSTER_LISTEN"]
    assert listening == f"0.0.0.0:{ports[target]['containerPort']}"


@pytest.mark.parametrize(("role", "other"), [("control", "node"), ("node", "control")])
def test_a_cluster_port_is_open_to_the_other_role_alone(role, other):
    objects = render(DEFAULT)
    port = int(environment_of(objects, role)["WARREN_CLUSTER_LISTEN"].split(":")[1])

    def selector(role):
        return {"matchLabels": pod_of(objects, role)["metadata"]["labels"]}

    peers = [
        rule.get("from")
        for item in objects
        if item["kind"] == "NetworkPolicy" and item["spec"]["podSelector"] == selector(role)
        for rule in item["spec"]["ingress"]
        if {"port": port} in rule["ports"]
    ]
    assert peers == [[{"podSelector": selector(other)}]]


@each_set_of_values
def test_autoscalers_are_told_to_leave_a_node_alone_but_not_control(values):
    objects = render(values)
    marks = {
        "karpenter.sh/do-not-disrupt": "true",
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    }
    assert marks.items() <= pod_of(objects, "node")["metadata"]["annotations"].items()
    assert not marks.keys() & pod_of(objects, "control")["metadata"].get("annotations", {}).keys()


@pytest.mark.parametrize("role", ["control", "node"])
def test_an_extra_ca_is_mounted_where_the_program_looks_beside_the_public_ones(role):
    def trusted(objects):
        """The ConfigMap behind each folder of SSL_CERT_DIR, or else the folder."""
        pod = pod_of(objects, role)["spec"]
        maps = {it["name"]: it["configMap"]["name"] for it in pod["volumes"] if "configMap" in it}
        mounts = {it["mountPath"]: it["name"] for it in pod["containers"][0]["volumeMounts"]}
        folders = environment_of(objects, role)["SSL_CERT_DIR"].split(":")
        return [maps[mounts[folder]] if folder in mounts else folder for folder in folders]

    objects = render(OPTIONS)
    (made,) = (item for item in objects if item["kind"] == "ConfigMap")
    assert list(made["data"].values()) == [OPTIONS["extraCa"]["certificates"]]
    assert trusted(objects) == ["/etc/ssl/certs", made["metadata"]["name"]]
    renewed = changed(OPTIONS, "extraCa.certificates", OPTIONS["extraCa"]["certificates"] * 2)
    assert pod_of(render(renewed), role) != pod_of(objects, role)

    own = render(changed(DEFAULT, "extraCa.existingConfigMap", "own"))
    assert trusted(own) == ["/etc/ssl/certs", "own"]
    assert "SSL_CERT_DIR" not in environment_of(render(DEFAULT), role)


def test_zero_and_large_numbers_are_passed_on_and_unset_values_are_not():
    environment = environment_of(render(OPTIONS), "node")
    assert environment["WARREN_STANDBY_MEMORY_MIB"] == "0"
    assert environment["WARREN_CACHE_MIB"] == "2000000"
    assert not {"WARREN_MEMORY_CAPACITY_MIB", "AWS_ALLOW_HTTP", "AWS_REGION"} & environment.keys()


@pytest.mark.parametrize(
    ("path", "value", "complaint"),
    [
        ("image.repository", "", "set image.repository"),
        ("extraCa.certificates", "ca.crt", "extraCa.certificates"),
        ("extraCa.certificates", "-----BEGIN CERTIFICATE----- PRIVATE KEY", "holds a private key"),
        ("extraCa", OPTIONS["extraCa"] | {"existingConfigMap": "own"}, "not both"),
        ("objectStore.url", "", "set objectStore.url"),
        ("objectStore.url", "bucket", "objectStore.url"),
        ("secrets.databaseUrl", "", "set secrets.databaseUrl, or control.existingSecret"),
        ("secrets.clusterKey", "", "set secrets.clusterKey, or control.existingSecret"),
        ("secrets.clusterKey", "c" * 31, "secrets.clusterKey"),
        ("secrets.adminKey", "", "set secrets.adminKey"),
        ("secrets.joinToken", "", "set secrets.joinToken"),
        ("secrets.awsAccessKeyId", "key", "set secrets.awsSecretAccessKey too"),
        ("control.replica", 3, "replica"),
        ("node.vmm", "qemu", "set node.allowEmulation"),
        ("node.existingSecret", "warren-control", "need separate Secrets"),
        ("node.extraEnv", [{"name": "WARREN_CLUSTER_KEY"}], "remove WARREN_CLUSTER_KEY"),
    ],
)
def test_a_missing_or_bad_value_is_refused_by_name(path, value, complaint):
    refusal = helm("template", "warren", CHART, values=changed(DEFAULT, path, value))
    assert refusal.returncode != 0
    # A dot in the complaint also matches the slash that Helm 4 puts in a value's path.
    assert re.search(complaint, refusal.stderr), refusal.stderr


def test_every_variable_in_deploy_is_one_that_the_server_reads():
    manual = subprocess.check_output([BINARY, "serve", "--help"], env={}, text=True)
    known = set(re.findall(r"\[env: (WARREN_\w+)", manual))
    files = [*CHART.glob("templates/*"), *DEPLOY.glob("systemd/*")]
    used = {name for file in files for name in re.findall(r"WARREN_\w+", file.read_text())}
    assert "WARREN_ROLE" in used
    assert used - known == set()


@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.name)
def test_systemd_finds_no_fault_in_a_unit(unit, tmp_path):
    # It checks that the program exists.
    copy = tmp_path / unit.name
    copy.write_text(unit.read_text().replace("/usr/local/bin/warren", str(BINARY)))
    verdict = subprocess.run(
        [tool("systemd-analyze"), "verify", copy], capture_output=True, text=True
    )
    succeeded(verdict)
    # An unknown setting is only a warning. Those about the host's own units are not ours.
    assert unit.name not in verdict.stdout + verdict.stderr


def test_the_image_has_each_firecracker_that_a_node_would_otherwise_download():
    source = (CHECKOUT / "crates/guest-image/src/firecracker/release.rs").read_text()
    pins = re.findall(r'version: "(.+)",\s+sha256: "(.+)"', source)
    added = r"sha256:(\w+) \\\s+\S+/firecracker-v(\S+)-x86_64.tgz"
    in_image = re.findall(added, (DEPLOY / "Dockerfile").read_text())
    assert len(pins) == 2 and pins == [(version, sha256) for sha256, version in in_image]
