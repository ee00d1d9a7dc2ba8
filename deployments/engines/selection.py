"""Selects the engine for a snapshot, on the kind of device that will serve it."""

import shutil
from importlib.util import find_spec
from pathlib import Path

from deployments.contract.errors import LoadError
from deployments.contract.replica import CARD_NEVER_SUITS
from deployments.contract.settings import Precision
from deployments.engines import engines_for, find_engine
from deployments.engines.base import Engine, Executor, Unsuitable
from deployments.engines.compare import best_seconds, probe_difference
from deployments.engines.footprint import bytes_per_element, peak_on_card
from deployments.engines.int8 import with_int8
from deployments.machine.devices import Device
from deployments.machine.libraries import first_line
from deployments.snapshots.snapshot import Candidate, Choice, Snapshot

# Timings are noisy, so an engine that is earlier in the list wins unless it is clearly slower.
_CLEARLY_SLOWER = 1.5
_NOISE_SECONDS = 0.0005
_TIMING_SECONDS = 2.0

STAYS_FULL = "int8 is not used"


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
        raise LoadError("`precision: int8` needs the `int8` extra: pip install '.[int8]'.")
    # int8 is made from the winner at full precision, which also checks its close calls.
    precision: Precision = "full" if settings.precision == "int8" else settings.precision

    comparison = EngineComparison(snapshot, device, folder)
    if crashed:
        comparison.reasons.append(f"{named.title if named else 'another engine'} crashed on it")
    else:
        comparison.enter(engines, precision)
    tried_reference = not crashed and reference in engines and precision == "full"
    may_fall_back = (named is None or named.falls_back) and reference.runs(manifest, settings, device.is_gpu)
    if may_fall_back and not (comparison.survivors or tried_reference):
        comparison.enter([reference], "full")
    if not comparison.survivors:
        reasons = "; ".join(dict.fromkeys(comparison.reasons))
        advice = " Use `engine: auto`." if named and not named.falls_back else ""
        advice += f" {CARD_NEVER_SUITS}" if comparison.reference_differs else ""
        return Choice(engine="", reason=f"No engine may serve it: {reasons}.{advice}")

    winner = comparison.fastest()
    for built in folder.iterdir():
        if built.name != winner.engine:
            shutil.rmtree(built)
    if not comparison.reasons:
        comparison.reasons.append("the settings name it" if named else "no other engine runs it here")
    if winner.precision != precision:
        comparison.reasons.append(f"precision stays full, since {winner.title} has no usable lower one here")
    executor = next(executor for candidate, executor in comparison.survivors if candidate is winner)
    # On a card, too large an input runs out of the card's memory and is refused, so it needs no budget.
    footprint = 0 if device.is_gpu else bytes_per_element(executor, snapshot)
    peak = peak_on_card(executor, snapshot) if device.is_gpu else None
    if settings.precision == "int8":
        winner = comparison.lowered(winner)
    return Choice(
        **winner.model_dump(), reason="; ".join(comparison.reasons), bytes_per_element=footprint, peak=peak
    )


class EngineComparison:
    def __init__(self, snapshot: Snapshot, device: Device, folder: Path) -> None:
        self._snapshot = snapshot
        self._device = device
        self._folder = folder
        self.survivors: list[tuple[Candidate, Executor]] = []
        self.reasons: list[str] = []
        self.reference_differs = False

    def enter(self, engines: list[Engine], precision: Precision) -> None:
        for engine in engines:
            (folder := self._folder / engine.name).mkdir(exist_ok=True)
            try:
                if problem := self._device.is_gpu and engine.claim(self._device):
                    raise Unsuitable(problem)
                candidates = engine.build(self._snapshot, self._device, precision, folder)
            except Exception as error:  # any failure of a converter only rules its engine out
                self._rule_out(engine.title, error)
                continue
            for candidate in candidates:
                self._check(engine, candidate, folder)

    def fastest(self) -> Candidate:
        candidates = [candidate for candidate, _ in self.survivors]
        if len(candidates) == 1:
            return candidates[0]
        executors = [executor for _, executor in self.survivors]
        seconds = best_seconds(executors, self._snapshot, _rows_to_time(self._device), _TIMING_SECONDS)
        timed = list(zip(seconds, candidates, strict=True))
        enough = min(seconds) * _CLEARLY_SLOWER + _NOISE_SECONDS
        engine = next(candidate.engine for taken, candidate in timed if taken <= enough)
        best, winner = min((each for each in timed if each[1].engine == engine), key=lambda each: each[0])
        rivals = ", ".join(
            f"{taken * 1000:.1f} for {each.title}" for taken, each in timed if each is not winner
        )
        self.reasons.insert(0, f"{winner.title} takes {best * 1000:.1f} ms a call, against {rivals}")
        return winner

    def lowered(self, exact: Candidate) -> Candidate:
        """Returns the candidate at int8 if that is worth it, or else `exact`."""
        engine = find_engine(exact.engine)
        try:
            lower = with_int8(engine, self._snapshot, self._device, exact, self._folder / engine.name)
        except (OSError, MemoryError, ImportError):  # these may be temporary, and a choice is cached
            raise
        except Exception as error:
            cause = first_line(error, 200).rstrip(".")
            failed = "" if isinstance(error, Unsuitable) else "making it failed with "
            self.reasons.append(f"{STAYS_FULL}: {failed}{cause}")
            return exact
        figures = lower.int8
        assert figures
        self.reasons.append(
            f"int8 has {figures.speedup:.1f} times the speed, and of {figures.photos} photos set aside it "
            f"keeps the top class on {figures.agreement:.1%} and rechecks {figures.rechecked:.0%}"
        )
        return lower

    def _check(self, engine: Engine, candidate: Candidate, folder: Path) -> None:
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
            if not is_reference:  # so that a failure at the size that is timed is this candidate's alone
                best_seconds([executor], snapshot, _rows_to_time(device), 0)
        except Exception as error:
            if is_reference and isinstance(error, MemoryError):  # not cached: a larger share may do
                where = f"its {device.memory_limit_mb} MB of the card" if device.is_gpu else "memory"
                advice = " Raise its `gpu` share." if device.is_gpu else ""
                raise LoadError(
                    f"The model does not fit in {where}. {first_line(error, 200)}{advice}"
                ) from None
            self._rule_out(candidate.title, error)
            return
        if how := next(filter(None, differences), None):
            self.reasons.append(f"the answers of {candidate.title} differ: {how}")
            self.reference_differs |= is_reference
        else:
            self.survivors.append((candidate, executor))

    def _rule_out(self, title: str, error: Exception) -> None:
        verdict = "was not tried" if isinstance(error, Unsuitable) else "can't run it"
        self.reasons.append(f"{title} {verdict}: {first_line(error, 200).rstrip('.')}")


def _rows_to_time(device: Device) -> int:
    """Returns the batch size to time: a row for each core, or one on a card, whose share may be small."""
    return 1 if device.is_gpu else device.cores
