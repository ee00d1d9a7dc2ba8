"""Selects the engine for a snapshot, on the kind of device that will serve it."""

import math
import shutil
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from deployments.contract.errors import LoadError
from deployments.contract.replica import CARD_NEVER_SUITS
from deployments.engines import engines_for, find_engine
from deployments.engines.base import NEEDS_INT8_EXTRA, Engine, Executor, Unsuitable, form_name
from deployments.engines.compare import probe_batch, probe_difference
from deployments.engines.footprint import bytes_per_element, peak_on_card
from deployments.engines.quick_forms import QuickForms
from deployments.engines.timing import time_in_turns
from deployments.machine.devices import Device
from deployments.machine.libraries import first_line
from deployments.snapshots.snapshot import Candidate, Choice, Snapshot

# An engine that is earlier in the list starts sooner and takes less memory, as does its first candidate.
_HURDLE_FOR_A_LATER_ENGINE, _HURDLE_FOR_A_LATER_CANDIDATE = 1.5, 1.05
# Long enough that one start of a server makes it only once.
_UNCLEAR_CHOICE_SECONDS = 600

Survivor = tuple[Candidate, Executor]


def select_engine(snapshot: Snapshot, device: Device, folder: Path, crashed: bool = False) -> Choice:
    """Lists the candidates, checks each against the stored probes, and times those that pass.

    What the winner built stays in `folder`. After a try that `crashed`, only the reference engine is left.
    """
    manifest, settings = snapshot.manifest, snapshot.settings
    named = None if settings.engine == "auto" else find_engine(settings.engine)
    reference = find_engine(manifest.reference_engine)
    engines = engines_for(manifest, settings, device.is_gpu)
    if named and not engines:
        return Choice(engine="", reason=f"{named.title} does not run this format. Use `engine: auto`.")

    if settings.precision == "int8" and not find_spec("nncf"):  # raised, since a `Choice` would be cached
        raise LoadError(f"`precision: int8` can't be used, as {NEEDS_INT8_EXTRA}.")

    comparison = EngineComparison(snapshot, device, folder)
    if crashed:
        comparison.reasons.append(f"{named.title if named else 'another engine'} crashed on it")
    else:
        comparison.enter(engines)
    tried_reference = not crashed and reference in engines
    may_fall_back = (named is None or named.falls_back) and reference.runs(manifest, settings, device.is_gpu)
    if may_fall_back and not (comparison.survivors or tried_reference):
        comparison.enter([reference])
    if not comparison.survivors:
        reasons = "; ".join(dict.fromkeys(comparison.reasons))
        advice = " Use `engine: auto`." if named and not named.falls_back else ""
        advice += f" {CARD_NEVER_SUITS}" if comparison.reference_differs else ""
        return Choice(engine="", reason=f"No engine may serve it: {reasons}.{advice}")

    winner, executor = comparison.fastest()
    for built in folder.iterdir():
        if built.name != winner.engine:
            shutil.rmtree(built)
    if not comparison.reasons:
        comparison.reasons.append("the settings name it" if named else "no other engine runs it here")
    rechecking, why_not_quick, is_clear = None, None, comparison.is_clear
    if settings.precision == "reduced":
        winner, executor = comparison.reduced(winner) or (winner, executor)
    elif settings.rechecks:
        forms = QuickForms(snapshot, device, winner, executor, folder / winner.engine)
        try:
            rechecking = forms.choose()
        except MemoryError as error:
            raise _does_not_fit(device, error) from None
        comparison.reasons += forms.reasons
        is_clear &= forms.is_clear
        why_not_quick = None if rechecking else "; ".join(forms.reasons)
    return Choice(
        **(rechecking.forms[0] if rechecking else winner).model_dump(),
        reason="; ".join(comparison.reasons),
        why_not_quick=why_not_quick,
        rechecking=rechecking,
        # On a card, too large an input runs out of the card's memory and is refused, so it needs no budget.
        bytes_per_element=0 if device.is_gpu else bytes_per_element(executor, snapshot),
        # With the quick forms still loaded, so that their weights count.
        peak=peak_on_card(executor, snapshot) if device.is_gpu else None,
        expires=math.inf if is_clear else time.time() + _UNCLEAR_CHOICE_SECONDS,
    )


