import fnmatch
import inspect
import re
import shutil
import subprocess
import sys
import tomllib

import boto3
import pytest
import yaml
from packaging.specifiers import SpecifierSet
from ray.autoscaler._private import commands
from ray.autoscaler._private.aws.config import _check_ami, bootstrap_aws
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema

from deployments.contract.options import ServerOptions, parse_options
from deployments.snapshots.cache import default_folder
from tests.support.buckets import bucket
from tests.support.data import ROOT
from tests.support.promtool import ALERTS, TARGETS, needs_promtool, promtool


def load(name):
    return documents(name)[0]


def documents(name):
    return list(yaml.safe_load_all((ROOT / name).read_text()))


def test_cluster_yaml_passes_ray_s_validation():
    validate_config(prepare_config(load("cluster.yaml")))
    with pytest.raises(Exception, match="max_wokers"):
        validate_config(prepare_config(load("cluster.yaml") | {"max_wokers": 1}))


def test_the_serve_configs_pass_ray_s_validation_and_ours():
    for config in (
        load("deploy/serve.yaml"),
        yaml.safe_load(load("deploy/rayservice.yaml")["spec"]["serveConfigV2"]),
    ):
        app = ServeDeploySchema.model_validate(config).applications[0]
        assert parse_options(app.args).gpu_memory == pytest.approx(14_912 * 2**20, rel=0.001)


def head_s_rights():
    (policy,) = load("deploy/aws.yaml")["Resources"]["HeadRole"]["Properties"]["Policies"]
    return policy["PolicyDocument"]["Statement"]


def test_the_head_may_change_only_its_own_cluster():
    tags = {"ray-cluster-name": load("cluster.yaml")["cluster_name"], "ec2:CreateAction": "RunInstances"}
    for each in (each for each in head_s_rights() if each["Resource"] in ("*", "arn:aws:ec2:*:*:instance/*")):
        if not all(action.startswith("ec2:Describe") for action in each["Action"]):
            ((key, value),) = each["Condition"]["StringEquals"].items()
            assert tags[key.rpartition("/")[2]] == value
    assert not re.search(r"iam:|s3:|:\*'", str([each["Action"] for each in head_s_rights()]))


@pytest.mark.slow
def test_ray_up_takes_our_role_and_group_and_adds_no_rights(tmp_path, monkeypatch):
    subprocess.run([f"{sys.prefix}/bin/cfn-lint", ROOT / "deploy/aws.yaml"], check=True)
    with bucket("models") as (_, environment):
        for name, value in (environment | {"HOME": str(tmp_path), "AWS_DEFAULT_REGION": "us-west-2"}).items():
            monkeypatch.setenv(name, value)
        aws = boto3.Session()
        aws.client("cloudformation").create_stack(
            StackName="tagserve",
            TemplateBody=(ROOT / "deploy/aws.yaml").read_text(),
            Parameters=[{"ParameterKey": "SshFrom", "ParameterValue": "203.0.113.7/32"}],
            Capabilities=["CAPABILITY_NAMED_IAM"],
        )
        types = bootstrap_aws(prepare_config(load("cluster.yaml")))["available_node_types"]
        (group,) = {each for kind in types.values() for each in kind["node_config"]["SecurityGroupIds"]}
        rules = aws.resource("ec2").SecurityGroup(group).ip_permissions
        assert [each["CidrIp"] for rule in rules for each in rule["IpRanges"]] == ["203.0.113.7/32"]
        profiles = [each.name for each in aws.resource("iam").instance_profiles.all()]
        assert profiles == [types["head"]["node_config"]["IamInstanceProfile"]["Name"]]


def test_a_worker_s_ray_does_not_get_the_image_s_cuda(tmp_path):
    stand_in(tmp_path / "venv/bin/ray", 'echo "[$LD_LIBRARY_PATH]"')
    line, image = (
        load("cluster.yaml")["worker_start_ray_commands"][-1],
        {"LD_LIBRARY_PATH": "/usr/local/cuda/lib"},
    )
    assert subprocess.check_output(["/bin/bash", "-c", line], env=image | {"HOME": str(tmp_path)}) == b"[]\n"


