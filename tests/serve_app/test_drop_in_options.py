"""TensorFlow Serving's flags and config files, and what a caller may make the server load."""

import json

import pytest

from deployments.contract.errors import TagserveError
from deployments.contract.model_config import Change, ModelConfig, read_config_file
from deployments.contract.options import ServerOptions
from deployments.sources.catalog import Catalog, Control
from serve_app.cli import flags, run
from serve_app.cli.tf_serving_flags import rewrite, with_docker_variables
from tests.support.data import DATA, ROOT, needs_data
from tests.support.launches import launch

OURS = {name for parameter in run.command.params for name in parameter.opts}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--port=9 --rest_api_port 8 --model_name=m --model_base_path=/m", "/m --model-name=m --grpc-port=9 --http-port=8"),
        ("--model_base_path /m --enable_batching", "/m --model-name=default"),
        ("--enable_batching=false --enable_model_warmup=false m", "m --batch-max-size=1 --no-replay-warmup"),
        ("--model_config_file=c --model_name=x --model_base_path=/x --model_config_file_poll_wait_seconds=60", "--model-config-file=c --config-poll-seconds=60.0"),
        ("--file_system_poll_wait_seconds=-1 --rest_api_timeout_in_ms=500", "--poll-seconds=0 --timeout=0.5"),
        ("--tensorflow_intra_op_parallelism=2 --tensorflow_session_parallelism=0", "--threads=2"),
        ("--api_key_file keys --allow_model_control m", "m --api-key-file=keys --allow-model-control"),
    ],
)  # fmt: skip
def test_flags_become_ours(theirs, ours):
    assert rewrite(theirs.split(), OURS) == (ours.split(), [])


def test_a_flag_with_no_meaning_here_is_a_warning():
    kept, warnings = rewrite(["--grpc_max_threads=8", "--rest_api_enable_cors_support", "models"], OURS)
    assert (
        kept == ["models"]
        and "--grpc_max_threads has no meaning" in warnings[0]
        and "--cors-origin" in warnings[1]
    )


@pytest.mark.parametrize(
    "flag",
    [
        "--ssl_config_file=x",
        "--ssl_config_file 0",
        "--use_alts_credentials",
        "--use_alts_credentials=true",
        "--use_alts_credentials=",
        "--grpc_socket_path /run/s --port=0",
    ],
)
def test_a_security_flag_that_we_do_not_honour_is_refused(flag):
    result = launch("m", *flag.split())
    assert not result.options and "is not supported" in result.said and "--api-key-file" in result.said


def test_a_security_flag_that_is_off_is_fine():
    off = ["--use_alts_credentials=false", "--ssl_config_file=", "--grpc_socket_path="]
    assert rewrite(off, OURS) == ([], [])


def test_docker_variables_apply_only_when_nothing_else_names_the_models(monkeypatch):
    monkeypatch.setenv("MODEL_NAME", "pets")
    assert with_docker_variables({}) == {"model_name": "pets", "models": "/models/pets"}
    monkeypatch.setenv("MODEL_BASE_PATH", "s3://team/")
    assert with_docker_variables({})["models"] == "s3://team/pets"
    assert with_docker_variables({"models": "m"}) == {"models": "m"}


@pytest.mark.parametrize(
    ("variables", "arguments", "models", "tag"),
    [
        ("", "", "/models", None),
        ("", "--threads 2", "/models", None),
        ("", "/other", "/other", None),
        ("", "--model_config_file=c", None, None),
        ("MODEL_NAME=pets", "", "/models/pets", "pets"),
        ("MODEL_BASE_PATH=/base", "", "/base/model", "model"),
        ("MODEL_NAME=pets MODEL_BASE_PATH=/base", "--rest_api_port=9", "/base/pets", "pets"),
        ("MODEL_NAME=pets", "--model_base_path=/other", "/other", "pets"),
        ("MODEL_NAME=pets", "--model_name=cats", "/models/pets", "cats"),
    ],
)
def test_what_the_docker_image_serves(monkeypatch, variables, arguments, models, tag):
    lines = [line.partition(" ") for line in (ROOT / "deploy/Dockerfile").read_text().splitlines()]
    image = {word: rest for word, _, rest in lines}
    for pair in " ".join([*(rest for word, _, rest in lines if word == "ENV"), variables]).split():
        if "MODEL" in pair:
            monkeypatch.setenv(*pair.split("="))
    program, name, *fixed = json.loads(image["ENTRYPOINT"])
    assert (program, name) == ("tagserve", "run")
    context = run.command.make_context(
        name, fixed + (arguments.split() or json.loads(image.get("CMD", "[]")))
    )
    options = with_docker_variables(flags.given(context.params))
    assert (options.get("models"), options.get("model_name")) == (models, tag)


