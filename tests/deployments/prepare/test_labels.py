import pytest

from deployments.contract.errors import LoadError
from deployments.prepare.labels import read_labels


def read(text, **options):
    return read_labels(text if isinstance(text, bytes) else text.encode(), "labels.txt", **options)


@pytest.mark.parametrize(
    "text",
    [
        "cat\ntench, Tinca\ncafé",
        "cat\r\ntench, Tinca\r\ncafé\r\n\r\n".encode("utf-8-sig"),
        "cat\ntench, Tinca\ncafé\n".encode("utf-16"),
        "\n cat \n\ntench, Tinca\t\ncafé\n",
        'cat,,\n"tench, Tinca",,\ncafé,,\n,,\n',
        "0 cat\n1 tench, Tinca\n2 café",
        "2: café\n0: cat\n1: tench, Tinca",
        '0,cat\n1,"tench, Tinca"\n2,café',
        '"0";"cat"\n"1";"tench, Tinca"\n"2";"café"',
        'Label,ID\ncat,0\n"tench, Tinca",1\ncafé,2',
        '["cat", "tench, Tinca", "café"]',
        '{"2": "café", "0": "cat", "1": "tench, Tinca"}',
        '{"café": 2, "cat": 0, "tench, Tinca": 1}',
        '{"0": ["n1", "cat"], "1": ["n2", "tench, Tinca"], "2": ["n3", "café"]}',
        '{"id2label": {"0": "cat", "1": "tench, Tinca", "2": "café"}, "depth": 3}',
        "{0: 'cat',\n 1: 'tench, Tinca',\n 2: 'café'}",
    ],
)
def test_label_files_as_people_save_them(text):
    assert read(text) == {0: "cat", 1: "tench, Tinca", 2: "café"}


@pytest.mark.parametrize(
    "names", [["0", "1", "10", "2"], ["5 euro", "10 euro", "20 euro"], ["[UNK]", "a"], [",", ";", "a"]]
)
def test_names_that_look_like_something_else(names):
    assert read("\n".join(names)) == dict(enumerate(names))


def test_keras_class_indices_with_digits_for_names():
    assert read('{"0": 0, "1": 1, "10": 2, "2": 3}') == {0: "0", 1: "1", 2: "10", 3: "2"}


def test_a_detector_may_skip_numbers():
    assert read("1 person\n17 cat", sparse=True) == {1: "person", 17: "cat"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n", "line 1: there are no labels"),
        ("1 cat\n2 dog", "line 1: the numbers start at 1"),
        ("0 cat\n1 dog\n1 cow", "line 3: class 1 is already on line 2"),
        ("0 cat\n2 dog", "line 2: class 1 is missing"),
        ("My classes\n0 cat\n1 dog", "line 1: 'My classes' has no class number"),
        ('["cat",\n "dog"', "line 2: Expecting ',' delimiter"),
        ("cat\ncafé".encode("cp1252"), "line 2: the text is not UTF-8"),
    ],
)
def test_an_ambiguous_file_names_its_line(text, message):
    with pytest.raises(LoadError, match=f"labels.txt, {message}"):
        read(text)