@pytest.mark.parametrize("name", ["kubernetes", "rayservice"])
def test_the_cache_outlives_the_pod(name, monkeypatch):
    first, *others = documents(f"deploy/{name}.yaml")
    pod = first["spec"].get("rayClusterConfig", {}).get("headGroupSpec", first["spec"])["template"]["spec"]
    monkeypatch.setenv("HOME", re.search(r"HOME=(\S+)", (ROOT / "deploy/Dockerfile").read_text())[1])
    monkeypatch.delenv("TAGSERVE_CACHE")
    mounts = {each["mountPath"]: each["name"] for each in pod["containers"][0]["volumeMounts"]}
    (volume,) = [each for each in pod["volumes"] if each["name"] == mounts[str(default_folder())]]
    claims = [each["metadata"]["name"] for each in others if each["kind"] == "PersistentVolumeClaim"]
    assert (
        claims == [volume["persistentVolumeClaim"]["claimName"]] and pod["securityContext"]["fsGroup"] == 1000
    )


def test_kuberay_s_pods_open_only_the_service_s_ports_and_outlast_a_request():
    service, _, policy = documents("deploy/rayservice.yaml")
    cluster, timeout = service["spec"]["rayClusterConfig"], ServerOptions(models=".").timeout
    for pod in (each["template"] for each in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])):
        assert pod["metadata"]["labels"] == policy["spec"]["podSelector"]["matchLabels"]
        assert pod["spec"]["terminationGracePeriodSeconds"] > timeout
    assert service["spec"]["rayClusterDeletionDelaySeconds"] > timeout
    (to_anyone,) = [each["ports"] for each in policy["spec"]["ingress"] if "from" not in each]
    ports = cluster["headGroupSpec"]["template"]["spec"]["containers"][0]["ports"]
    assert to_anyone == [
        {"port": each["containerPort"]} for each in ports if each["name"].startswith("serve")
    ]


def test_ray_keeps_our_image_and_the_head_s_policy_covers_it():
    config = prepare_config(load("cluster.yaml"))
    _check_ami(config)  # which fills in its own where there is none
    (image,) = {each["node_config"]["ImageId"] for each in config["available_node_types"].values()}
    assert image.startswith("resolve:ssm:/aws/service/")
    (allowed,) = [each for each in head_s_rights() if each["Action"] == "ssm:GetParameters"]
    parameter = f"arn:aws:ssm:{config['provider']['region']}::parameter{image.removeprefix('resolve:ssm:')}"
    assert fnmatch.fnmatch(parameter, allowed["Resource"])


@pytest.mark.parametrize("kind", ["head", "worker"])
def test_a_node_s_old_ray_is_stopped_before_the_new_one_starts(kind):
    lines = load("cluster.yaml")[f"{kind}_start_ray_commands"]  # read, and never run
    assert [re.search(r"~/venv/bin/ray (\w+)", line)[1] for line in lines] == ["stop", "start"]


def test_ray_up_still_chooses_the_autoscaler_that_the_tests_use():
    assert 'os.getenv("RAY_UP_enable_autoscaler_v2", "1") == "1"' in inspect.getsource(commands)
    assert load("deploy/rayservice.yaml")["spec"]["rayClusterConfig"]["autoscalerOptions"]["version"] == "v2"


