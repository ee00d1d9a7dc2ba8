import pytest

from deployments.contract.errors import LoadError
from deployments.contract.settings_file import merge_settings, read_settings

CLEAN = "image:\n  size: [32, any]\n  scale: -1..1\noutput:\n  labels: [no, yes, 007, null, café]\n  alphabet: 01234567\n"


def parse(*files):
    return merge_settings(
        *(read_settings(each if isinstance(each, bytes) else each.encode(), "m.yaml") for each in files)
    )


def test_text_stays_text():
    settings = parse(CLEAN)
    assert (
        settings.output.labels == ["no", "yes", "007", "null", "café"]
        and settings.output.alphabet == "01234567"
    )
    assert settings.image.size == (32, None)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        f"---\n# mine\n\n{CLEAN}batch:\ngpu: ~\n\n".replace("\n", "  \n").encode(),
    ],
)
def test_files_as_editors_save_them(data):
    assert parse(data) == parse(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image.scale: 0..1", "Write it as `image: {scale: ...}`."),
        ("image:\n  scal: 0..1", "m.yaml, line 2: unknown setting 'image.scal'. Did you mean 'scale'?"),
        ("\nscale: 0..1", "m.yaml, line 2: unknown setting 'scale'. It belongs under `image:`."),
        (
            "image:\n  scale: 0-1",
            "m.yaml, line 2: image.scale: input should be '0..255', '0..1', '-1..1' or 'raw', not '0-1'",
        ),
        (
            "image:\n\tscale: 0..1",
            "line 2: found character '\\t' that cannot start any token. Indent with spaces",
        ),
        ("gpu: 0.5\ngpu: 0.25", "line 2: 'gpu' is already set on line 1"),
        ("gpu: 0,5", "line 1: gpu: input should be a valid number"),
        ("image:\n  size: [1, 2, 3]", "line 2: image.size: give the height and the width"),
        ("image:\n  std: [1, 0, 1]", "line 2: image.std: input should be greater than 0"),
        ("replicas: 2", "line 1: replicas: expected `key: value` lines with any of min, max"),
        ("replicas: {min: 3, max: 2}", "min (3) is above max (2)"),
        ("versions: {serve: newest}", "write latest, latest 2, all"),
        ("just words", "line 1: expected `key: value` lines"),
        ("a: &x [*x]", "nested too deeply"),
        ("engine: auto\n# caf\xe9".encode("cp1252"), "line 2: the text is not UTF-8"),
    ],
)
def test_a_mistake_names_file_line_and_cause(text, message):
    with pytest.raises(LoadError) as caught:
        parse(text)
    assert message in caught.value.message


@pytest.mark.parametrize(
    ("text", "serve"),
    [
        ("all", "all"),
        ("latest 2", "latest 2"),
        ("{serve: {latest: 2}}", "latest 2"),
        ("[1, 03]", [1, 3]),
        ("{serve: 4}", [4]),
    ],
)
def test_version_policies(text, serve):
    assert parse(f"versions: {text}").versions.serve == serve


def test_a_later_file_wins_setting_by_setting():
    image = parse("image: {scale: 0..1, color: bgr}", "image: {scale: -1..1}").image
    assert (image.scale, image.color) == ("-1..1", "bgr")


def test_constants_get_their_types():
    constants = parse("graph: {constants: {a: false, b: [0.6, 7], c: width / 4}}").graph.constants
    assert constants == {"a": False, "b": [0.6, 7], "c": "width / 4"}