class EngineComparison:
    def __init__(self, snapshot: Snapshot, device: Device, folder: Path) -> None:
        self._snapshot = snapshot
        self._device = device
        self._folder = folder
        self.survivors: list[Survivor] = []
        self.reasons: list[str] = []
        self.reference_differs = False
        self.is_clear = True

    def enter(self, engines: list[Engine]) -> None:
        for engine in engines:
            (folder := self._folder / engine.name).mkdir(exist_ok=True)
            try:
                if problem := self._device.is_gpu and engine.claim(self._device):
                    raise Unsuitable(problem)
                candidates = engine.build(self._snapshot, self._device, folder)
            except Exception as error:  # any failure of a converter only rules its engine out
                self._rule_out(engine.title, error)
                continue
            self.survivors += filter(None, [self._check(engine, each, folder) for each in candidates])

    def fastest(self) -> Survivor:
        if len(self.survivors) == 1:
            return self.survivors[0]
        candidates, executors = map(list, zip(*self.survivors, strict=True))
        hurdles = [
            _HURDLE_FOR_A_LATER_CANDIDATE
            if each.engine == candidates[0].engine
            else _HURDLE_FOR_A_LATER_ENGINE
            for each in candidates[1:]
        ]
        rows = 1 if self._device.is_gpu else self._device.cores
        timing = time_in_turns(executors, np.diag([1, *hurdles]), self._snapshot, self._device, rows)
        self.is_clear = timing.is_clear
        times = [f"{1000 * each:.1f}" for each in timing.seconds]
        rivals = (
            f"{times[at]} for {each.title}" for at, each in enumerate(candidates) if at != timing.winner
        )
        title, clock = candidates[timing.winner].title, "" if self._device.is_gpu else " of CPU"
        self.reasons.insert(
            0, f"{title} takes {times[timing.winner]} ms{clock} a call, against {', '.join(rivals)}"
        )
        return self.survivors[timing.winner]

    def reduced(self, exact: Candidate) -> Survivor | None:
        """Returns the candidate at reduced precision, if it has that and its answers stay close."""
        engine, folder = find_engine(exact.engine), self._folder / exact.engine
        try:
            return self._check(
                engine, engine.lower(self._snapshot, self._device, exact, "reduced", folder), folder
            )
        except Unsuitable as error:
            self.reasons.append(f"no {form_name('reduced', self._device.is_gpu)}, since {error}")
            return None

    def _check(self, engine: Engine, candidate: Candidate, folder: Path) -> Survivor | None:
        snapshot, manifest, device = self._snapshot, self._snapshot.manifest, self._device
        differences: list[str | None] = []
        is_reference = engine.name == manifest.reference_engine and candidate.precision == "full"

        def compare(rows: int) -> None:
            if not manifest.why_unverifiable:
                differences.append(probe_difference(executor, snapshot, candidate.precision, device.is_gpu))
                return
            for probe in snapshot.probes():  # which still shows whether the card's libraries work
                executor.run(probe.signature, probe.inputs)

        try:
            if manifest.why_unverifiable and not is_reference:
                raise Unsuitable(manifest.why_unverifiable)
            executor = engine.load(snapshot, device, candidate, folder)
            if device.is_gpu or not is_reference:  # on a CPU the reference engine made the probes
                executor.exercise(compare, 1)
            if not device.is_gpu and (self.survivors or not is_reference):
                # This warms it for timing, and a failure at that size is then this candidate's alone.
                executor.run(manifest.default_signature, probe_batch(snapshot, device.cores))
        except Exception as error:
            if is_reference and isinstance(error, MemoryError):  # not cached: a larger share may do
                raise _does_not_fit(device, error) from None
            self._rule_out(candidate.title, error)
            return None
        if how := next(filter(None, differences), None):
            self.reasons.append(f"the answers of {candidate.title} differ: {how}")
            self.reference_differs |= is_reference
            return None
        return candidate, executor

    def _rule_out(self, title: str, error: Exception) -> None:
        verdict = "was not tried" if isinstance(error, Unsuitable) else "can't run it"
        self.reasons.append(f"{title} {verdict}: {first_line(error, 200).rstrip('.')}")


def _does_not_fit(device: Device, error: MemoryError) -> LoadError:
    where = f"its {device.memory_limit_mb} MB of the card" if device.is_gpu else "memory"
    advice = " Raise its `gpu` share." if device.is_gpu else ""
    return LoadError(f"The model does not fit in {where}. {first_line(error, 200)}{advice}")
