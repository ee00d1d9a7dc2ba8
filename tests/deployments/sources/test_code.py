"""What the author's code is found to say. The expected values are what running that code would give."""

import json

import pytest

from deployments.contract.findings import agreed, said
from deployments.sources.code.findings import find
from serve_app import offline
from tests.support import models
from tests.support.training_code import GENERATOR, OPENCV, TORCH, notebook, script

PLAIN, FRACTIONS, CENTRED = ({"scale": each} for each in ("0..255", "0..1", "-1..1"))
MNIST = "(x, y), _ = keras.datasets.mnist.load_data()\n"
FOLDER = "x = keras.utils.image_dataset_from_directory('d')\n"
FIT = "\nmodel.fit(x, y, epochs=1)\n"


def found(code="", model="model", **files):
    files = {name.replace("_", "."): text for name, text in files.items()} | {"train.py": code}
    return find([(name, text.encode()) for name, text in files.items()], [model])


@pytest.mark.parametrize(
    ("code", "scale"),
    [
        (MNIST, PLAIN),
        (MNIST + "x = x.reshape(-1, 784).astype('float32')\nx /= 255", FRACTIONS),
        (MNIST + "x = (x - 127.5) / 127.5", CENTRED),
        (MNIST + "x = 1 - x / 255", FRACTIONS | {"invert": True}),
        (MNIST + "top = 255.\nx = np.divide(x, top) - .5", FRACTIONS | {"mean": [0.5], "std": [1]}),
        (MNIST + "# x = x / 255\ny = y / 255\nplt.imshow(x[0] / 255)", PLAIN),
        (MNIST + "scaled = False\nif scaled:\n    x = x / 255", PLAIN),
        (MNIST + "def unused(x):\n    return x / 255", PLAIN),
        (MNIST + "from sklearn.svm import SVC\nSVC().fit(x / 255, y)", PLAIN),
        ("x = pd.read_csv('a').values / 255", FRACTIONS),
        ("x = ImageDataGenerator(**dict(rescale=1 / 255)).flow(pickle.load(f), y)", FRACTIONS),
        (FOLDER + "other = x.map(lambda a, b: (a / 255, b))", PLAIN),
        (FOLDER + "x = x.map(lambda a, b: (keras.layers.Rescaling(1 / 255)(a), b)).cache()", FRACTIONS),
        (FOLDER + "x = x.map(lambda a, b: (keras.applications.xception.preprocess_input(a), b))", CENTRED),
        (FOLDER + "x = x.map(lambda a, b: (keras.applications.efficientnet.preprocess_input(a), b))", PLAIN),
        (
            FOLDER + "model = keras.Sequential([keras.layers.Rescaling(1 / 255), keras.layers.Dense(2)])",
            PLAIN,
        ),
        (
            "x = paths().map(lambda p: tf.image.convert_image_dtype(tf.io.decode_png(p), tf.float32))",
            FRACTIONS,
        ),
        ("def rows():\n    while True:\n        yield cv2.imread(a), cv2.imread(b) / 255\nx = rows()", PLAIN),
        # What a stored array holds does not show, and the masks say nothing of it.
        ("x = np.load('x.npy')", {}),
        ("x = np.load('x.npy') * 2 - 1", {}),
        ("x = zip(np.load('x.npy'), np.load('masks.npy') / 255)", {}),
    ],
)
def test_the_scale_is_that_of_what_reaches_training(code, scale):
    findings = found(script(code + FIT))
    assert said(findings, "scale", "training") == [scale] and not said(findings, "step", "training")


