"""What the functions of Keras, OpenCV, Pillow, NumPy and torchvision do to images.

A function that is not listed here counts as a step that no setting stands for.
"""

import ast
import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial, reduce
from typing import Any

from deployments.prepare.presets import PRESETS
from deployments.sources.code.cells import Place
from deployments.sources.code.operators import LONGEST_PATH, arithmetic, indexed
from deployments.sources.code.values import (
    UNKNOWN,
    Call,
    Items,
    Name,
    Object,
    Pixels,
    Value,
    item_of,
    join_all,
    numbers,
)

Rule = Callable[[Call], Value]

_RULES: list[tuple[re.Pattern[str], Rule]] = []
_FILTERS = {"linear": "bilinear", "cubic": "bicubic", "lanczos4": "lanczos", "antialias": "lanczos"}
_AUGMENTS = r"Random(?!Crop|Resized)\w+|ColorJitter|Gaussian(Noise|Blur)|To(PIL)?Image|Input(Layer)?"


def rule(pattern: str) -> Callable[[Rule], Rule]:
    """Registers a rule for the names that end in `pattern`. Methods of images are named `.method`."""

    def register(function: Rule) -> Rule:
        _RULES.append((re.compile(rf"(?:^|\.)(?:{pattern})$"), function))
        return function

    return register


@lru_cache(maxsize=4096)
def rule_for(name: str) -> Rule:
    return next((function for pattern, function in _RULES if pattern.search(name)), _unlisted)


def _unlisted(call: Call) -> Value:
    if any(each.are_images for each in call.images(call.first)):
        return _step(call)
    return Name(f"{call.name}()")


for _pattern, _op in (
    ("(true_)?divide|div_?", ast.Div),
    ("multiply|mul_?", ast.Mult),
    ("subtract|sub_?", ast.Sub),
):
    rule(_pattern)(partial(arithmetic, op=_op))


def _word(value: Value) -> str:
    """Returns an option's own word, as `area` for both "area" and `cv2.INTER_AREA`."""
    if isinstance(value, Name):
        return re.sub(r"^(inter|color|imread)_|_neighbor$", "", value.dotted.rpartition(".")[2].lower())
    return str(value).lower() if isinstance(value, str | float) else "?"


def _size(value: Value) -> tuple[int, int] | None:
    sides = value[:2] if isinstance(value, tuple) else ()
    if len(sides) == 2 and all(isinstance(side, int | float) and 0 < side < 1e6 for side in sides):
        return int(sides[0]), int(sides[1])
    return None


def _resized(pixels: Pixels, at: Place, size: Value, library: str, method: Value) -> Pixels:
    if pixels.size and pixels.size == _size(size):
        return pixels
    name = library + _FILTERS.get(_word(method), _word(method))
    return pixels.changed(
        "resize", at, size=_size(size), filter=name, is_float=pixels.is_float or library == "tf-"
    )


def _decoded(call: Call, color: str | None, **more: Any) -> Pixels:
    return Pixels(is_decoded=True, color=color, places={"read": call.at}, **more)


def _with(call: Call, *arguments: Value) -> Call:
    return replace(call, arguments=list(arguments))


def _one(pixels: Pixels) -> Value:
    return frozenset([pixels])


# Reading


@rule(r"cv2\.(imread|imdecode)")
def _opencv_read(call: Call) -> Value:
    flag = _word(call.get(1, "flags", default="color"))
    colors = {"0.0": "gray", "grayscale": "gray", "1.0": "bgr", "color": "bgr"}
    return _one(_decoded(call, colors.get(flag, "bgr?")))


@rule(r"VideoCapture\(\)\.read")
def _frame(call: Call) -> Value:
    return UNKNOWN, _one(_decoded(call, "bgr"))


@rule(r"Image\.open|imageio(\.v\d)?\.imread|(skimage\.io|misc|ndimage)\.imread|decode_(jpeg|png|image|bmp)")
def _read(call: Call) -> Value:
    if call.named.keys() & {"as_gray", "as_grey", "flatten", "dtype"}:  # these give floats
        return UNKNOWN
    # Their channels are the file's, so they may be for a grey model too.
    return _one(_decoded(call, "gray" if call.get(1, "channels") == 1 else "rgb?"))


@rule(r"tfds\.load|tensorflow_datasets\.load")
def _catalogue(call: Call) -> Value:
    return _one(_decoded(call, "rgb?"))


@rule(r"(mnist|fashion_mnist|cifar10|cifar100)\.load_data")
def _built_in(call: Call) -> Value:
    color, side = ("rgb", 32) if "cifar" in call.name else ("gray", 28)
    return ((_one(_decoded(call, color, size=(side, side))), UNKNOWN),) * 2


