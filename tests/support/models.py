"""Small models in every format, each with an independent way to compute its answers."""

import io
import json
import re
import textwrap
import zipfile

import h5py
import keras
import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw, ImageFont
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

v1 = tf.compat.v1

MASK_TAG = """z<i>"mask"&'é"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), "utf-8")
    return path


def classifier(
    seed=0, library=keras, shape=(16, 16, 3), classes=4, activation="softmax", first=(), batch=None
):
    library.utils.set_random_seed(seed)
    layers = library.layers
    x = image = library.Input(shape, batch_size=batch, name="image")
    for layer in first:
        x = layer(x)
    x = layers.DepthwiseConv2D(3)(layers.Conv2D(4, 3, activation="tanh")(x))
    return library.Model(image, layers.Dense(classes, activation=activation)(layers.Flatten()(x)))


def save(model, path, settings=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    model.save(str(path))
    if settings:
        write(path.with_suffix(".yaml"), settings)
    return path


def export(folder, function, settings=None, held=(), **inputs):
    """A TF2 SavedModel of one function. `inputs` are shapes, or (shape, dtype) pairs."""
    specs = {
        name: tf.TensorSpec(*(spec if isinstance(spec, tuple) else (spec,)), name=name)
        for name, spec in inputs.items()
    }
    module = tf.Module()
    module.held = list(held)
    tf.saved_model.save(
        module, str(folder), tf.function(function, autograph=False).get_concrete_function(**specs)
    )
    if settings:
        write(folder / "model.yaml", settings)
    return folder


def echo(folder, shape, settings=None, dtype=tf.float32):
    """Answers with what it was fed."""
    return export(folder, lambda x: {"y": tf.identity(x)}, settings, x=(shape, dtype))


def numbered(path, number):
    """A Keras file whose one output is `number` plus the image's mean, so a reply shows who made it."""
    image = keras.Input((16, 16, 3), name="image")
    head = keras.layers.Dense(1)
    model = keras.Model(image, head(keras.layers.GlobalAveragePooling2D()(image)))
    head.set_weights([np.full((3, 1), 1 / 3), np.array([number])])
    path.parent.mkdir(parents=True, exist_ok=True)
    model.save(path)
    return model


def as_keras_2_13_on_windows(path):
    """Rewrites a tf_keras archive the way that release stored it there."""
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    rewritten = io.BytesIO()
    with h5py.File(io.BytesIO(files["model.weights.h5"])) as old, h5py.File(rewritten, "w") as new:
        for layer in old["layers"]:
            counted_twice = re.sub(r"(?<=_)\d+$", lambda number: str(2 * int(number[0])), layer)
            old.copy(old[f"layers/{layer}"], new, f"_layer_checkpoint_dependencies\\{counted_twice}")
        new.create_group("vars")
    files["model.weights.h5"] = rewritten.getvalue()
    files["config.json"] = files["config.json"].replace(b"tf_keras.src", b"keras.src")
    files["metadata.json"] = json.dumps({"keras_version": "2.13.1"}).encode()
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)


def frozen_embedding(path, side=16, declared=True):
    """A face-embedding graph as TF1 froze them: pinned to a card, with a training switch and with
    batch norm's updates pointing at constants. Returns what it computes."""
    weights = np.random.default_rng(0).normal(size=(side * side * 3, 8)).astype(np.float32) / side
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph, tf.device("/device:GPU:3"):
            image = v1.placeholder(tf.float32, [None, side, side, 3] if declared else None, "input")
            training = v1.placeholder(tf.bool, name="phase_train")
            same = tf.nn.conv2d(image, np.eye(3, dtype=np.float32)[None, None], 1, "SAME")
            x = tf.reshape(same, [tf.shape(image)[0], -1]) @ weights
            mean = v1.Variable(tf.fill([8], 0.25), use_resource=False, name="moving_mean")

            def while_training():
                with tf.control_dependencies([v1.assign_sub(mean, tf.reduce_mean(x, 0))]):
                    return x - tf.reduce_mean(x, 0)

            tf.nn.l2_normalize(v1.cond(training, while_training, lambda: x - mean), 1, name="embeddings")
            with v1.Session(config=v1.ConfigProto(allow_soft_placement=True)) as session:
                session.run(mean.initializer)
    finally:
        v1.enable_control_flow_v2()
    graph_def = v1.graph_util.extract_sub_graph(graph.as_graph_def(), ["embeddings"])
    for node in (node for node in graph_def.node if node.name == "moving_mean"):
        node.op = "Const"
        for attribute in ("shape", "container", "shared_name"):
            del node.attr[attribute]
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(np.full(8, 0.25, np.float32)))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(graph_def.SerializeToString())

    def expected(images):
        x = images.reshape(len(images), -1) @ weights - 0.25
        return x / np.linalg.norm(x, axis=1, keepdims=True)

    return expected


