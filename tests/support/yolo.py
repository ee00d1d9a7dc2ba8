"""Detectors that need no training, laid out and described as YOLO's exports are. They find what is red."""

import base64
import io
import json
import zipfile

import numpy as np
import onnx
import onnx.parser
import tensorflow as tf
import yaml
from PIL import Image, ImageDraw

from tests.support import models
from tests.support.images import opened

SIDE, NAMES = 64, ["leaf", "berry", "no"]
_BOXES = {"yolov8": 84, "yolov5": 3 * 84, "end2end": 300}
_PLACES = np.arange(SIDE, dtype=np.float32)[:, None] + 0.5
_RED = np.float32([1, -1, 0])
# The first of two prototypes is above 0 where a cell of 2x2 pixels is mostly red.
_PROTOTYPES = np.broadcast_to(np.float32([_RED / 4, _RED * 0])[..., None, None], (2, 3, 2, 2))
_ONNX = """<ir_version: 8, opset_import: ["" : 17]>
net (float[1,3,64,64] images) => (%s) {
  redness = Conv(images, red)
  found = Relu(redness)
  columns = ReduceMax<axes=[1,2], keepdims=0>(found)
  rows = ReduceMax<axes=[1,3], keepdims=0>(found)
  w = MatMul(columns, ones)
  h = MatMul(rows, ones)
  xs = MatMul(columns, places)
  ys = MatMul(rows, places)
  wide = Max(w, tiny)
  high = Max(h, tiny)
  x = Div(xs, wide)
  y = Div(ys, high)
  sure = ReduceMax<axes=[1]>(rows)
  seen = Concat<axis=1>(x, y, w, h, sure)
  flat = Gemm(seen, mixing, empty)
  output0 = Reshape(flat, shape)
  output1 = Conv<strides=[2,2]>(images, prototypes, half)
}"""


def _table(layout, task, unit):
    """What turns (x, y, width, height, sureness) into the table, and the table with nothing in it."""
    x, y, w, h, sure = np.diag([1 / unit] * 4 + [1])
    is_corners = layout == "end2end" and task != "obb"
    box = [x - w / 2, y - h / 2, x + w / 2, y + h / 2] if is_corners else [x, y, w, h]
    chances = [0.1 * sure, 0.9 * sure, 0 * sure]
    scores = {"yolov8": chances, "yolov5": [sure, *chances], "end2end": [0.9 * sure, 0 * sure]}[layout]
    points = [x, y, 0.8 * sure, x + w / 2, y, 0.1 * sure]
    extras = {"detect": [], "segment": [sure, 0 * sure], "pose": points, "obb": [np.pi / 6 * sure]}[task]
    mixing = np.zeros((5, _BOXES[layout], len(box + scores + extras)), np.float32)
    mixing[:, 7] = np.transpose(box + scores + extras)
    empty = np.zeros_like(mixing[0])
    if layout == "end2end":
        empty[7, 5] = 1
    else:
        empty[8:, :4] = np.random.default_rng(0).uniform(8, 56, (len(empty) - 8, 4)) / [1, 1, 4, 4] / unit
    return (mixing.swapaxes(1, 2), empty.T) if layout == "yolov8" else (mixing, empty)


def write(folder, form, layout="yolov8", task="detect", settings=None, about=()):
    """`about` changes its metadata, and None leaves that out. Only ONNX gives pixels and not fractions."""
    mixing, empty = _table(layout, task, 1 if form == "onnx" else SIDE)
    if about is not None:
        usual = {"stride": 32, "task": task, "imgsz": [SIDE, SIDE], "names": dict(enumerate(NAMES))}
        about = usual | ({"kpt_shape": [2, 3]} if task == "pose" else {}) | dict(about)
    folder.mkdir(parents=True, exist_ok=True)
    write_model = {"onnx": _onnx, "tflite": _tflite, "saved": _saved}[form]
    write_model(folder, mixing.reshape(5, -1), empty, task == "segment", about)
    if settings:
        models.write(folder / "model.yaml", settings)
    return folder


def _onnx(folder, mixing, empty, has_masks, about):
    outputs = f"float{[1, *empty.shape]} output0" + ", float[1,2,32,32] output1" * has_masks
    model = onnx.parser.parse_model(_ONNX % outputs)
    numbers = {"red": _RED.reshape(1, 3, 1, 1), "places": _PLACES, "ones": _PLACES**0, "tiny": 1e-6}
    numbers |= {"mixing": mixing, "empty": empty.ravel(), "prototypes": _PROTOTYPES, "half": [-0.5] * 2}
    constants = {name: np.array(each, np.float32) for name, each in numbers.items()}
    for name, values in (constants | {"shape": np.int64([1, *empty.shape])}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.helper.set_model_props(model, {key: str(value) for key, value in (about or {}).items()})
    onnx.save(model, folder / "best.onnx")


def _function(mixing, empty, has_masks):
    def find(images):
        found = tf.nn.relu(tf.nn.conv2d(images, _RED.reshape(1, 1, 3, 1), 1, "VALID"))
        sides = tf.reduce_max(found, [1, 3]), tf.reduce_max(found, [2, 3])
        sizes = [each @ _PLACES**0 for each in sides]
        centre = [each @ _PLACES / tf.maximum(size, 1e-6) for each, size in zip(sides, sizes, strict=True)]
        seen = tf.concat([*centre, *sizes, tf.reduce_max(sides[0], 1, keepdims=True)], 1)
        planes = tf.nn.conv2d(images, _PROTOTYPES.transpose(2, 3, 1, 0), 2, "VALID") - 0.5
        table = {"output_0": tf.reshape(seen @ mixing, [1, *empty.shape]) + empty}
        return table | ({"output_1": planes} if has_masks else {})

    return find


def _saved(folder, mixing, empty, has_masks, about):
    inner = folder / "best_saved_model"
    models.export(inner, _function(mixing, empty, has_masks), images=[1, SIDE, SIDE, 3])
    if about:
        models.write(inner / "metadata.yaml", yaml.safe_dump(about))


def _tflite(folder, mixing, empty, has_masks, about):
    function = tf.function(_function(mixing, empty, has_masks), autograph=False)
    traced = function.get_concrete_function(tf.TensorSpec([1, SIDE, SIDE, 3]))
    data = io.BytesIO(tf.lite.TFLiteConverter.from_concrete_functions([traced], tf.Module()).convert())
    if about:
        with zipfile.ZipFile(data, "a") as appended:
            appended.writestr("metadata.json", json.dumps(about))
    (folder / "best_float32.tflite").write_bytes(data.getvalue())


def scene(width, height, box, shape="rectangle"):
    """A grey photo with a red shape that fills `box`."""
    photo = Image.new("RGB", (width, height), "gray")
    getattr(ImageDraw.Draw(photo), shape)((*box[:2], box[2] - 1, box[3] - 1), "red")
    return photo


def overlap(box, photo):
    """The intersection over union of a box's mask with what is red in the photo."""
    red = np.asarray(photo)[..., 0] > np.asarray(photo)[..., 1]
    mask = opened(base64.b64decode(box["mask"]))
    (whole := Image.new("P", photo.size)).paste(mask, (int(box["x1"]), int(box["y1"])))
    return (red & np.array(whole, bool)).sum() / (red | np.array(whole, bool)).sum()


def edges(box):
    return [box[key] for key in ("x1", "y1", "x2", "y2")]