@pytest.mark.parametrize(
    "code",
    [
        MNIST + "x = keras.utils.normalize(x)",
        MNIST + "x = (x - x.mean()) / x.std()",
        MNIST + "x = x / 255 / 255",
        MNIST + "x = x > 127",
        "x = np.load(f); x = (x - np.mean(x)) / 255",
        "import skimage; x = skimage.transform.resize(plt.imread(p), s) / 255",
        "x = datasets.ImageFolder('d', loader=cv2.imread)",
        "x, rest = random_split(datasets.ImageFolder('d'), sizes); x.dataset.transform = normalizing",
        "t = transforms.Compose([transforms.ToTensor()]); t.transforms.append(n); x = datasets.MNIST(transform=t)",
        "maker = ImageDataGenerator(); maker.rescale = 1 / 255; x = maker.flow_from_directory('d')",
        MNIST + "from elsewhere import prepare\nx = prepare(x)",
        "x = np.array([cv2.equalizeHist(each) for each in pickle.load(f)]) / 255",
        "x = cv2.cvtColor(cv2.imread(p), cv2.COLOR_BGR2YUV)",
        "x = ImageDataGenerator(samplewise_center=True).flow_from_directory('d')",
        "x = tf.image.convert_image_dtype(tf.image.resize(tf.io.decode_png(p), s), tf.float32)",
    ],
)
def test_what_no_setting_stands_for_is_a_step(code):
    assert said(found(script(code + FIT)), "step", "training")


@pytest.mark.parametrize(
    "code",
    [
        MNIST + "if args.scaled:\n    x = x / 255",
        MNIST + "x = x.astype(float)\nfor image in x:\n    image /= 255",
        MNIST + "def scale(images):\n    images /= 255\nscale(x)",
        MNIST + "for at in range(len(x)):\n    x[at] = x[at] / 255",
        MNIST + "try:\n    x = x / 255\nexcept ValueError:\n    pass\nmodel.predict(Image.open(p))",
    ],
)
def test_code_that_may_do_either_shows_both_sides(code):
    scales = said(found(script(code + FIT)), "scale", "training", "application", "other")
    assert PLAIN in scales and FRACTIONS in scales


@pytest.mark.parametrize(
    ("code", "color", "filter"),
    [
        ("x = cv2.resize(cv2.imread(p), (8, 8))", "bgr", "opencv-bilinear"),
        ("x = cv2.resize(cv2.imread(p), s, interpolation=cv2.INTER_AREA)[:, :, ::-1]", "rgb", "opencv-area"),
        ("x = cv2.cvtColor(cv2.imread(p), cv2.COLOR_BGR2RGB)", "rgb", None),
        ("x = cv2.imread(p); plt.imshow(cv2.cvtColor(x, cv2.COLOR_BGR2RGB)); x = x[:, ::-1]", "bgr", None),
        ("x = np.array(Image.fromarray(cv2.imread(p), 'RGB').resize((8, 8)))", "bgr", "bicubic"),
        ("x = cv2.imread(p, 0)", None, None),
        ("x = cv2.imread(p).transpose(2, 0, 1)[::-1]", None, None),
        ("x = torch.from_numpy(cv2.imread(p)).permute(2, 0, 1)[[2, 1, 0], :, :]", "rgb", None),
        ("x = cv2.cvtColor(np.array(Image.open(p)), cv2.COLOR_BGR2RGB)", "bgr", None),
        ("x = np.load(p)[..., ::-1]", None, None),
        (FOLDER, "rgb", "tf-bilinear"),
        (
            "x = keras.applications.vgg16.preprocess_input(keras.utils.load_img(p, target_size=s))",
            "bgr",
            "nearest",
        ),
    ],
)
def test_the_colour_order_and_the_filter(code, color, filter):
    findings = found(script(code + FIT))
    assert (agreed(findings, "color").get("color"), agreed(findings, "resize").get("filter")) == (
        color,
        filter,
    )


@pytest.mark.parametrize(
    "code",
    [
        "from PIL import ImageOps\nmodel.predict(ImageOps.fit(Image.open(p), size))",
        "with tf.GradientTape() as tape:\n    heat_map = grad_model(cv2.imread(p))",
    ],
)
def test_an_application_is_not_taken_for_training(code):
    assert {each.role for each in found(script(code)) if each.topic == "scale"} == {"application"}


