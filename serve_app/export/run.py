"""Chooses the captures to export, and writes them."""

import json
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deployments.captures.folder import ABOUT, About, CaptureFolder
from deployments.captures.index import Index
from deployments.captures.records import LABELLED, Capture
from deployments.contract.errors import LoadError, TagserveError, cause_of
from deployments.machine.hardware import usable_cores
from serve_app.export import layout
from serve_app.export.layout import Exported
from serve_app.export.photos import Photo, fingerprints


@dataclass
class Outcome:
    exported: list[Exported] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    """The number of images, by cause."""
    unreadable: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Export:
    tag: str
    source: str
    target: Path
    since: str = ""
    with_feedback: bool = True
    gate_photos: str | None = None
    has_gate: bool = True

    def run(self) -> Outcome:
        """Writes the whole target or nothing."""
        try:
            if self.target.exists() and any(self.target.iterdir()):
                message = f"{self.target} is not empty, and its old labels might outlive their corrections."
                raise TagserveError("bad_request", f"{message} Name a new folder, or empty this one.")
            (index := Index(CaptureFolder(self.source, self.tag))).look()
            if not index.captures:
                message = f"{self.source} has no captures of {self.tag}."
                raise TagserveError("not_found", f"{message} Pass the folder that its `capture.to` names.")
            # A folder that exists may be a mount, or a shell's working folder, so it is not replaced.
            home = self.target if self.target.exists() else self.target.parent
            home.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".export-", dir=home) as scratch:
                outcome = self._write(index, Path(scratch, self.target.name))
                for made in list(Path(scratch).glob("*/*" if home == self.target else "*")):
                    made.rename(home / made.name)
            return outcome
        except OSError as error:
            message = f"{error.filename or self.target} can't be used: {cause_of(error)}."
            raise TagserveError("unavailable", f"{message} Check its path, room and permissions.") from None

    def _write(self, index: Index, draft: Path) -> Outcome:
        folder, outcome, chosen = index.folder, Outcome(), []
        about, gate = self._gate(folder)
        for capture in sorted(index.captures.values(), key=lambda each: each.time):
            damaged = [
                path for path, record in capture.files.items() if not record and path.endswith(".json")
            ]
            # It may have been the correction of the label that can be read.
            if damaged := [path for path in damaged if path.startswith(LABELLED)]:
                outcome.unreadable += [f"{path} is damaged. Mend or delete it." for path in damaged]
            elif capture.is_whole and (cause := self._why_not(capture, about.kind)):
                outcome.left_out[cause] += 1
            elif capture.is_whole:
                chosen.append(capture)
        labels = {each.label.label or "" for each in chosen if each.label}
        folders = layout.class_folders(labels) if about.kind not in ("text", "boxes") else {}

        def write(capture: Capture) -> Exported | str:
            """Returns what was written, or the cause if nothing was."""
            try:
                photo = Photo(folder.read(capture.image or ""), about.background)
                boxes = _boxes(folder, capture) if about.kind == "boxes" else None
            except FileNotFoundError:
                return "moved or deleted meanwhile"
            except TagserveError as error:
                outcome.unreadable.append(f"{capture.image}: {error}")
                return "unreadable"
            if photo.fingerprint in gate:
                return "among the gate's photos"
            label, (suffix, data) = capture.label.label if capture.label else None, photo.file()
            file = f"{folders.get(label or '', layout.IMAGES)}/{capture.id}.{suffix}"
            (draft / file).parent.mkdir(parents=True, exist_ok=True)
            (draft / file).write_bytes(data)
            return Exported(capture, file, photo.size, label, boxes)

        with ThreadPoolExecutor(usable_cores()) as threads:
            for each in threads.map(write, chosen):
                if isinstance(each, str):
                    outcome.left_out[each] += 1
                else:
                    outcome.exported.append(each)
        self._write_tables(draft, outcome.exported, folders)
        return outcome

    def _write_tables(self, draft: Path, exported: list[Exported], folders: dict[str, str]) -> None:
        if labelled := [each for each in exported if each.label is not None]:
            (draft / layout.LABELS_CSV).write_bytes(layout.labels_table(labelled).encode())
        if classes := {each.label for each in labelled} & folders.keys():
            in_keras_order = sorted(classes, key=lambda label: folders[label or ""])
            (draft / layout.LABELS_JSON).write_text(json.dumps(in_keras_order))
        if boxed := [each for each in exported if each.boxes is not None]:
            (draft / layout.COCO).write_text(json.dumps(layout.coco(self.tag, boxed)))

    def _why_not(self, capture: Capture, kind: str) -> str | None:
        label = capture.label
        if capture.is_discarded:
            return "discarded"
        if not (capture.sightings if kind == "boxes" else label):
            return "not labelled"
        if label and label.by == "caller" and not self.with_feedback:
            return "labelled only by a caller"
        if max(each.time for each in capture.files.values() if each) < self.since:
            return "older than --since"
        return None

    def _gate(self, folder: CaptureFolder) -> tuple[About, set[bytes]]:
        """Returns what the server has noted of the tag, and the fingerprints of the gate's photos."""
        try:
            about = folder.read_about()
        except (FileNotFoundError, ValueError):
            message = f"{self.tag}/{ABOUT} is missing or damaged. A server writes it while it serves the tag."
            raise LoadError(f"{message} Start one, or copy the file too.") from None
        if not (self.has_gate and (location := self.gate_photos or about.gate_photos)):
            return about, set()
        cause = "There is no image there."
        try:
            if found := fingerprints(location, about.background):
                return about, found
        except LoadError as error:
            cause = error.message
        raise LoadError(
            f"The gate's photos must be left out, but can't be read at {location}. {cause} "
            "Name a copy of them with --gate-photos, or pass --no-gate if the tag no longer has a gate."
        )


def _boxes(folder: CaptureFolder, capture: Capture) -> list[dict[str, Any]]:
    record = folder.read_json(capture.path_of(capture.sightings[0]))
    return list(record["served"]["prediction"].get("boxes", []))