def _keras_read(call: Call, size: Value, library: str, usual: str, dataset: Value = None) -> Pixels:
    mode = "grayscale" if call.get(None, "grayscale") is True else call.get(None, "color_mode", default="rgb")
    has_own_order = (
        call.named.keys() & {"classes", "class_names", "labels"} and call.get(None, "labels") != "inferred"
    )
    pixels = _decoded(
        call,
        {"rgb": "rgb", "grayscale": "gray"}.get(_word(mode)),
        dataset=dataset if isinstance(dataset, str) and not has_own_order else None,
        crop_fraction=1 if call.get(None, "crop_to_aspect_ratio", "keep_aspect_ratio") is True else None,
    )
    method = call.get(None, "interpolation", default=usual)
    return _resized(pixels, call.at, size, library, method) if size else pixels


@rule("load_img")
def _load_img(call: Call) -> Value:
    return _one(_keras_read(call, call.get(None, "target_size"), "", "nearest"))


@rule("image_dataset_from_directory")
def _keras_dataset(call: Call) -> Value:
    size = call.get(None, "image_size", default=(256, 256))
    return _one(_keras_read(call, size, "tf-", "bilinear", call.get(0, "directory")))


@rule("ImageDataGenerator")
def _generator(made: Call) -> Value:
    def standardize(call: Call, images: Value) -> Value:
        if function := made.get(None, "preprocessing_function"):
            images = call.apply(function, images)
        if factor := made.get(None, "rescale"):
            images = arithmetic(
                replace(call, at=made.place_of("rescale"), arguments=[images, factor]), ast.Mult
            )
        for name, value in made.named.items():
            if re.match(r"featurewise|samplewise|zca_w|\*\*", name) and value is not False:
                images = _step(replace(call, at=made.place_of(name), arguments=[images]))
        return _step(_with(made, images)) if made.arguments else images

    def from_files(call: Call) -> Value:
        is_folder = call.name.endswith("directory")
        size = call.get(1 if is_folder else None, "target_size", default=(256, 256))
        folder = call.get(0, "directory") if is_folder else None
        return standardize(call, _one(_keras_read(call, size, "", "nearest", folder)))

    def flow(call: Call) -> Value:
        return standardize(call, call.first)

    files = dict.fromkeys(("flow_from_directory", "flow_from_dataframe"), from_files)
    return Object(files | {"flow": flow, "standardize": flow, "fit": _nothing})


@rule(r"torchvision\.datasets(\.\w+)+")
def _torch_dataset(call: Call) -> Value:
    is_folder = call.name.endswith("ImageFolder")
    folder = call.get(0, "root") if is_folder else None
    color = "gray" if "MNIST" in call.name else "rgb"
    images = _one(_decoded(call, color, dataset=folder if isinstance(folder, str) else None))
    if "loader" in call.named:
        return _step(_with(call, images))
    transform = call.get(1 if is_folder else 2, "transform")
    return call.images(call.apply(transform, images) if transform else images)


# Scaling


def _normalized(call: Call, mean: Value, std: Value) -> Value:
    centred = arithmetic(_with(call, call.first, mean), ast.Sub)
    return arithmetic(_with(call, centred, std), ast.Div)


@rule("preprocess_input")
def _preprocess_input(call: Call) -> Value:
    family = call.name.rpartition(".")[0].rpartition(".")[2]
    preset = PRESETS.get(
        _word(call.get(None, "mode", default="caffe")) if family == "imagenet_utils" else family
    )
    if preset is None or ".applications." not in call.name:
        return _step(call)
    images = call.each(lambda each: each.swapped(call.at) if "color" in preset else each)
    mean, std = {"0..255": (0, 1), "0..1": (0, 255), "-1..1": (127.5, 127.5)}[preset["scale"]]
    images = _normalized(_with(call, images), mean, std)
    return _normalized(_with(call, images), preset.get("mean", 0), preset.get("std", 1))


@rule("convert_image_dtype|to_tensor|img_as_float(32|64)?")
def _to_fractions(call: Call) -> Value:
    """These divide integers by 255, and leave floats as they are."""
    are_bytes = all(each.is_decoded and not each.is_float for each in call.images(call.first))
    if "int" in _word(call.get(1, "dtype")) or not are_bytes:
        return _step(call)
    return _normalized(call, 0, 255)


@rule(
    "astype|cast|img_to_array|double|float(16|32|64)?"
    "|(as(any|contiguous)?)?array|(Float)?[tT]ensor|convert_to_tensor"
)
def _converted(call: Call) -> Value:
    keeps_type = re.search(r"\.(as\w*|)array$|\.tensor$", call.name)
    kind = _word(call.get(1, "dtype", default="" if keeps_type else "float"))
    if not kind or numbers(call.first):
        return call.first
    if "int" in kind:
        return call.each(lambda each: each.after_step(call.at) if abs(each.gain[0]) < 0.5 else each)
    return call.each(lambda each: replace(each, is_float=True))


