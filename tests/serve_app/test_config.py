"""Flags from a file and from variables."""

import re

import click
import pytest

from serve_app.cli import run
from tests.support.data import ROOT
from tests.support.launches import launch


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return f"--config={tmp_path / 'c.yaml'}"

    return write


def test_every_flag_means_the_same_from_each_source(config, no_scale):
    special = {
        "gpu_memory": "2GiB",
        "cors_origin": "https://a.example",
        "grpc_port": "7",
        "routers_per_node": "3",
    }
    arguments, values = ["/m"], {"models": "/m"}
    for number, flag in enumerate(run.command.params, 10):
        if isinstance(flag, click.Option) and flag.expose_value:
            usual = "/text" if flag.metavar == "FILE" else str(number)
            value = special.get(flag.name) or getattr(flag.type, "choices", [usual])[-1]
            values[flag.name] = "true" if flag.is_flag else value
            arguments.append(flag.opts[0] if flag.is_flag else f"{flag.opts[0]}={value}")
    expected = launch(*arguments)
    assert expected.options.model_fields_set == type(expected.options).model_fields.keys()
    assert launch(config("\n".join(f"{name}: {value}" for name, value in values.items()))) == expected
    del values["models"]
    assert launch("/m", **{f"TAGSERVE_{name.upper()}": value for name, value in values.items()}) == expected


def test_the_command_line_wins_then_a_variable_then_the_file(config):
    file = config("models: /m\nthreads: 1\ngpus: 1\nmax-images: 1").removeprefix("--config=")
    variables = {"TAGSERVE_THREADS": "2", "TAGSERVE_GPUS": "2", "TAGSERVE_MAX_IMAGES": ""}
    options = launch("--threads=3", TAGSERVE_CONFIG=file, **variables).options
    assert (options.threads, options.gpus, options.max_images, options.timeout) == (3, 2, 1, 120)


@pytest.mark.parametrize(
    ("text", "variables", "arguments", "models", "tag"),
    [
        ("models: s3://file", {}, [], "s3://file", None),
        ("models: /file", {"TAGSERVE_MODELS": "/variable"}, [], "/variable", None),
        ("models: /file", {"TAGSERVE_MODELS": "/variable"}, ["/line"], "/line", None),
        ("models: /file\nmodel-name: a", {"TAGSERVE_MODELS": "/v", "MODEL_NAME": "b"}, [], "/models/b", "b"),
        ("model-config-file: c", {"TAGSERVE_MODELS": "/variable"}, [], None, None),
        ("models: /file\nmodel-config-file: c", {"TAGSERVE_MODELS": "/variable"}, [], "/file", None),
    ],
)
def test_what_names_the_models(config, text, variables, arguments, models, tag):
    result = launch(config(text), *arguments, **variables)
    assert (result.options.models, result.options.model_name) == (models, tag)
    assert ("win over `models`" in result.said) == (models in ("/variable", "/models/b"))


def test_switches_and_lists_can_be_taken_back(config):
    file = config(
        "models: m\nallow-model-control: on\nreplace: true\nreplay-warmup: no\ncors-origin: [http://a]"
    )
    variables = {"ALLOW_MODEL_CONTROL": "0", "REPLACE": "false", "REPLAY_WARMUP": "1", "CORS_ORIGIN": ","}
    for result in (
        launch(file, "--no-allow-model-control", "--no-replace", "--replay-warmup", "--cors-origin="),
        launch(
            file, "--allow_model_control=false", "--no-replace", "--enable_model_warmup", "--cors_origin="
        ),
        launch(file, **{f"TAGSERVE_{name}": value for name, value in variables.items()}),
    ):
        assert not (result.options.allow_model_control or result.launch.replace or result.options.cors_origin)
        assert result.options.replay_warmup
    origins = launch(file, TAGSERVE_CORS_ORIGIN="http://b, http://c,http://d http://e").options.cors_origin
    assert origins == tuple(f"http://{name}" for name in "bcde")


def test_variables_of_kubernetes_and_of_other_commands_change_nothing():
    variables = {"TAGSERVE_URL": "http://a", "TAGSERVE_API_KEY": "k", "TAGSERVE_DISABLE": "winograd"}
    for service in ("TAGSERVE", "TAGSERVE_HTTP", "TAGSERVE_GRPC", "TAGSERVE_DASHBOARD", "TAGSERVE_SERVE_SVC"):
        variables |= dict.fromkeys((f"{service}_PORT", f"{service}_PORT_80_TCP"), "tcp://10.0.0.1:80")
        variables |= {f"{service}_SERVICE_HOST": "10.0.0.1", f"{service}_SERVICE_PORT_HTTP": "80"}
        variables |= {f"{service}_PORT_80_TCP_PORT": "80"}
    assert launch("m", **variables) == launch("m")


def test_a_misspelt_variable_gets_a_warning():
    assert "Did you mean $TAGSERVE_API_KEY_FILE?" in launch("m", TAGSERVE_API_KEYFILE="keys").said


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paths_start_at_the_file_however_it_was_saved(config, tmp_path, encoding):
    file = config("models: modèles\r\naccess_log: ~/log\r\ntls-cert: c\r\ntls-key: /k\r\n", encoding)
    options = launch(file, "--api-key-file=keys", HOME="/home/a").options
    assert (options.models, options.tls_cert) == (str(tmp_path / "modèles"), str(tmp_path / "c"))
    assert (options.access_log, options.tls_key, options.api_key_file) == ("/home/a/log", "/k", "keys")


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("\nhttp-prot: 1", "line 2: http-prot: there is no such flag. Did you mean 'http_port'"),
        ("use_alts_credentials: true", "no such flag"),
        ("config: other.yaml", "no such flag"),
        ("http-port: 1\nhttp_port: 2", "line 2: http_port: it is set twice"),
        ("threads: many", "line 1: threads: 'many' is not a valid integer"),
        ("threads: 0", "line 1: threads: .*greater than 0"),
        ("replace: maybe", "line 1: replace: 'maybe' is not a valid boolean"),
        ("cors-origin: ['*']", "line 1: cors-origin: name each origin in full"),
        ("api-key-file:", "line 1: api-key-file: it takes one value"),
        ("host: [a, b]", "line 1: host: it takes one value"),
        ("threads=2", "expected `flag: value`"),
        ("host: a\n\tgpus: 1", "(?s:.*)line 2"),
    ],
)
def test_a_wrong_file_is_named_with_the_cause(config, text, says):
    result = launch("m", config(text))
    assert not result.options and re.search(rf"c\.yaml.*{says}", result.said), result.said


def test_other_errors_name_their_own_source(config):
    for value in ("many", "0"):
        assert "$TAGSERVE_THREADS: " in launch("m", config("threads: 1"), TAGSERVE_THREADS=value).said
        said = launch("m", config("threads: 1"), f"--threads={value}", TAGSERVE_THREADS="1").said
        assert "--threads" in said and "TAGSERVE" not in said
    assert "absent.yaml can't be read" in launch("m", "--config=absent.yaml").said


def test_a_file_of_comments_and_the_manual_s_example_are_valid(config):
    (example,) = re.findall(r"(?s)```yml\n(.*?)```", (ROOT / "docs/settings.md").read_text())
    assert launch(config(example)).options and launch("m", config("---\n# threads: 2\n")) == launch("m")


@pytest.mark.parametrize("variable", [{"TAGSERVE_API_KEY_FILE": ""}, {"TAGSERVE_SSL_CONFIG_FILE": "a.cfg"}])
def test_no_variable_leaves_the_server_open_in_silence(variable):
    assert "would leave the server open" in launch("/m", **variable).said
