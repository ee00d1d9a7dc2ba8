"""Finds the quickest way to keep a classifier's top class, from the forms that a device has."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import combinations
from pathlib import Path

import numpy as np

from deployments.contract.settings import Precision
from deployments.contract.signature import Tensors
from deployments.contract.tensors import common_rows, in_parts
from deployments.engines import find_engine
from deployments.engines.base import Executor, Unsuitable, form_name
from deployments.engines.calibration import Calibration
from deployments.engines.compare import probe_batch
from deployments.engines.margins import (
    LEAST_VIEWS,
    PROMISE,
    Margins,
    against_exact,
    choose_margins,
    log_scores,
)
from deployments.engines.timing import time_in_turns
from deployments.machine.devices import Device
from deployments.machine.libraries import first_line
from deployments.snapshots.snapshot import Candidate, Rechecking, Snapshot

_QUICKEST_FIRST: tuple[Precision, ...] = ("int8", "reduced")
# Each quick form takes memory and shifts scores, so it must gain this much.
_LEAST_SPEEDUP, _LEAST_FOR_A_SECOND_FORM = 1.1, 1.03
_TESTING_SECONDS = 400
# A card shows its speed only on a batch.
_ROWS_ON_A_CARD = (8, 4, 2)


class QuickForms:
    def __init__(
        self, snapshot: Snapshot, device: Device, exact: Candidate, executor: Executor, folder: Path
    ) -> None:
        """Takes the candidate that has won in float32, with its executor and its engine's folder."""
        self._snapshot, self._device, self._folder = snapshot, device, folder
        self._forms: dict[Precision, tuple[Candidate, Executor]] = {"full": (exact, executor)}
        self.reasons: list[str] = []
        """Why forms were left out."""
        self.is_clear = True

    def choose(self) -> Rechecking | None:
        """Returns the quickest order of forms that keeps the promise, or None if float32 alone is best."""
        with self._trying():
            calibration, rows = Calibration(self._snapshot), self._rows()
            self._build(calibration)
            if len(self._forms) > 1:
                compared, photos = self._test(calibration, rows)
                if orders := self._orders(compared, photos):
                    return self._quickest(orders, rows, photos)
        return None

    @contextmanager
    def _trying(self, form: Precision | None = None) -> Iterator[None]:
        try:
            yield
        except (OSError, MemoryError, ImportError):  # these may be temporary, and a choice is cached
            raise
        except Exception as error:
            cause = first_line(error, 200).rstrip(".")
            cause = cause if isinstance(error, Unsuitable) else f"it failed with {cause}"
            self.reasons.append(f"no {self._named(form)}, since {cause}" if form else cause)
            if form:
                self._forms.pop(form, None)

    def _named(self, *forms: Precision) -> str:
        return " then ".join(form_name(each, self._device.is_gpu) for each in forms)

    def _rows(self) -> int:
        if not self._device.is_gpu:
            return self._device.cores
        for rows in _ROWS_ON_A_CARD:
            with suppress(MemoryError):
                # Twice as many, to leave room for a second form's weights.
                self._log_scores("full", probe_batch(self._snapshot, 2 * rows), 2 * rows)
                return rows
        return 1

    def _build(self, calibration: Calibration) -> None:
        snapshot, device, folder, exact = self._snapshot, self._device, self._folder, self._forms["full"][0]
        engine = find_engine(exact.engine)
        for form in _QUICKEST_FIRST:
            with self._trying(form):
                candidate = engine.lower(snapshot, device, exact, form, folder, calibration.to_tune)
                self._forms[form] = candidate, engine.load(snapshot, device, candidate, folder)
            if snapshot.settings.precision == form and form not in self._forms:
                break  # the settings allow no other form to come first

    def _test(self, calibration: Calibration, rows: int) -> tuple[dict[Precision, np.ndarray], np.ndarray]:
        """Compares each quick form with float32 on every view. Also returns each view's photo."""
        compared: dict[Precision, list[np.ndarray]] = {form: [] for form in _QUICKEST_FIRST}
        photos: list[int] = []
        deadline = time.monotonic() + _TESTING_SECONDS
        for number, views in enumerate(calibration.to_test()):
            exact = self._log_scores("full", views, rows)
            for form in [each for each in compared if each in self._forms]:
                with self._trying(form):
                    compared[form].append(against_exact(self._log_scores(form, views, rows), exact))
            photos += [number] * common_rows(views)
            if time.monotonic() > deadline:
                break
        if len(photos) < LEAST_VIEWS:
            self.is_clear = False  # the machine may only have been busy
            raise Unsuitable(
                f"time ran out after {len(photos)} of the {LEAST_VIEWS} views that must be tested"
            )
        return {form: np.vstack(each) for form, each in compared.items() if form in self._forms}, np.array(
            photos
        )

    def _log_scores(self, form: Precision, inputs: Tensors, rows: int) -> np.ndarray:
        name, readout = self._snapshot.manifest.default_signature, self._snapshot.manifest.default.readout
        outputs = [self._forms[form][1].run(name, part)[readout.tensor] for part in in_parts(inputs, rows)]
        return log_scores(np.concatenate(outputs), readout)

    def _orders(
        self, compared: dict[Precision, np.ndarray], photos: np.ndarray
    ) -> dict[tuple[Precision, ...], Margins]:
        """Returns the orders of forms that the settings allow and that keep the promise."""
        orders: dict[tuple[Precision, ...], Margins] = {}
        for quick in (each for count in (1, 2) for each in combinations(compared, count)):
            if self._snapshot.settings.precision in ("fast", quick[0]):
                margins = choose_margins([compared[form] for form in quick], photos)
                if margins.agreement >= PROMISE:
                    orders[*quick, "full"] = margins
                else:
                    kept = f"keeps the top class on only {margins.agreement:.2%} of the photos"
                    self.reasons.append(f"with rechecks, {self._named(*quick)} {kept}")
        return orders

    def _quickest(
        self, orders: dict[tuple[Precision, ...], Margins], rows: int, photos: np.ndarray
    ) -> Rechecking | None:
        parts: list[dict[Precision, float]] = [
            {"full": 1.0},
            *(dict(zip(order, each.reached, strict=True)) for order, each in orders.items()),
        ]
        shares = np.array([[each.get(form, 0) for form in self._forms] for each in parts])
        hurdles = [1, *(_LEAST_SPEEDUP * _LEAST_FOR_A_SECOND_FORM ** (len(order) - 2) for order in orders)]
        executors = [executor for _, executor in self._forms.values()]
        timing = time_in_turns(executors, shares * np.c_[hurdles], self._snapshot, self._device, rows)
        self.is_clear, speedups = timing.is_clear, timing.seconds[0] / (shares @ timing.seconds)
        at = timing.winner or 1 + int(speedups[1:].argmax())
        order, margins = list(orders.items())[at - 1]
        self.reasons.append(
            f"{self._named(*order)} has {speedups[at]:.2f} times the speed of float32 here, rechecks "
            f"{margins.reached[1]:.0%}, and keeps about {margins.agreement:.1%} of top classes"
        )
        if not timing.winner:
            self.reasons[-1] += ", but saves too little of a call's time"
            return None
        return Rechecking(
            forms=tuple(self._forms[form][0] for form in order),
            margins=margins.values,
            agreement=margins.agreement,
            rechecked=margins.reached[1],
            speedup=speedups[at],
            photos=len(set(photos)),
            views=len(photos),
        )
