import pytest

from deployments.machine.store import LocalStore, open_store
from deployments.sources.scan import Scanner
from deployments.sources.settling import Settler

HDF5 = b"\x89HDF\r\n\x1a\n..."
SAVED_MODEL = b"\x08\x01\x12..."
GRAPH = b"\x0a\x10\x0a\x01x\x12\x0bPlaceholder"


@pytest.fixture
def scan(tmp_path):
    def scan(files=None, root=""):
        for name, data in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return Scanner(LocalStore(str(tmp_path / root))).scan()

    return scan


def layout(tags):
    return {
        tag: {
            number: sorted(name.split("/", 1)[1] for name in each.files)
            for number, each in found.versions.items()
        }
        for tag, found in tags.items()
    }


def test_files_folders_and_numbered_folders(scan):
    tags = scan(
        {
            "digits.v2.anything": HDF5,
            "age.json": '{"class_name": "Model"}',
            "age.weights.h5": HDF5,
            "pets/keras_model.h5": HDF5,
            "pets/labels.txt": "cat",
            "pets/0/photo.jpg": "training data",
            "inception/1/saved_model.pb": SAVED_MODEL,
            "inception/007/saved_model.pb": SAVED_MODEL,
            "inception/007/variables/variables.index": "",
            "inception/latest/saved_model.pb": SAVED_MODEL,
            "README.md": "words",
            "photos/cat.jpg": "no model",
            ".hidden.h5": HDF5,
            "next.h5.part": HDF5,
        }
    )
    assert layout(tags) == {
        "age": {1: ["age.json", "age.weights.h5"]},
        "digits.v2": {1: ["digits.v2.anything"]},
        "inception": {1: ["saved_model.pb"], 7: ["saved_model.pb", "variables/variables.index"]},
        "pets": {1: ["keras_model.h5", "labels/labels.txt"]},
    }


@pytest.mark.parametrize(("root", "tag"), [("a/one.h5", "one"), ("b", "b"), ("c", "c")])
def test_the_models_folder_may_be_one_model(scan, root, tag):
    files = {"a/one.h5": HDF5, "a/two.h5": HDF5, "b/saved_model.pb": SAVED_MODEL, "c/3/m.h5": HDF5}
    assert list(scan(files, root)) == [tag]


def test_a_version_s_own_settings_and_labels_win(scan):
    versions = scan(
        {
            "m/model.yaml": "image: {scale: 0..1, color: bgr}\noutput: {labels: names.txt}",
            "m/names.txt": "old",
            "m/1/m.h5": HDF5,
            "m/2/m.h5": HDF5,
            "m/2/names.txt": "new",
            "m/2/model.yaml": "image: {scale: -1..1}",
        }
    )["m"].versions
    assert [(each.settings.image.scale, each.settings.image.color) for each in versions.values()] == [
        ("0..1", "bgr"),
        ("-1..1", "bgr"),
    ]
    assert [each.files[each.settings.output.labels].path.split("/m/")[1] for each in versions.values()] == [
        "names.txt",
        "2/names.txt",
    ]


def test_one_tag_s_problem_is_its_own(scan):
    tags = scan({"a.h5": HDF5, "a.yaml": "gpu: lots", "b.h5": HDF5, "c.h5": HDF5, "c/m.h5": HDF5})
    problems = {tag: found.versions[1].problem for tag, found in tags.items()}
    assert (
        problems["a"].startswith("a.yaml, line 1")
        and problems["b"] is None
        and "Both a folder" in problems["c"]
    )


def test_a_revision_follows_files_labels_and_settings_but_not_the_version_policy(scan):
    def revision(files):
        return scan(files)["m"].versions[1].revision

    seen = [
        revision(files)
        for files in (
            {"m/m.h5": HDF5},
            {"m/m.h5": HDF5 + b"!"},
            {"m/labels.txt": "a"},
            {"m/model.yaml": "gpu: 0"},
        )
    ]
    assert len(set(seen)) == 4
    assert revision({"m/model.yaml": "gpu: 0 # none\nversions: all"}) == seen[-1]


def test_changes_count_once_they_have_stopped(scan):
    settler, first = Settler(), scan({"a.h5": HDF5, "b.h5": HDF5})
    assert settler.settle(first, 0) == first
    growing, grown = scan({"a.h5": HDF5 + b"."}), scan({"a.h5": HDF5 + b".."})
    assert [settler.settle(each, 1) for each in (growing, grown, grown)] == [first, first, grown]


def test_a_removal_takes_a_moment_and_an_empty_folder_longer(scan):
    tags = scan({"a.h5": HDF5, "b.h5": HDF5})
    settler = Settler(tags)
    assert [list(settler.settle({"a": tags["a"]}, now)) for now in (0, 2, 4)] == [
        ["a", "b"],
        ["a", "b"],
        ["a"],
    ]
    assert [list(settler.settle({}, now)) for now in (10, 20, 30)] == [["a"], ["a"], []]


