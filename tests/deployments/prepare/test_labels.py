import pytest

from deployments.contract.errors import LoadError
from deployments.prepare.labels.classes import Classes, renumbered, why_unfit
from deployments.prepare.labels.files import read_labels


def read(text, count=3, name="labels.txt", **more):
    classes = Classes(count, **more)
    labels = renumbered(
        read_labels(text if isinstance(text, bytes) else text.encode(), name, classes), classes
    )
    if why := why_unfit(labels, classes):
        raise LoadError(f"{name} {why}")
    return labels


@pytest.mark.parametrize(
    "text",
    [
        "cat\ntench, Tinca\ncafé",
        "cat\r\ntench, Tinca\r\ncafé\r\n\r\n".encode("utf-8-sig"),
        "cat\ntench, Tinca\ncafé\n".encode("utf-16"),
        "\n cat \n\ntench, Tinca\t\ncafé\n",
        'cat,,\n"tench, Tinca",,\ncafé,,\n,,\n',
        "0 cat\n1 tench, Tinca\n2 café",
        "0 cat;;\n1 tench, Tinca;;\n2 café;;",
        "2: café\n0: cat\n1: tench, Tinca",
        '0,cat\n1,"tench, Tinca"\n2,café',
        '"0";"cat"\n"1";"tench, Tinca"\n"2";"café"',
        'Label,ID\ncat,0\n"tench, Tinca",1\ncafé,2',
        ',name\n0,cat\n1,"tench, Tinca"\n2,café',
        ',0\n0,cat\n1,"tench, Tinca"\n2,café',
        '0\ncat\n"tench, Tinca"\ncafé',
        'label\ncat\n"tench, Tinca"\ncafé',
        ',name,id\n0,café,2.0\n1,cat,0.0\n2,"tench, Tinca",1.0',
        'name,photos\ncat,120\n"tench, Tinca",80\ncafé,95',
        'café,2\ncat,0\n"tench, Tinca",1',
        "café: 2\ncat: 0\ntench, Tinca: 1",
        "sep=;\r\nid;name\r\n0;cat\r\n1;tench, Tinca\r\n2;café\r\n;\r\n",
        "0\tcat\r\n1\ttench, Tinca\r\n2\tcafé\r\n".encode("utf-16"),
        '0,cat\r\n1,"tench,\nTinca"\r\n2,café',
        '1,cat\n2,"tench, Tinca"\n3,café',
        "background\ncat\ntench, Tinca\ncafé",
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
    "names",
    [
        ["0", "1", "10", "2"],
        ["5 euro", "10 euro", "20 euro"],
        ["1 star", "2 star", "3 star"],
        ["7 up", "cola", "water"],
        ["0-9 years", "10-19 years"],
        ["speed limit: 30", "speed limit: 50"],
        ["[UNK]", "a"],
        [",", ";", "a"],
    ],
)
def test_names_that_look_like_something_else(names):
    assert read("\n".join(names), len(names)) == dict(enumerate(names))


@pytest.mark.parametrize("names", [["ok", "defect", "defect"], ["Grade: 1", "Grade: 2"], ["label", "box"]])
def test_numbered_names_that_repeat_or_look_like_a_table(names):
    text = "\n".join(f"{number} {name}" for number, name in enumerate(names))
    assert read(text, len(names)) == dict(enumerate(names))


def test_the_count_of_classes_tells_a_title_from_a_class():
    assert [len(read("label\nbox\nbarcode", count)) for count in (2, 3)] == [2, 3]
    with pytest.raises(LoadError, match="'label' may be a title, or a class"):
        read("label\nbox\nbarcode", None)


def test_keras_class_indices_with_digits_for_names():
    assert read('{"0": 0, "1": 1, "10": 2, "2": 3}', 4) == {0: "0", 1: "1", 2: "10", 3: "2"}


def test_the_names_of_a_dataset_s_yaml_stay_text():
    assert read("path: a\nnames:\n  0: no\n  1: 007", 2, "data.yaml") == {0: "no", 1: "007"}


def test_a_detector_may_skip_numbers():
    assert read("1 person\n17 cat", None, highest=17, zero="either", has_gaps=True) == {
        1: "person",
        17: "cat",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n", "line 1: there are no labels"),
        ("1 Euro\n2 Francs\n3 Musketeers", "'1 Euro' may be a class number, or part of the name"),
        ("0: cat\n1: dog\n1: cow", "class 1 is both 'dog' and 'cow'"),
        ("0,cat\n1,\n2,cow", "class 1 has no name"),
        ("0 cat\n2 dog", "has 2 labels .* numbered 0 to 2"),
        ("cat\ndog", "has 2 labels .* has 3 classes"),
        ("My classes\n0 cat\n1 dog", "'My classes' has no class number"),
        ("name,photos\ncat,3\ndog,0\ncow,1", "the column 'photos' may hold class numbers"),
        ("label,count\ncat,3\ndog,2\ncow,1", "the column 'count' may hold class numbers"),
        ("id,name,label\n0,n1,cat\n1,n2,dog\n2,n3,cow", "several columns could hold the names"),
        ("dog 1\ncat 0\ncow 2", "write each line as `dog,1`"),
        ("0,cat\n1,dog\n7,cow", "numbered 0 to 7"),
        ("0\n1\n2\n3", "has 4 labels"),
        ("0,cat,Katze\n1,dog,Hund\n2,cow,Kuh", "several columns could hold the names"),
        ("0,cat,2\n1,dog,0\n2,cow,1", "several columns could hold the class numbers"),
        ('["cat",\n "dog"', "line 2: Expecting ',' delimiter"),
        ("cat\ncafé".encode("cp1252"), "line 2: the text is not UTF-8"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_cause(text, message):
    with pytest.raises(LoadError, match=f"labels.txt.*{message}"):
        read(text)
