import pytest

from deployments.contract.errors import LoadError
from deployments.evaluation.photos import Photos
from deployments.evaluation.truth import Classes, read_truth

PHOTOS = ("a.jpg", "b 2.jpg", "more/c.png")
CLASSES = Classes({0: "tabby cat", 1: "tench, Tinca", 2: "café"}, 3)


def read(tmp_path, text, classes=CLASSES, names=PHOTOS, strict=True):
    for name in names:
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / name).touch()
    if text:
        (tmp_path / "l.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    photos = Photos(str(tmp_path / "photos"), text and str(tmp_path / "l.csv"))
    return list(map(read_truth(photos, classes, strict), names))


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg,café\nb 2.jpg,tabby cat\nmore/c.png,tench",
        'file,label\r\na.jpg,café\r\nb 2.jpg,Tabby_Cat\r\nc.png,"tench, Tinca"\r\n'.encode("utf-8-sig"),
        "Label\tFile\ncafé\ta\ntabby cat\tb 2\ntench\tc\n".encode("utf-16"),
        "sep=;\nMy photos;;\n\nfile;label;\na.jpg;2;\n;;\nb 2.jpg;0,0;\nC:\\photos\\more\\c.png;1.0;\nTotal: 3;;",
        "file,predicted_label,true_label\na.jpg,tench,café\nb 2.jpg,tench,tabby cat\nc.png,café,tench",
        "file,class_id,Class\na.jpg,1,café\nb 2.jpg,2,tabby cat\nc.png,2,tench",
        ",file,y\n0,a.jpg,2\n1,b 2.jpg,0\n2,c.png,1",
    ],
)
def test_label_tables_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == ["café", "tabby cat", "tench, Tinca"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a.jpg,café\nc.png,tabby catt",
            "line 2: 'tabby catt' is not one of the model's classes. Did you mean 'tabby cat'",
        ),
        ("a.jpg,café\nd.jpg,café", "line 2: 'd.jpg' is not in photos"),
        ("a.jpg,café\nc.png,", "line 2: '' is not one"),
        ("a.jpg,café\na.jpg,tench", "line 2: 'a.jpg' already has another label"),
        ("file,café,tench\na.jpg,1,0\nc.png,0,1", "line 1: the labels could be in any of 'café', 'tench'"),
        (
            "file,class_id,species\na.jpg,1,café",
            "line 1: the labels could be in any of 'class_id', 'species'",
        ),
        ("file,score,\na.jpg,1,café", "line 1: the labels could be in any of 'score', ''"),
        (
            "file,class,class_name\na.jpg,1,café",
            "line 1: the labels could be in any of 'class', 'class_name'",
        ),
        ("file,class,label\na.jpg,1,2", "line 1: the labels could be in any of 'class', 'label'"),
        ("a.jpg,1,café\nc.png,2,tench", "line 1: the labels could be in any of '1', 'café'"),
        ("x,y\n1,2", "line 1: no column names the photos"),
    ],
)
def test_a_wrong_table_names_its_line(tmp_path, text, message):
    with pytest.raises(LoadError, match=f"l.csv, {message}"):
        read(tmp_path, text)


def test_a_folder_per_class(tmp_path):
    names = ("tench/1.jpg", "Tabby_Cat/1.jpg", "other/1.jpg", "loose.jpg")
    assert read(tmp_path, None, names=names, strict=False) == ["tench, Tinca", "tabby cat", "other", None]
    with pytest.raises(LoadError, match=r"match no class: other. .* are: tabby cat, tench, Tinca, café"):
        read(tmp_path, None, names=names)
    read(tmp_path, None, unnamed := Classes({}, 3), names)
    assert unnamed.labels == {0: "Tabby_Cat", 1: "other", 2: "tench"}  # as Keras sorts them


def test_case_and_spaces_count_only_where_they_tell_classes_apart():
    assert list(map(Classes({0: "A", 1: "a", 2: "sea lion"}, 3).find, ("A", "a", "SeaLion"))) == [0, 1, 2]


def test_text_is_taken_as_it_is_written_or_refused(tmp_path):
    table = 'id,text,file\n1,"Total: 1,20",a.jpg\n2,007,b 2.jpg\n3,,c.png'
    assert read(tmp_path, table, None) == ["Total: 1,20", "007", ""]
    with pytest.raises(LoadError, match="line 2: its text is not one cell"):
        read(tmp_path, "a.jpg one\nc.png two words", None)
    with pytest.raises(LoadError, match="its text is not one cell"):
        read(tmp_path, 'a.jpg\t"one\nc.png\ttwo', None)
    assert read(tmp_path, "file,labeler,text\na.jpg,model,one", None)[0] == "one"


TWELVE = [str(number) for number in range(12)]


@pytest.mark.parametrize(
    ("labels", "folders"),
    [((), TWELVE), ((), TWELVE[:4]), ("abcdefghijkl", TWELVE)],
    ids=["all", "some", "named"],
)
def test_folders_of_numbers_that_sort_otherwise_as_text_are_asked_about(tmp_path, labels, folders):
    with pytest.raises(LoadError, match=r"two ways.*labels\.txt"):
        read(
            tmp_path, None, Classes(dict(enumerate(labels)), 12), [f"{each}/a.jpg" for each in folders], False
        )


@pytest.mark.parametrize(
    ("labels", "folders", "expected"),
    [
        (TWELVE, TWELVE, range(12)),
        (sorted(TWELVE), TWELVE, [0, 1, *range(4, 12), 2, 3]),
        ((), [each.zfill(2) for each in TWELVE], range(12)),
        ((), [*TWELVE[1:], "12"], [0, *range(4, 12), 1, 2, 3]),
    ],
    ids=["labels in order", "labels as text sorts", "padded", "from 1"],
)
def test_folders_of_numbers_that_have_one_reading(tmp_path, labels, folders, expected):
    classes = Classes(dict(enumerate(labels)), 12)
    assert read(tmp_path, None, classes, [f"{each}/a.jpg" for each in folders]) == list(
        map(classes.label, expected)
    )


def test_a_name_that_fits_two_classes_finds_neither():
    assert list(map(Classes({0: "1", 1: "2", 2: "3"}, 3).find, ("0", "2", "2.0"))) == [None, 1, 1]
    assert Classes({0: "apple, scab", 1: "apple, healthy"}, 2).find("apple") is None