@rule("bitwise_not|invert")
def _inverted(call: Call) -> Value:
    return arithmetic(_with(call, 255, call.first), ast.Sub)


@rule("blobFromImages?")
def _blob(call: Call) -> Value:
    images = call.each(lambda each: _resized(each, call.at, call.get(2, "size"), "opencv-", "linear"))
    if call.get(4, "swapRB"):
        images = frozenset(each.swapped(call.at) for each in images)
    centred = _normalized(_with(call, images), call.get(3, "mean", default=0), 1)
    return arithmetic(_with(call, centred, call.get(1, "scalefactor", default=1)), ast.Mult)


# Colours and sizes


@rule("cvtColor")
def _opencv_color(call: Call) -> Value:
    code = _word(call.get(1, "code"))
    if code.endswith("2gray"):
        return _gray(call)
    if code in ("bgr2rgb", "rgb2bgr"):
        return call.each(lambda each: each.swapped(call.at, code[-3:]))
    return _step(call)


@rule("rgb_to_grayscale|grayscale")
def _gray(call: Call) -> Value:
    return call.each(lambda each: replace(each, color="gray"))


@rule("convert")
def _pillow_color(call: Call) -> Value:
    mode = _word(call.get(1, "mode"))
    if mode == "rgb":
        return call.each(lambda each: replace(each, color=each.color and each.color.replace("rgb?", "rgb")))
    return _gray(call) if mode == "l" else _unlisted(call)


@rule("mean|std")
def _statistic(call: Call) -> Value:
    return _gray(call) if call.name.endswith("mean") and call.get(1, "axis") in (-1, 3) else _step(call)


@rule(r"(cv2|image|Image\.Image)\.resize|^\.resize")
def _resize(call: Call) -> Value:
    if "cv2." in call.name:
        library, method = "opencv-", call.get(None, "interpolation", default="linear")
    elif "image." in call.name:
        library, method = "tf-", call.get(2, "method", default="bilinear")
        method = f"{_word(method)}-antialias" if call.get(None, "antialias") else method
    else:
        library, method = "", call.get(2, "resample", default="bicubic")
    return call.each(lambda each: _resized(each, call.at, call.get(1, "dsize", "size"), library, method))


@rule(
    r"imutils\.resize|resize_with_(crop_or_)?pad|(random|central)_crop"
    r"|crop|pad|copyMakeBorder|ImageOps\.fit|imresize"
)
def _reframed(call: Call) -> Value:
    return call.each(lambda each: replace(each, size=None, filter=None))


# Layers and transforms, which are made first and called later


def _layer(pattern: str, effect: Callable[[Call, Call], Value]) -> None:
    rule(pattern)(
        lambda made: lambda call: effect(made, replace(call, at=made.at, arguments=[call.first], named={}))
    )


def _rescaling(made: Call, call: Call) -> Value:
    scaled = arithmetic(_with(call, call.first, made.get(0, "scale")), ast.Mult)
    return arithmetic(_with(call, scaled, made.get(1, "offset", default=0)), ast.Add)


def _torch_resize(made: Call, call: Call) -> Value:
    size = made.get(0, "size")
    # One number is the length of the short side.
    size, fraction = ((size, size), 1) if isinstance(size, float) else (size, None)
    method = made.get(1, "interpolation", default="bilinear")
    return call.each(lambda each: replace(_resized(each, made.at, size, "", method), crop_fraction=fraction))


def _centre_crop(made: Call, call: Call) -> Value:
    size = _size(made.get(0, "size")) or _size((made.get(0, "size"),) * 2)

    def cropped(pixels: Pixels) -> Pixels:
        if size and pixels.size and pixels.crop_fraction and size <= pixels.size:
            return replace(pixels, size=size, crop_fraction=size[0] / pixels.size[0])
        return replace(pixels, size=size, filter=None)

    return call.each(cropped)


def _resizing(made: Call, call: Call) -> Value:
    size = made.get(0, "height"), made.get(1, "width")
    method = made.get(2, "interpolation", default="bilinear")
    return call.each(lambda each: _resized(each, made.at, size, "tf-", method))


