"""Loads a snapshot onto a device, and makes it earn its readiness."""

from dataclasses import dataclass

from deployments.contract.errors import LoadError, TagserveError
from deployments.contract.request import Item
from deployments.contract.settings import EngineName
from deployments.model.cores import CoreShare
from deployments.model.devices import Device
from deployments.model.engines import Engine
from deployments.model.engines.compare import FULL_TOLERANCE, REDUCED_TOLERANCE, difference
from deployments.model.hooks import Hooks, import_module
from deployments.model.images import compiled
from deployments.model.pipeline import Pipeline
from deployments.model.prepare.samples import sample_image
from deployments.model.snapshot import Choice, Snapshot


@dataclass(frozen=True)
class Started:
    pipeline: Pipeline
    choice: Choice
    batches_at_once: int


def start(snapshot: Snapshot, device: Device, max_batch: int, max_pixels: float) -> Started:
    manifest = snapshot.manifest
    user = Hooks.of(import_module(snapshot.folder / manifest.module) if manifest.module else None)
    if recipe := manifest.default.recipe:
        compiled.load_for(recipe)
    engine, choice = _open_engine(snapshot, device)
    pipeline = Pipeline(manifest, engine, user, max_batch, max_pixels)
    _warm_up(snapshot, pipeline, engine, max_batch if choice.engine == "xla" else min(2, max_batch))
    if not device.is_gpu and choice.engine != "xla":
        with engine.share.computing(device.cores):  # under load, an engine takes another path
            _warm_up(snapshot, pipeline, engine, 1)
    _replay_warmup_file(snapshot, pipeline)
    _check_examples(snapshot, pipeline)
    if manifest.stateful:
        # Those calls changed its state, so a fresh copy serves.
        engine, choice = _open_engine(snapshot, device)
        pipeline = Pipeline(manifest, engine, user, max_batch, max_pixels)
    # Two, so that one batch is put together or read while the other is computed.
    at_once = 2 if manifest.default.signature.batchable or device.is_gpu else max(2, device.cores)
    return Started(pipeline, choice, 1 if manifest.stateful else at_once)


def _open_engine(snapshot: Snapshot, device: Device) -> tuple[Engine, Choice]:
    manifest, settings = snapshot.manifest, snapshot.settings
    if device.is_gpu:
        name: EngineName = "xla" if settings.engine == "xla" else "tensorflow"
        reduced = settings.precision == "reduced"
        choice = Choice(engine=name, reason="it runs on a GPU", reduced=reduced)
    else:
        choice = snapshot.choice
    if choice.engine == "openvino":
        from deployments.model.engines.openvino_engine import OpenVinoEngine

        folder = snapshot.engine_folder
        share = CoreShare(device.cores, device.neighbours)
        return OpenVinoEngine(folder, manifest, share, choice), choice
    if settings.engine == "openvino" and not device.is_gpu:
        raise LoadError(f"The settings ask for OpenVINO, but {choice.reason} Use `engine: auto`.")

    from deployments.model.engines.tensorflow_engine import TensorFlowEngine

    def open_tensorflow(xla: bool = False, reduced: bool = False) -> Engine:
        return TensorFlowEngine(snapshot.tensorflow_folder, manifest, device, xla, reduced)

    if choice.engine == "tensorflow" and not choice.reduced:
        return open_tensorflow(), choice
    if manifest.why_unverifiable:
        problem: str | None = f"it can't be checked: {manifest.why_unverifiable}"
    else:
        tuned = open_tensorflow(choice.engine == "xla", choice.reduced)
        problem = _disagreement(snapshot, tuned, open_tensorflow(), choice.reduced)
    if problem is None:
        return tuned, choice
    asked = " with ".join(["XLA"] * (choice.engine == "xla") + ["float16"] * choice.reduced)
    return open_tensorflow(), Choice(engine="tensorflow", reason=f"{asked} is off, because {problem}")


def _disagreement(snapshot: Snapshot, tuned: Engine, plain: Engine, reduced: bool) -> str | None:
    """Both run here, on the device that will serve."""
    for probe in snapshot.probes():
        expected = plain.run(probe.signature, probe.inputs)
        try:
            got = tuned.run(probe.signature, probe.inputs)
        except (TagserveError, MemoryError) as error:
            return f"it fails: {error}"
        if how := difference(got, expected, REDUCED_TOLERANCE if reduced else FULL_TOLERANCE):
            return f"its answers differ: {how}"
    return None


def _warm_up(snapshot: Snapshot, pipeline: Pipeline, engine: Engine, most_rows: int) -> None:
    """Runs each path that a request can take, so that no caller pays for its first run."""
    manifest = snapshot.manifest
    name, recipe = manifest.default_signature, manifest.default.recipe
    try:
        for probe in [probe for probe in snapshot.probes() if probe.signature == name][:1]:
            engine.run(name, probe.inputs)
        if recipe is None:
            return
        image = sample_image(0, *manifest.default.probe_size)
        feed = pipeline.decode(Item(name, image, 1, raw=False, rows=1, size=len(image)))
        if isinstance(feed, TagserveError):
            raise feed
        for power in range((most_rows - 1).bit_length() + 1 if manifest.default.signature.batchable else 1):
            outcome = pipeline.run([feed] * min(2**power, most_rows))[0]
            # What a hook makes of a made-up image's outputs says nothing about real ones.
            if isinstance(outcome, TagserveError) and manifest.default.readout.kind != "hook":
                raise outcome
    except (TagserveError, MemoryError) as error:
        raise LoadError(f"The warm-up call failed. {error}") from None


def _replay_warmup_file(snapshot: Snapshot, pipeline: Pipeline) -> None:
    for number, (signature, inputs) in enumerate(snapshot.warmup(), 1):
        try:
            pipeline.answer(Item(signature, inputs, 1, raw=True, rows=1, size=0))
        except TagserveError as error:
            raise LoadError(f"Request {number} of its warm-up file fails. {error}") from None


def _check_examples(snapshot: Snapshot, pipeline: Pipeline) -> None:
    manifest = snapshot.manifest
    for file, expected in snapshot.settings.examples.items():
        about = f"The example {file.rsplit('/')[-1]} should give {expected!r}"
        if manifest.default.recipe is None:
            raise LoadError(f"{about}, but the model takes no images. Remove `examples`.")
        image = (snapshot.folder / file).read_bytes()
        try:
            item = Item(manifest.default_signature, image, 1, raw=False, rows=1, size=len(image))
            prediction = pipeline.answer(item).predictions[0]
        except TagserveError as error:
            raise LoadError(f"{about}, but fails. {error}") from None
        best = (prediction.get("classes") or prediction.get("boxes") or [{}])[0]
        whole = (prediction[key] for key in ("text", "label", "result") if key in prediction)
        answers = [
            str(value) for value in (best.get("label"), best.get("index"), *whole) if value is not None
        ]
        if expected not in answers:
            got = repr(answers[0]) if answers else "no class, text or labelled box"
            raise LoadError(f"{about}, but gives {got}. Check the model, its labels and `image`.")