def stripes(text, alphabet="abc"):
    """What `ocr_checkpoint` reads: per character a red, green or blue stripe, then a black one."""
    colours = [colour for each in text for colour in (np.eye(3)[alphabet.index(each)] * 255, np.zeros(3))]
    return np.tile(np.repeat(np.array(colours, np.uint8), 4, axis=0), (8, 1, 1))


def ocr_checkpoint(folder, width=None):
    """A training graph with labels, loss and optimiser, a sequence length and a sparse output."""
    with tf.Graph().as_default(), v1.Session() as session:
        image = v1.placeholder(tf.float32, [None, 8, width, 3], "inputs")
        lengths = v1.placeholder(tf.int32, [None], "seq_len")
        labels = v1.sparse_placeholder(tf.int32, name="labels")
        keep = v1.placeholder(tf.float32, name="keep_prob")
        kernel = v1.Variable(tf.zeros([3, 4]), use_resource=False, name="kernel")
        columns = tf.nn.avg_pool2d(image, (8, 4), (8, 4), "VALID")[:, 0]
        logits = tf.transpose(tf.tensordot(columns * keep, kernel, 1) + np.float32([0, 0, 0, 5]), [1, 0, 2])
        v1.train.AdamOptimizer().minimize(tf.reduce_mean(v1.nn.ctc_loss(labels, logits, lengths)))
        decoded, _ = tf.nn.ctc_greedy_decoder(logits, lengths)
        tf.edit_distance(tf.cast(decoded[0], tf.int32), labels)
        session.run(v1.global_variables_initializer())
        saver = v1.train.Saver()
        saver.save(session, str(folder / "ocr.ckpt"), global_step=900)
        kernel.load(10 * np.eye(3, 4), session)
        saver.save(session, str(folder / "ocr.ckpt"), global_step=1000)
    write(folder / "model.yaml", "image: {scale: 0..1}\noutput: {alphabet: abc}")
    return folder


def rendered(text):
    image = Image.new("L", (64, 16), 255)
    font = ImageFont.load_default(13)
    for at, character in enumerate(text):
        ImageDraw.Draw(image).text((3 + 12 * at, 0), character, 0, font)
    return image


def trained_ocr(path):
    """Learns to read up to five rendered digits with CTC. Its input is transposed, as Keras's example has it."""
    keras.utils.set_random_seed(1)
    random = np.random.default_rng(1)
    lengths = random.integers(1, 6, 512)
    labels = random.integers(0, 10, (512, 5))
    texts = ["".join(map(str, row[:length])) for row, length in zip(labels, lengths, strict=True)]
    images = np.stack([1 - np.asarray(rendered(text), np.float32).T[..., None] / 255 for text in texts])
    image = keras.Input((64, 16, 1))
    x = keras.layers.Conv2D(48, (12, 16), (4, 1), activation="relu")(image)
    model = keras.Model(image, keras.layers.Dense(11)(keras.layers.Reshape((-1, 48))(x)))
    optimizer = keras.optimizers.Adam(0.02)

    @tf.function
    def step(x, y, length):
        with tf.GradientTape() as tape:
            sparse = keras.src.legacy.backend.ctc_label_dense_to_sparse(y, length)
            loss = tf.nn.ctc_loss(sparse, model(x), None, tf.fill([64], 14), False, blank_index=10)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    for _ in range(400):
        rows = random.integers(0, 512, 64)
        step(images[rows], labels[rows].astype(np.int32), lengths[rows].astype(np.int32))
    return save(model, path, "image: {scale: 0..1, invert: true}\noutput: {alphabet: 0123456789}")