@pytest.mark.parametrize(("found", "replaced"), [(None, True), ("3.11.1", True), ("{}", False)])
def test_every_node_gets_one_patch_version_of_python(tmp_path, found, replaced):
    (line,) = [each for each in load("cluster.yaml")["setup_commands"] if "uv venv" in each]
    version = re.search(r"version=(3\.\d+\.\d+);", line)[1]
    programs = {"uv/bin/uv": '"$@"'} | (
        {"venv/bin/python": f"Python {found.format(version)}"} if found else {}
    )
    for name, says in programs.items():
        stand_in(tmp_path / name, f"echo {says}")
    said = subprocess.check_output(["/bin/bash", "-c", line], env={"HOME": str(tmp_path)}, text=True)
    assert (f"--python {version} " in said) == replaced


def test_kuberay_s_service_gets_our_ports_and_only_the_head():
    spec = load("deploy/rayservice.yaml")["spec"]
    config, cluster = yaml.safe_load(spec["serveConfigV2"]), spec["rayClusterConfig"]
    options = parse_options(config["applications"][0]["args"])
    (head,) = cluster["headGroupSpec"]["template"]["spec"]["containers"]
    ports = {each["name"]: each["containerPort"] for each in head["ports"]}
    assert ports["serve"] == ServeDeploySchema.model_validate(config).http_options.port
    assert {port for name, port in ports.items() if name.startswith("serve-")} == set(options.ports)
    assert (config["proxy_location"], options.routers) == ("HeadOnly", "one")
    assert cluster["authOptions"] == {"mode": "token"}


def test_the_plain_service_and_probes_lead_to_the_server_s_ports():
    deployment, service, _ = documents("deploy/kubernetes.yaml")
    pod, options = deployment["spec"]["template"], ServerOptions(models="/models")
    (container,) = pod["spec"]["containers"]
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert {ports[each["targetPort"]] for each in service["spec"]["ports"]} == set(options.ports)
    probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
    assert [each["path"] for each in probes] == ["/healthz", "/readyz", "/healthz"]
    assert {ports[each["port"]] for each in probes} == {options.http_port}
    assert pod["spec"]["terminationGracePeriodSeconds"] > options.timeout


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not on PATH")
def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    text = (ROOT / "deploy/tagserve.service").read_text()
    stand_in(tmp_path / "bin/tagserve", "")  # it looks for the program
    (unit := tmp_path / "tagserve.service").write_text(text.replace("/opt/tagserve", str(tmp_path)))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0 and unit.name not in result.stderr, result.stderr  # a wrong key only warns
    assert int(re.search(r"TimeoutStopSec=(\d+)", text)[1]) > ServerOptions(models=".").timeout


@needs_promtool
def test_each_alert_fires_when_it_should_and_only_then():
    cases = "tests/project/alerts_test.yaml"
    promtool("check", "rules", "--lint-fatal", ROOT / "deploy/alerts.yaml")
    promtool("test", "rules", ROOT / cases)
    tested = {each["alertname"] for case in load(cases)["tests"] for each in case["alert_rule_test"]}
    assert tested == {each["alert"] for each in ALERTS}


@needs_promtool
def test_the_dashboard_s_queries_parse(tmp_path):
    rules = [{"record": "a", "expr": each["expr"].replace("$__rate_interval", "1m")} for each in TARGETS]
    (tmp_path / "rules").write_text(yaml.safe_dump({"groups": [{"name": "a", "rules": rules}]}))
    promtool("check", "rules", "--lint=none", tmp_path / "rules")


@pytest.mark.parametrize("minor", range(10, 16))
def test_make_picks_only_a_python_that_the_package_allows(tmp_path, minor):
    pretend = f"import sys; sys.version_info = (3, {minor}, 0); exec(sys.argv[1])"
    stand_in(tmp_path / "python3", f'exec {sys.executable} -c "{pretend}" "$2"')
    asked = [shutil.which("make"), "-s", "--eval=which: ; @echo $(PYTHON);", "which"]
    picked = subprocess.check_output(asked, cwd=ROOT, env={"PATH": str(tmp_path)}, text=True)
    allowed = SpecifierSet(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"])
    assert picked.split() == (["python3"] if f"3.{minor}" in allowed else [])


def stand_in(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
