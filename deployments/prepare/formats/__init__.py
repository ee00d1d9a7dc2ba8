"""The kinds of model file. Importing this loads none of their libraries."""

from pathlib import Path
from types import ModuleType

from deployments.contract.errors import LoadError
from deployments.contract.settings import Settings
from deployments.machine.switches import plugged_in
from deployments.prepare.formats import keras, saved_model, tf1_graph
from deployments.prepare.formats.base import Converted, Format, Incomplete, head_of
from deployments.prepare.formats.names import why_nothing_opens

# Export tools leave several forms of one model side by side, so the most complete comes first.
_FORMATS: list[Format] = [saved_model.FORMAT, keras.FORMAT, tf1_graph.FORMAT]


def all_formats() -> list[Format]:
    return [*_FORMATS, *plugged_in("FORMATS")]


def find_format(name: str) -> Format:
    return next(each for each in all_formats() if each.name == name)


def recognise(head: bytes) -> Format | None:
    return next((each for each in all_formats() if each.recognises(head)), None)


def is_lfs_pointer(head: bytes) -> bool:
    return head.startswith(b"version https://git-lfs")


def convert(
    folder: Path, settings: Settings, module: ModuleType | None, out: Path
) -> tuple[Format, Converted]:
    found: dict[Format | None, list[Path]] = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        if is_lfs_pointer(head := head_of(path)):
            raise LoadError(
                f"{path.name} is a Git LFS pointer, not the file itself. "
                "Run `git lfs pull` in its repository, then copy it again."
            )
        if path.parent == folder:
            found.setdefault(recognise(head), []).append(path)
    problem = None
    for each in filter(found.get, all_formats()):
        try:
            return each, each.convert(found[each], settings, module, out)
        except Incomplete as error:
            problem = problem or error.message
    raise LoadError(problem or why_nothing_opens(folder))