def test_scaling_in_place_in_another_file_is_a_doubt():
    code = script(f"from utils import scale\n{MNIST}scale(x){FIT}")
    assert said(found(code, utils_py="def scale(x):\n    x /= 255"), "scale", "other") == [FRACTIONS]


def test_a_loop_in_pytorch_with_a_dataset_of_its_own():
    findings = found(TORCH)
    assert [agreed(findings, each) for each in ("scale", "resize", "activation")] == [
        {"scale": "0..1", "mean": [0.1, 0.2, 0.3], "std": [0.5] * 3},
        {"filter": "bilinear", "resize": "crop", "crop_fraction": 0.8},
        {"activation": "softmax"},
    ]


def test_pixels_are_followed_through_imports_and_stored_arrays():
    findings = found(
        "import numpy as np\nx = np.load('out/x.npy')" + FIT,
        utils_py="import cv2\ndef read(p):\n    return cv2.imread(p) / 255",
        zprepare_py="import numpy\nfrom utils import read\nnumpy.save('x', [read(p) for p in paths])",
    )
    (scale,) = (each for each in findings if (each.topic, each.role) == ("scale", "training"))
    assert (scale.settings, scale.place, scale.expression) == (
        FRACTIONS,
        "utils.py, line 3",
        "cv2.imread(p) / 255",
    )
    assert agreed(findings, "color") == {"color": "bgr"}


def test_a_script_that_trains_another_model_is_left_out_only_if_one_trains_this():
    code, other = (
        script(MNIST + FIT + "model.save('a.h5')"),
        script(MNIST + "x = x / 255" + FIT + "model.save('b.h5')"),
    )
    assert said(found(code, "b", other_py=other), "scale", "training") == [FRACTIONS]
    assert len(said(found(code, "renamed", other_py=other), "scale", "training")) == 2


@pytest.mark.parametrize(
    ("code", "printed", "role", "names"),
    [
        ("print(train.class_indices)", "Found 9 images.\n{'dog': 1, 'cat': 0}", "training", ["cat", "dog"]),
        ("names = train.class_names\nnames", "['a b',\n \"it's\"]", "training", ["a b", "it's"]),
        ("print(f'Classes: {encoder.classes_}')", "Classes: ['a' 'b']", "training", ["a", "b"]),
        (
            "classes = ['b', 'a']\nprint(config.classes)\ntrain.class_names\npass",
            "['a', 'b']",
            "other",
            ["b", "a"],
        ),
        ("classes = ['b', 'a']\nprint(classes)", "['b', 'a']", "other", ["b", "a"]),
    ],
)
def test_names_count_only_if_a_notebook_printed_them_from_the_dataset(code, printed, role, names):
    findings = found(a_ipynb=notebook(GENERATOR.replace("print", "id"), (code, printed)))
    listed = [(each.role, each.settings["labels"]) for each in findings if "labels" in each.settings]
    assert listed == [(role, names)]


def test_an_old_notebook_with_magics_python_2_and_pictures():
    cells = [
        "%matplotlib inline\n!pip install \\\n  scale",
        "pip install y",
        script(MNIST),
        "print 'a'\n%time x = x / 255.",
        FIT,
    ]
    outputs = [{"png": "A" * 3_000_000}]
    old = {
        "worksheets": [
            {"cells": [{"cell_type": "code", "input": each, "outputs": outputs} for each in cells]}
        ]
    }
    (scale,) = found(a_ipynb=json.dumps(old))
    assert (scale.settings, scale.place) == (FRACTIONS, "a.ipynb, cell 4, line 2")