def jpeg_saved_model(folder):
    """TF1, in the manner of TensorFlow Serving's Inception: `predict_images` takes encoded images."""
    with tf.Graph().as_default(), v1.Session() as session:
        serialized = v1.placeholder(tf.string, [None], "tf_example")
        jpegs = tf.identity(
            tf.io.parse_example(serialized, {"image": tf.io.FixedLenFeature([], tf.string)})["image"]
        )
        means = tf.map_fn(
            lambda data: tf.reduce_mean(tf.cast(tf.io.decode_jpeg(data, 3), tf.float32), [0, 1]),
            jpegs,
            fn_output_signature=tf.TensorSpec([3]),
        )
        gain = v1.Variable(2.0, use_resource=False)
        session.run(gain.initializer)
        scores = means * gain
        classes = tf.tile([["red", "green", "blue"]], [tf.shape(jpegs)[0], 1])
        builder = v1.saved_model.Builder(str(folder))
        signatures = {
            "predict_images": v1.saved_model.predict_signature_def(
                {"images": jpegs}, {"scores": scores, "echo_bytes": tf.identity(jpegs)}
            ),
            "serving_default": v1.saved_model.classification_signature_def(serialized, classes, scores),
        }
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    return folder


def counter(folder):
    """Counts its calls."""
    count = tf.Variable(0.0)
    return export(
        folder,
        lambda x: {"count": count.assign_add(1.0) + 0 * tf.reduce_mean(x, [1, 2, 3])},
        held=[count],
        x=[None, 8, 8, 3],
    )


def telling_its_card(folder, replicas="{min: 4, max: 4}"):
    """A frozen graph that answers with its process's CUDA_VISIBLE_DEVICES."""
    frozen_embedding(folder / "graph.pb")
    write(folder / "model.yaml", f"module: hooks.py\nreplicas: {replicas}")
    write(folder / "hooks.py", "import os\ndef postprocess(_): return os.environ['CUDA_VISIBLE_DEVICES']")


def plain_tensors(folder):
    """TF2 signatures that take no images, for what the tensor protocols must get right."""
    module = tf.Module()

    def signature(function, **specs):
        named = {name: tf.TensorSpec(*spec, name=name) for name, spec in specs.items()}
        return tf.function(function, autograph=False).get_concrete_function(**named)

    def parsed(inputs):
        return tf.io.parse_example(
            inputs,
            {"x": tf.io.FixedLenFeature([1], tf.float32), "k": tf.io.FixedLenFeature([1], tf.int64, [1])},
        )

    def classify(inputs):
        x = parsed(inputs)["x"]
        return {"scores": tf.concat([x, -x], 1), "classes": tf.tile([["up", "down"]], [tf.shape(x)[0], 1])}

    numbers, strings = ([None, 1],), ([None], tf.string)
    signatures = {
        "serving_default": signature(lambda x: {"y": x / 2 + 2}, x=numbers),
        "pair": signature(
            lambda a, s: {"twice": 2 * a, "text": s, "raw_bytes": s}, a=([None], tf.int64), s=strings
        ),
        "scalar": signature(lambda x: {"sum": tf.reduce_sum(x)}, x=numbers),
        "scaled": signature(lambda x, by: {"y": x * by}, x=numbers, by=([],)),
        "classify": signature(classify, inputs=strings),
        "regress": signature(
            lambda inputs: {"outputs": parsed(inputs)["x"] * tf.cast(parsed(inputs)["k"], tf.float32)},
            inputs=strings,
        ),
    }
    tf.saved_model.save(module, str(folder), signatures)
    saved = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    saved.meta_graphs[0].signature_def["scaled"].defaults["by"].CopyFrom(tf.make_tensor_proto(3.0))
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())
    return folder
