"""Loads a snapshot onto a device, and makes it earn its readiness."""

from dataclasses import dataclass

from deployments.contract.errors import LoadError, TagserveError
from deployments.contract.request import Item
from deployments.engines import engines_for, find_engine
from deployments.engines.base import Executor
from deployments.images import compiled
from deployments.machine.devices import Device
from deployments.model.runner import Runner
from deployments.prepare.launch import choice_for
from deployments.prepare.samples import sample_image
from deployments.snapshots.cache import Cache
from deployments.snapshots.hooks import Hooks, import_module
from deployments.snapshots.snapshot import Choice, Snapshot


@dataclass(frozen=True)
class Started:
    runner: Runner
    choice: Choice
    batches_at_once: int


def take_device(snapshot: Snapshot, device: Device) -> tuple[Device, str | None]:
    """The device, with an engine selected for it; or else the CPU, and why. No engine may have run yet."""
    device.hide_other_cards()
    warning = None
    if device.is_gpu:
        engines = engines_for(snapshot.manifest, snapshot.settings, on_gpu=True)
        problems = [engine.claim(device) for engine in engines]
        if all(problems):
            warning = f"{problems[0]} Until then, this model runs on the CPU."
        elif (choice := choice_for(Cache(), snapshot, device)).engine:
            return device, None
        else:
            warning = f"This model runs on the CPU, not on GPU {device.card}. {choice.reason}"
    choice_for(Cache(), snapshot, Device.cpu())
    return Device(device.cores), warning


def start(snapshot: Snapshot, device: Device, max_batch: int, max_pixels: float) -> Started:
    manifest, choice = snapshot.manifest, snapshot.choice(device)
    user = Hooks.of(import_module(snapshot.folder / manifest.module) if manifest.module else None)
    if recipe := manifest.default.recipe:
        compiled.load_for(recipe)

    def load() -> Executor:
        folder = snapshot.engine_folder(device) / choice.engine
        return find_engine(choice.engine).load(snapshot, device, choice, folder)

    runner = Runner(manifest, executor := load(), user, max_batch, max_pixels)
    _warm_up(snapshot, runner, executor)
    _replay_warmup_file(snapshot, runner)
    _check_examples(snapshot, runner)
    if manifest.stateful:
        # Those calls changed its state, so a fresh copy serves.
        return Started(Runner(manifest, load(), user, max_batch, max_pixels), choice, 1)
    # Two, so that one batch is put together or read while the other is computed.
    at_once = 2 if manifest.default.signature.batchable or device.is_gpu else max(2, device.cores)
    return Started(runner, choice, at_once)


def _warm_up(snapshot: Snapshot, runner: Runner, executor: Executor) -> None:
    """Runs each path that a request can take, so that no caller pays for its first run."""
    name, endpoint = snapshot.manifest.default_signature, snapshot.manifest.default
    probes = [probe for probe in snapshot.probes() if probe.signature == name][:1]
    image = sample_image(0, *endpoint.probe_size)

    def run(rows: int) -> None:
        for probe in probes if rows == 1 else ():
            executor.run(name, probe.inputs)
        if endpoint.recipe:
            feed = runner.decode(Item(name, image, 1, raw=False, rows=1, size=len(image)))
            if isinstance(feed, TagserveError):
                raise feed
            outcome = runner.run([feed] * rows)[0]
            # What a hook makes of a made-up image's outputs says nothing about real ones.
            if isinstance(outcome, TagserveError) and endpoint.readout.kind != "hook":
                raise outcome

    try:
        executor.exercise(run, runner.max_batch if endpoint.signature.batchable else 1)
    except (TagserveError, MemoryError) as error:
        raise LoadError(f"The warm-up call failed. {error}") from None


def _replay_warmup_file(snapshot: Snapshot, runner: Runner) -> None:
    for number, (signature, inputs) in enumerate(snapshot.warmup(), 1):
        try:
            runner.answer(Item(signature, inputs, 1, raw=True, rows=1, size=0))
        except TagserveError as error:
            raise LoadError(f"Request {number} of its warm-up file fails. {error}") from None


def _check_examples(snapshot: Snapshot, runner: Runner) -> None:
    manifest = snapshot.manifest
    for file, expected in snapshot.settings.examples.items():
        about = f"The example {file.rsplit('/')[-1]} should give {expected!r}"
        if manifest.default.recipe is None:
            raise LoadError(f"{about}, but the model takes no images. Remove `examples`.")
        image = (snapshot.folder / file).read_bytes()
        try:
            item = Item(manifest.default_signature, image, 1, raw=False, rows=1, size=len(image))
            prediction = runner.answer(item).predictions[0]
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
