"""The Kubernetes files, given to a real API server. No pod runs, and neither does KubeRay's operator."""

import secrets
import shutil
import subprocess
from contextlib import ExitStack, suppress

import httpx
import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from serve_app.launch.cluster import free_port
from tests.support.data import DATA, ROOT
from tests.support.servers import end, wait_until

SCHEMA = DATA / "kuberay/ray.io_rayservices.yaml"
MISSING = [name for name in ("kube-apiserver", "etcd") if not shutil.which(name)]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(MISSING), reason=f"not on PATH: {', '.join(MISSING)}"),
]


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    (folder / "tokens").write_text(f"{token},tester,1,system:masters\n")
    (folder / "key").write_bytes(
        ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    etcd, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    commands = [
        f"etcd --data-dir=etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls={peer} "
        f"--initial-advertise-peer-urls={peer} --initial-cluster=default={peer}",
        f"kube-apiserver --etcd-servers={etcd} --bind-address=127.0.0.1 --secure-port={port} --cert-dir=certificates "
        "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 "
        "--token-auth-file=tokens --authorization-mode=RBAC --service-account-issuer=tests "
        "--service-account-key-file=key --service-account-signing-key-file=key "
        "--disable-admission-plugins=ServiceAccount",  # no controller is there to make the default one
    ]
    with ExitStack() as stack:
        log, processes = stack.enter_context((folder / "log").open("w")), []
        for command in commands:
            processes.append(subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log))
            stack.callback(end, processes[-1])
        client = httpx.Client(
            base_url=f"https://127.0.0.1:{port}",
            headers={"authorization": f"Bearer {token}"},
            verify=False,
            trust_env=False,
            timeout=60,
        )
        stack.enter_context(client)

        def is_up():
            assert all(each.poll() is None for each in processes), (folder / "log").read_text()[-3000:]
            with suppress(httpx.TransportError):
                return (
                    client.get("/readyz").is_success and client.get("/api/v1/namespaces/default").is_success
                )

        wait_until(is_up)
        yield client


def create(api, thing, namespace="default"):
    """Unknown fields are errors, as they are for kubectl."""
    group = "api/v1" if thing["apiVersion"] == "v1" else f"apis/{thing['apiVersion']}"
    place = f"namespaces/{namespace}/" if namespace else ""
    plural = f"{thing['kind'].lower()}s".replace("policys", "policies")
    return api.post(f"/{group}/{place}{plural}?fieldValidation=Strict", json=thing)


def accepted(reply):
    assert reply.status_code == 201 and "warning" not in reply.headers, (reply.text, reply.headers)
    return reply.json()


def pod(name, template):
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": template["spec"]}


def test_the_deployment_and_service_are_accepted_under_the_strictest_pod_security(api):
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "strict", "labels": labels}}
    accepted(create(api, namespace, None))
    deployment, *others = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    for thing in (deployment, *others, pod("tagserve", deployment["spec"]["template"])):
        accepted(create(api, thing, "strict"))

    deployment["spec"]["replica"] = 1
    assert "unknown field" in create(api, deployment).text


@pytest.mark.skipif(not SCHEMA.exists(), reason="KubeRay's schema is not in TAGSERVE_TEST_DATA")
def test_the_rayservice_fits_kuberay_s_schema_and_its_templates_make_pods(api):
    accepted(create(api, yaml.safe_load(SCHEMA.read_text()), None))
    wait_until(lambda: api.get("/apis/ray.io/v1/rayservices").is_success)
    service, *others = yaml.safe_load_all((ROOT / "deploy/rayservice.yaml").read_text())
    for thing in others:
        accepted(create(api, thing))
    cluster = accepted(create(api, service))["spec"]["rayClusterConfig"]
    assert cluster["authOptions"] == {"mode": "token"}
    # The schema knows a pod's fields but not its rules, such as those for the names of ports.
    for number, group in enumerate([cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]):
        accepted(create(api, pod(f"ray-{number}", group["template"])))

    service["spec"]["rayClusterConfig"]["authOption"] = {}
    assert "unknown field" in create(api, service).text