def test_broken_settings_keep_the_last_version_policy(scan):
    settler = Settler(scan({"m/1/m.h5": HDF5, "m/model.yaml": "versions: all"}))
    broken = scan({"m/model.yaml": "versions: [all"})
    settler.settle(broken, 0)
    settled = settler.settle(broken, 1)["m"]
    assert settled.policy.serve == "all" and settled.versions[1].problem


def test_a_triton_repository_serves_as_it_is(scan):
    config = 'name: "m"\nplatform: "tensorflow_savedmodel"\ninput [ { name: "x" dims: [ 3 ] } ]'
    files = {"a/1/model.savedmodel/saved_model.pb": SAVED_MODEL, "b/2/model.graphdef": GRAPH}
    tags = scan(files | {"a/config.pbtxt": config, "b/config.pbtxt": config})
    assert layout(tags) == {"a": {1: ["saved_model.pb"]}, "b": {2: ["model.graphdef"]}}


def warnings_of(found):
    return " ".join(text for source in found.versions.values() for text in source.warnings)


def test_archives_and_foreign_files_count_only_where_there_is_no_other_model(scan):
    files = ["pets.zip", "pets/m.h5", "pets/photos.tar.gz", "torch/net.pkl", "new.tar.gz", "new.yaml"]
    tags = scan({name: HDF5 if name.endswith(".h5") else "" for name in files})
    assert layout(tags) == {"new": {1: ["new.tar.gz"]}, "pets": {1: ["m.h5"]}, "torch": {1: ["net.pkl"]}}
    assert "photos.tar.gz is not served" in warnings_of(tags["pets"]) and not warnings_of(tags["torch"])


def test_a_folder_that_is_not_quite_a_version_is_named(scan):
    tags = scan({"a/1/m.h5": HDF5, "a/v2/m.h5": HDF5, "a/2024-photos/x.jpg": "", "b/final/m.h5": HDF5})
    assert list(tags["a"].versions) == [1] and warnings_of(tags["a"]).count("is not served") == 1
    assert "'v2'" in warnings_of(tags["a"]) and "'final'" in tags["b"].versions[1].problem


@pytest.mark.parametrize("name", ["a.yaml", "a/a.yaml", "a/1/model.yaml"])
def test_settings_in_a_place_where_they_do_nothing_are_named(scan, name):
    said = warnings_of(scan({"a/1/m.h5": HDF5, "b.h5": HDF5, name: "versions: all"})["a"])
    assert "a.yaml is not read" in said or "`versions` has no effect" in said


@pytest.mark.parametrize(
    ("policy", "serve"),
    [
        ("version_policy: { specific: { versions: [1, 3] } }", [1, 3]),
        ("version_policy { specific { versions: 1 versions: 3 } }  # not { all", [1, 3]),
        ("version_policy { latest { num_versions: 2 } }", "latest 2"),
        ("version_policy: { all { }}", "all"),
        ("", "latest"),
    ],
)
def test_a_triton_config_gives_its_version_policy_and_labels(scan, policy, serve):
    config = (
        f'\ufeffname: "a"\r\n{policy}\r\noutput [{{ name: "all", dims: [2], label_filename: "fruit.txt" }}]'
    )
    found = scan({"a/1/m.h5": HDF5, "a/config.pbtxt": config, "a/fruit.txt": "x\ny"})["a"]
    assert (found.policy.serve, layout({"a": found}), warnings_of(found)) == (
        serve,
        {"a": {1: ["beside/fruit.txt", "m.h5"]}},
        "",
    )
    assert scan({"a/model.yaml": "versions: {labels: {old: 1}}"})["a"].policy.serve == serve
    assert scan({"a/model.yaml": "versions: [7]"})["a"].policy.serve == [7]


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ("max_batch_size: 8 dynamic_batching { }", "not: dynamic_batching, max_batch_size"),
        ("input [ {", "is damaged"),
        ('output { label_filename: "gone.txt" }', "'gone.txt', which is not beside it"),
    ],
)
def test_what_is_not_read_of_a_triton_config_is_named(scan, config, said):
    assert said in warnings_of(scan({"a/1/m.h5": HDF5, "a/config.pbtxt": config})["a"])


def test_an_empty_settings_file_is_a_failed_save_if_it_was_filled_or_may_hold_a_version_back(tmp_path):
    for name in ("one/1/m.h5", "two/1/m.h5", "two/2/m.h5", "one/model.yaml", "two/model.yaml"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(HDF5 if name.endswith(".h5") else b"")
    scanner, refused = Scanner(open_store(str(tmp_path))), []
    for text in ("", "gpu: 0", ""):
        (tmp_path / "one/model.yaml").write_text(text)
        refused.append(
            [tag for tag, each in scanner.scan().items() if "is empty" in str(each.versions[1].problem)]
        )
    assert refused == [["two"], ["two"], ["one", "two"]]
