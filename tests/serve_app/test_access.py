"""Keys, as people store them, and who may come in without one."""

import pytest

from deployments.contract.errors import TagserveError
from deployments.contract.options import parse_options
from serve_app.launch.access import exposure, read_access
from tests.support.echo import Echo
from tests.support.servers import tagserve_process


def options(**values):
    return parse_options({"models": "."} | values)


def outcome(check, key):
    try:
        check(key)
    except TagserveError as error:
        return error.code
    return "ok"


def test_keys_come_from_a_file_and_the_environment_and_only_an_admin_s_controls(tmp_path, monkeypatch):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbf# team\r\n first \r\n\r\nsecond")
    monkeypatch.setenv("TAGSERVE_API_KEY", "third, fourth")
    monkeypatch.setenv("TAGSERVE_ADMIN_KEY", "admin")
    access = read_access(options(api_key_file=tmp_path / "keys"))
    keys = [b"first", b"second", b"fourth", b"admin", b"firs", b"# team", b"", None]
    assert [outcome(access.check, key) for key in keys] == ["ok"] * 4 + ["unauthenticated"] * 4
    assert [outcome(access.check_admin, key) for key in keys] == ["forbidden"] * 3 + ["ok"] + [
        "unauthenticated"
    ] * 4
    assert "first" not in repr(access)


@pytest.mark.parametrize(
    ("file", "variables", "more", "says"),
    [
        ("\n# none\n", {}, {}, "holds no key"),
        ("one\ntwo words", {}, {}, "line 2"),
        ("one", {"TAGSERVE_API_KEY": ""}, {}, "set but empty"),
        ("one", {"TAGSERVE_ADMIN_KEY": "one"}, {}, "also an API key"),
        ("one", {}, {"allow_model_control": True}, "needs an admin key"),
        ("one", {}, {"tls_cert": __file__, "tls_key": __file__}, "PEM certificate"),
        ("one", {}, {"tls_cert": __file__}, "both"),
        ("one", {}, {"cors_origin": "*"}, "name each origin"),
        ("one", {}, {"anonymous": True}, "Remove one"),
        ("one", {}, {"admin_key_file": ""}, "admin_key_file: it is empty"),
        ("one", {}, {"tls_cert": "", "tls_key": ""}, "tls_cert: it is empty"),
    ],
)
def test_a_mistake_is_an_error_and_never_an_open_door(tmp_path, monkeypatch, file, variables, more, says):
    (tmp_path / "keys").write_text(file)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(TagserveError, match=says):
        read_access(options(api_key_file=tmp_path / "keys", **more))


@pytest.mark.parametrize(
    ("host", "key", "says"),
    [
        ("127.0.0.1", "", None),
        ("localhost", "", None),
        ("::1", "", None),
        ("0.0.0.0", "", "anyone"),
        ("::", "k", "unencrypted"),
    ],
)
def test_binding_beyond_loopback_warns(monkeypatch, host, key, says):
    if key:
        monkeypatch.setenv("TAGSERVE_API_KEY", key)
    given = options(host=host, anonymous=not key)
    warning = exposure(given, read_access(given))
    assert says in warning if says else warning is None


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "server.test"])
def test_no_key_beyond_loopback_stops_the_start_even_with_an_admin_key(monkeypatch, host):
    monkeypatch.setenv("TAGSERVE_ADMIN_KEY", "admin")
    with pytest.raises(TagserveError, match=r"TAGSERVE_API_KEY.*--anonymous"):
        read_access(options(host=host))


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["run", ".", "--host", "192.0.2.1"], "--anonymous"),
        (["demo", "--host", "192.0.2.1"], "--anonymous"),
        (["run", ".", "--host", "192.0.2.1", "--api-key-file", ""], "--api-key-file: it is empty"),
    ],
)
def test_the_commands_stop_before_they_listen(tmp_path, arguments, says):
    result = tagserve_process(*arguments, check=False, cwd=tmp_path)
    assert result.returncode == 1 and says in result.stderr


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("localhost:8501", None, 200),
        ("127.0.0.1:9000", "http://127.0.0.1:9000", 200),  # the console, through a tunnel
        ("[::1]:8501", "http://[::1]:8501", 200),
        ("0.0.0.0:8501", None, 200),
        ("Models.LOCALHOST.", None, 200),
        ("localhost:8501", "https://app.example", 200),
        ("app.example", "https://app.example", 200),  # behind that site's proxy
        ("localhost:8501", "https://other.example", 403),
        ("localhost:8501", "http://localhost:3000", 403),
        ("localhost:8501", "https://app.example.other.example", 403),
        ("localhost:8501", "null", 403),
        ("other.example:8501", None, 403),
        ("other.example:8501", "http://other.example:8501", 403),
        ("localhost.other.example", None, 403),
        ("127.0.0.1.other.example", None, 403),
    ],
)
def test_with_no_key_other_sites_are_refused(host, origin, status):
    headers = {"host": host} | ({"origin": origin} if origin else {})
    server = Echo(cors_origin="https://app.example")
    for path, body in (("/predict/float32", b"image"), ("/v1/models/int8:predict", b'{"instances": [1]}')):
        assert server.post(path, body, **headers)[0] == status
    assert Echo(anonymous=True).post("/predict/float32", b"image", **headers)[0] == 200


def test_with_no_key_another_machine_is_refused_whatever_host_it_names():
    assert Echo().post("/predict/float32", b"image", client="192.0.2.1", host="localhost")[0] == 403
