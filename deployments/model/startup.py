"""Loads a snapshot onto a device, warms it up and checks its examples."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from deployments.contract.errors import LoadError, TagserveError, listing
from deployments.contract.replica import CardError
from deployments.contract.request import Item, PredictionOrError
from deployments.engines import engines_for, find_engine
from deployments.engines.base import Executor
from deployments.engines.rechecking import RecheckingExecutor
from deployments.images import compiled
from deployments.machine.devices import Device
from deployments.machine.libraries import first_line
from deployments.model.costs import Costs
from deployments.model.feed import Feed
from deployments.model.outcomes import check_example
from deployments.model.runner import Runner
from deployments.prepare.launch import select_once
from deployments.prepare.samples import sample_extra_inputs, sample_image
from deployments.snapshots.cache import Cache
from deployments.snapshots.hooks import Hooks, import_module
from deployments.snapshots.snapshot import Choice, Probe, Snapshot

_LIGHT_ROWS_PER_CALL = 4


@dataclass(frozen=True)
class Started:
    runner: Runner
    executor: Executor
    choice: Choice
    batches_at_once: int
    renew: Callable[[], Runner] | None = None
    """A function that loads the model again, where that loses no state and there is room for two."""
    is_light: bool = False
    """Whether a row costs much less than a call, and no module of the user's, which might block, is run."""


def take_device(snapshot: Snapshot, device: Device) -> None:
    """Selects an engine for the device, or raises `CardError`. Call it before any engine runs."""
    device.hide_other_cards()
    if not device.is_gpu:
        return select_once(Cache(), snapshot, device)
    engines = engines_for(snapshot.manifest, snapshot.settings, on_gpu=True)
    problems = [engine.claim(device) for engine in engines] or ["This node has no engine for it on a card."]
    if problem := device.shortage() or (all(problems) and problems[0]):
        raise CardError.because(device.card, problem)
    select_once(Cache(), snapshot, device)
    try:
        snapshot.choice(device)
    except LoadError as error:
        raise CardError.because(device.card, error) from None


def start(snapshot: Snapshot, device: Device, max_batch: int, max_pixels: float) -> Started:
    manifest, choice = snapshot.manifest, snapshot.choice(device)
    user = Hooks.of(import_module(snapshot.folder / manifest.module) if manifest.module else None)
    if recipe := manifest.default.recipe:
        compiled.load_for(recipe)

    # A probe would change the state of a model that has one.
    probe = None if manifest.stateful else _first_probes(snapshot).get(manifest.default_signature)
    costs = Costs(manifest, max_batch, device.cores, choice.bytes_per_element)

    def load(warm: bool = True) -> tuple[Runner, Executor]:
        folder = snapshot.engine_folder(device) / choice.engine
        engine = find_engine(choice.engine)
        if rechecking := choice.rechecking:
            forms = [engine.load(snapshot, device, each, folder) for each in rechecking.forms]
            executor: Executor = RecheckingExecutor(forms, rechecking.margins, manifest)
        else:
            executor = engine.load(snapshot, device, choice, folder)
        runner = Runner(manifest, executor, user, max_batch, max_pixels, probe, costs)
        if warm:
            _warm_up(snapshot, runner, executor)
            executor.take_rechecked()  # resets the count, since warm-up rows are no caller's
        return runner, executor

    try:
        runner, executor = load()
    except Exception as error:
        if not device.is_gpu:
            raise
        # The choice may be cached from a time when the card's libraries worked.
        raise CardError.because(device.card, first_line(error)) from error
    _replay_warmup_file(snapshot, runner)
    _check_examples(snapshot, runner)
    if manifest.stateful:
        # Those calls changed its state, so a fresh copy serves.
        return Started(*load(warm=False), choice, 1)
    # Two, so that one batch is put together or read while the other is computed.
    at_once = 2 if manifest.default.signature.batchable or device.is_gpu else max(2, device.cores)
    is_light = choice.options.get("rows_per_call", 1) >= _LIGHT_ROWS_PER_CALL and not manifest.module
    return Started(runner, executor, choice, at_once, None if device.is_gpu else lambda: load()[0], is_light)


def _first_probes(snapshot: Snapshot) -> dict[str, Probe]:
    return {probe.signature: probe for probe in reversed(snapshot.probes())}


def _warm_up(snapshot: Snapshot, runner: Runner, executor: Executor) -> None:
    """Runs each path that a request can take, so that no caller pays for its first run."""
    manifest = snapshot.manifest

    def run(probe: Probe, rows: int) -> None:
        name, endpoint = probe.signature, manifest.endpoints[probe.signature]
        if rows == 1:
            executor.run(name, probe.inputs)
        tensors = {key: probe.inputs[key] for key in endpoint.signature.required}
        payload = sample_image(0, *endpoint.probe_size) if endpoint.recipe else tensors
        item = Item(name, payload, 1, False, rows=1, size=0, extra_inputs=sample_extra_inputs(0, endpoint))
        if isinstance(feed := runner.decode(item), TagserveError):
            raise feed
        assert isinstance(feed, Feed)
        outcome = runner.run([feed] * rows)[0]
        # What a hook makes of a made-up image's outputs says nothing about real ones.
        if isinstance(outcome, TagserveError) and endpoint.recipe and endpoint.readout.kind != "hook":
            raise outcome

    for name, probe in _first_probes(snapshot).items():
        is_default, signature = name == manifest.default_signature, manifest.endpoints[name].signature
        try:
            if is_default or executor.tunes_each_shape:
                executor.exercise(partial(run, probe), runner.max_batch if signature.batchable else 1)
        except (TagserveError, MemoryError) as error:
            if is_default:
                raise LoadError(f"The warm-up call failed. {error}") from None


def _replay_warmup_file(snapshot: Snapshot, runner: Runner) -> None:
    for number, (signature, inputs) in enumerate(snapshot.warmup(), 1):
        try:
            runner.answer(Item(signature, inputs, 1, raw=True, rows=1, size=0))
        except TagserveError as error:
            raise LoadError(f"Request {number} of its warm-up file fails. {error}") from None


def _check_examples(snapshot: Snapshot, runner: Runner) -> None:
    manifest = snapshot.manifest
    for file, expected in () if manifest.default.candidates else snapshot.settings.examples.items():
        about = f"The example {file.rsplit('/')[-1]} should give {expected!r}"
        if manifest.default.recipe is None:
            raise LoadError(f"{about}, but the model takes no images. Remove `examples`.")
        if others := manifest.default.recipe.others:
            raise LoadError(f"{about}, but the model also needs {listing(others)}. Remove `examples`.")
        image = (snapshot.folder / file).read_bytes()
        outcome: PredictionOrError
        try:
            item = Item(manifest.default_signature, image, 1, raw=False, rows=1, size=len(image))
            outcome = runner.answer(item).predictions[0]
        except TagserveError as error:
            outcome = error
        check_example(file, expected, outcome)
