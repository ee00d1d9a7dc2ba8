import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema

from deployments.contract.options import parse_options
from tests.support.data import ROOT


def load(name):
    return yaml.safe_load((ROOT / name).read_text())


def test_cluster_yaml_passes_ray_s_validation():
    validate_config(prepare_config(load("cluster.yaml")))
    with pytest.raises(Exception, match="max_wokers"):
        validate_config(prepare_config(load("cluster.yaml") | {"max_wokers": 1}))


def test_the_serve_configs_pass_ray_s_validation_and_ours():
    for config in (
        load("deploy/serve.yaml"),
        yaml.safe_load(load("deploy/rayservice.yaml")["spec"]["serveConfigV2"]),
    ):
        (app,) = ServeDeploySchema.model_validate(config).applications
        assert parse_options(app.args).gpu_memory == 15 * 2**30