@pytest.mark.parametrize(
    "broken",
    ["{", "[]", "\0", notebook(script(MNIST), "x = (x / 255", FIT), "(" * 10**5, "a" + ".a" * 10**5 + ")"],
    ids=range(6),
)
def test_a_file_that_can_t_be_parsed_is_passed_over(broken):
    assert said(found(OPENCV, a_ipynb=broken, b_py=broken), "scale", "training") == [CENTRED]


@pytest.mark.parametrize(
    "first",
    [
        "def f0(x): return x\n"
        + "".join(f"def f{n + 1}(x): return [f{n}(x) for _ in x], {f'f{n}(x), ' * 9}\n" for n in range(11))
        + "f11(0)",
        "t = transforms.ToTensor()\n" + "t = transforms.Compose([t, t])\n" * 60 + "t(0)",
    ],
    ids=["calls", "transforms"],
)
def test_code_that_would_take_for_ever_gives_nothing(first):
    assert said(found(script(first + "\n" + MNIST + FIT)), "scale", "training") == [{}]


def test_no_text_of_the_code_is_shown_and_none_is_run(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\nx = fetch('https://me:SECRET@host', key=b'SECRET', f=f'SECRET{{a}}') / 255"
    (scale,) = found(code + FIT)
    assert scale.expression == "fetch(..., key=..., f=...) / 255" and not (tmp_path / "ran").exists()


@pytest.fixture
def folder(tmp_path):
    models.write(tmp_path / "model.keras", "PK")
    return tmp_path


def test_a_revision_changes_only_with_the_findings_that_the_settings_leave_open(folder):
    def revision(*cells):
        models.write(folder / "notebooks/a.ipynb", notebook(*cells))
        return offline.find_source(str(folder)).revision

    assert (
        revision(GENERATOR)
        == revision("print(1)", f"\n\n{GENERATOR}")
        != revision(GENERATOR.replace("255", "128"))
    )
    models.write(folder / "model.yaml", "image: {scale: 0..1}\nmodule: hooks.py")
    models.write(folder / "hooks.py", "")
    (folder / "b.ipynb").write_text("{}")
    assert revision(GENERATOR) == revision(GENERATOR.replace("255", "128"))
    assert sorted(offline.find_source(str(folder)).files) == ["extra/module/hooks.py", "model/model.keras"]


def test_a_dataset_s_folders_name_the_classes_unless_the_code_orders_them(folder):
    def names(code):
        models.write(folder / "train.py", code)
        return agreed(offline.find_source(str(folder)).hints.findings, "labels").get("labels")

    for name in ("dog", "Cat", "ant"):
        (folder / "data/train" / name).mkdir(parents=True)
    assert names(GENERATOR) == ["Cat", "ant", "dog"]
    assert not names(GENERATOR.replace("target_size", "classes=order, target_size"))
    assert not names(GENERATOR.replace("data/train", f"../{folder.name}/data/train"))


def test_too_many_files_are_not_read_in_part_and_a_version_has_only_its_own_code(folder):
    models.write(folder / "train.py", GENERATOR)
    for number in range(200):
        models.write(folder / f"src/{number}.py", "")
    (finding,) = offline.find_source(str(folder)).hints.findings
    assert not finding.settings and "over 200 files" in finding.expression
    models.write(folder / "1/model.keras", "PK")
    assert not offline.find_source(str(folder)).hints.findings


def test_code_beside_a_single_file_counts_unless_it_may_be_another_model_s(tmp_path):
    def has_findings():
        found = [
            offline.scan(str(tmp_path))["pets"].versions[1],
            offline.find_source(str(tmp_path / "pets.h5")),
        ]
        assert found[0].revision == found[1].revision
        return bool(found[0].hints.findings)

    for name, text in {"pets.h5": "", "train.py": GENERATOR, "data/a.jpg": ""}.items():
        models.write(tmp_path / name, text)
    assert has_findings()
    models.write(tmp_path / "cars/model.h5", "")
    assert not has_findings()
    (tmp_path / "train.py").rename(tmp_path / "pets_train.py")
    assert has_findings()
