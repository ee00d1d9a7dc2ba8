"""Keys, as people store them, and the warning about strangers."""

import pytest

from deployments.contract.errors import TagserveError
from deployments.contract.options import parse_options
from serve_app.launch.access import exposure, read_access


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
        ("0.0.0.0", "", "Anyone"),
        ("::", "k", "unencrypted"),
    ],
)
def test_binding_beyond_loopback_warns(monkeypatch, host, key, says):
    if key:
        monkeypatch.setenv("TAGSERVE_API_KEY", key)
    warning = exposure(options(host=host), read_access(options(host=host)))
    assert says in warning if says else warning is None