@needs_data
def test_tensorflow_serving_s_own_batching_and_bad_config_files():
    folder = DATA / "tensorflow-serving"
    arguments = ["--enable_batching", f"--batching_parameters_file={folder / 'batching_config.txt'}"]
    assert rewrite(arguments, OURS)[0] == ["--batch-max-size=128", "--batch-wait-ms=0.0"]
    with pytest.raises(TagserveError, match=r"bad_model_config\.txt, line 1"):
        read_config_file(str(folder / "bad_model_config.txt"))


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ("name: 'a' base_path: 'relative'", "absolute"),
        ("base_path: '/a'", "needs a name"),
        ("name: 'a' base_path: '/a' model_platform: 'onnx'", "Only tensorflow"),
        ("name: 'a' base_path: '/a' } config { name: 'a' base_path: '/b'", "twice"),
        ("name: 'a'\nbase_pth: '/a'", "line 2"),
    ],
)
def test_a_wrong_config_names_its_cause(tmp_path, config, says):
    (tmp_path / "c").write_text(f"model_config_list {{ config {{ {config} }} }}")
    with pytest.raises(TagserveError, match=says):
        read_config_file(str(tmp_path / "c"))


@pytest.fixture
def folder(tmp_path):
    for name in ("models/a/1", "models/a/2", "models/b/1", "models-private/c/1"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "model.keras").write_bytes(b"")
    (tmp_path / "models/b/model.yaml").write_text("batch: {max_size: 2}")
    (tmp_path / "models/a/link").symlink_to(tmp_path / "models-private/c")
    return tmp_path


@pytest.mark.parametrize(
    "path",
    [
        "{}/models-private/c",
        "{}/models/../models-private/c",
        "{}/models/a/link",
        "file://{}/models-private/c",
        "s3://bucket/c",
    ],
)
def test_a_reload_never_leaves_the_models_folder(folder, path):
    catalog = Catalog(ServerOptions(models=str(folder / "models")), Control())
    with pytest.raises(TagserveError, match="outside the folders"):
        catalog.apply(Change((ModelConfig("c", path.format(folder)),)))
    assert catalog.scan().keys() == {"a", "b"}


def test_a_polled_file_is_held_to_the_models_folder_and_a_broken_one_changes_nothing(folder):
    options = ServerOptions(
        models=str(folder / "models"), model_config_file=str(folder / "c"), config_poll_seconds=5
    )
    catalog = Catalog(options, Control())
    config = (
        "model_config_list {{ config {{ name: 'x' base_path: '{}' model_version_policy {{ all {{}} }} }} }}"
    )
    for now, text, problem in [
        (0, config.format(folder / "models/a"), ""),
        (1, "not yet due", ""),
        (5, "cut sho", "c, line 1"),
        (10, config.format(folder / "models-private/c"), "outside the folders"),
    ]:
        (folder / "c").write_text(text)
        catalog.follow_config_file(now)
        assert problem in (catalog.problem or "") and bool(problem) == bool(catalog.problem)
        assert {tag: (found.policy.serve, len(found.versions)) for tag, found in catalog.scan().items()} == {
            "x": ("all", 2)
        }


def test_a_model_s_own_batch_settings_win_over_the_server_s(folder):
    found = Catalog(
        ServerOptions(models=str(folder / "models"), batch_max_size=9, batch_wait_ms=3), Control()
    ).scan()
    assert [found[tag].versions[1].settings.batch.model_dump() for tag in "ab"] == [
        {"max_size": size, "wait_ms": 3} for size in (9, 2)
    ]