_layer("Rescaling", _rescaling)
_layer("Resizing", _resizing)
_layer(r"(transforms|v2)\.ToTensor", lambda made, call: _to_fractions(_with(call, _transposed(call))))
_layer("ToDtype", lambda made, call: _to_fractions(call) if made.get(1, "scale") is True else _step(call))
_layer(
    r"(transforms|v2)\.Normalize",
    lambda made, call: _normalized(call, made.get(0, "mean"), made.get(1, "std")),
)
_layer(r"(transforms|v2)\.Resize", _torch_resize)
_layer(r"(transforms|v2)\.CenterCrop", _centre_crop)
_layer(r"(transforms|v2)\.Lambda", lambda made, call: call.apply(made.get(0), call.first))
_layer(
    "Grayscale",
    lambda made, call: _gray(call) if made.get(0, "num_output_channels") in (None, 1) else _step(call),
)
_layer("Random(Resized)?Crop|Pad", lambda made, call: _reframed(call))
_layer(_AUGMENTS, lambda made, call: call.first)


@rule("Sequential|Compose")
def _chain(made: Call) -> Value:
    parts = made.get(0, "layers", "transforms")
    if not (
        isinstance(parts, tuple) and parts and (made.name.endswith("Compose") or all(map(callable, parts)))
    ):
        return Name(f"{made.name}()")  # a model
    return lambda call: reduce(lambda images, part: call.apply(part, images), parts, call.first)


# Whatever only holds or moves images


@rule(
    r"reshape|view|expand_dims|(un)?squeeze_?|flatten|ravel|copy|deepcopy|clone|contiguous|ensure_shape"
    r"|list|tuple|sorted|iter|tqdm|keys|tolist|(to_|from_)?numpy|to|cuda|cpu|detach|Variable|fromarray"
    r"|shuffle|(un)?batch|cache|prefetch|repeat|take|skip|filter|with_options|as_numpy_iterator|Subset"
    r"|exif_transpose|flip(lr|ud|_left_right|_up_down)|rot90|rotate|warpAffine|clip(_by_value)?"
    r"|(stateless_)?random_(flip\w+|brightness|contrast|hue|saturation)|Path|str|open"
)
def _same(call: Call) -> Value:
    if call.name.endswith("shuffle") and "sklearn" in call.name and len(call.arguments) > 1:
        return tuple(call.arguments)
    return call.first


@rule("transpose|permute|moveaxis|rollaxis|swapaxes")
def _transposed(call: Call) -> Value:
    return call.each(lambda each: replace(each, is_transposed=True))


@rule("flip")
def _flip(call: Call) -> Value:
    return indexed(call, ["::-1"]) if "cv2" in call.name or call.get(1, "axis") in (0, 1) else _step(call)


@rule("concatenate|concat|cat|[v]?stack|ConcatDataset|numpy.append")
def _stacked(call: Call) -> Value:
    parts = (
        call.first if isinstance(call.first, tuple) else call.arguments[: 1 + call.name.endswith("append")]
    )
    return Items(join_all(map(call.images, parts)))


@rule("zeros|empty|ndarray|(zeros|empty)_like")
def _blank(call: Call) -> Value:
    return ()


@rule("train_test_split")
def _split(call: Call) -> Value:
    return tuple(each for each in call.arguments for _ in range(2))


@rule("DataLoader")
def _loader(call: Call) -> Value:
    return call.images(call.first)


@rule("random_split")
def _parts(call: Call) -> Value:
    return Items(call.first)


@rule("zip|TensorDataset|from_tensor_slices")
def _zipped(call: Call) -> Value:
    parts = call.first if len(call.arguments) == 1 and isinstance(call.first, tuple) else call.arguments
    return Items(tuple(map(item_of, parts)))


@rule("enumerate")
def _enumerated(call: Call) -> Value:
    return Items((UNKNOWN, item_of(call.first)))


@rule("next")
def _next(call: Call) -> Value:
    return item_of(call.first)


@rule("map|apply")
def _mapped(call: Call) -> Value:
    function, items = call.first, call.get(1, "map_func", "func")
    function, item = (function, item_of(items)) if call.name == "map" else (items, item_of(function))
    return Items(call.apply(function, *(item if isinstance(item, tuple) else [item])))


@rule("dict")
def _dict(call: Call) -> Value:
    return UNKNOWN if call.arguments else call.named


@rule(r"path\.join")
def _joined_path(call: Call) -> Value:
    if all(isinstance(each, str) for each in call.arguments) and sum(map(len, call.arguments)) < LONGEST_PATH:
        return "/".join(call.arguments)
    return UNKNOWN


@rule("len|range|int|print|min|max|argmax|shape|size|cardinality")
def _nothing(call: Call) -> Value:
    return UNKNOWN


@rule(
    r"cv2\.(?!Video|Cascade|dnn)\w+|normalize|per_image_standardization|(fit_)?transform|equalize\w*"
    r"|skimage\.(transform|color)\.\w+"
)
def _step(call: Call) -> Value:
    return call.each(lambda each: each.after_step(call.at))
