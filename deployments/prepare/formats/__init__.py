"""The kinds of model file. Importing this loads none of their libraries."""

from pathlib import Path
from types import ModuleType

from deployments.contract.errors import LoadError, listing
from deployments.contract.settings import Settings
from deployments.machine.switches import plugged_in
from deployments.prepare.companions import choose_companions
from deployments.prepare.formats import keras, onnx, saved_model, tf1_graph, tfjs, tflite
from deployments.prepare.formats.archives import unpack
from deployments.prepare.formats.base import Converted, Incomplete, ModelFormat, head_of, only, several
from deployments.prepare.formats.names import is_archive, why_nothing_opens

# Export tools leave several forms of one model side by side, so the most complete comes first.
_FORMATS: list[ModelFormat] = [
    saved_model.FORMAT,
    keras.FORMAT,
    tf1_graph.FORMAT,
    tfjs.FORMAT,
    onnx.FORMAT,
    tflite.FORMAT,
]


def all_formats() -> list[ModelFormat]:
    return [*_FORMATS, *plugged_in("FORMATS")]


def find_format(name: str) -> ModelFormat:
    return next(each for each in all_formats() if each.name == name)


def recognise(head: bytes) -> ModelFormat | None:
    return next((each for each in all_formats() if each.recognises(head)), None)


def is_lfs_pointer(head: bytes) -> bool:
    return head.startswith(b"version https://git-lfs")


def convert(
    folder: Path, settings: Settings, module: ModuleType | None, out: Path
) -> tuple[ModelFormat, Converted]:
    found: dict[ModelFormat | None, list[Path]] = {}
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
            converted = each.convert(found[each], settings, module, out)
        except Incomplete as error:
            problem = problem or error.message
            continue
        later = all_formats()[all_formats().index(each) + 1 :]
        others = [path.name for other in later for path in found.get(other, [])]
        if others := others + [path.name for path in found.get(None, []) if path.suffix in (".pt", ".pth")]:
            converted.warnings.append(
                f"{listing(others)} is not served, since a model in another format ({converted.format}) "
                "lies beside it. To serve both, give each its own folder."
            )
        return each, converted
    if archives := [path for paths in found.values() for path in paths if is_archive(path.name)]:
        return _convert_archive(only(archives), settings, module, out)
    raise LoadError(problem or why_nothing_opens(folder))


def _convert_archive(
    path: Path, settings: Settings, module: ModuleType | None, out: Path
) -> tuple[ModelFormat, Converted]:
    unpack(path, root := path.with_name(".unpacked"))
    files = sorted(each for each in root.rglob("*") if each.is_file())
    homes = {each.parent for each in files if recognise(head_of(each))}
    if not homes:
        why = why_nothing_opens(min(files, key=lambda each: len(each.parts)).parent if files else root)
        raise LoadError(f"{path.name} holds no model that can be served. {why}")
    outermost = sorted(home for home in homes if len(home.parts) == min(len(each.parts) for each in homes))
    if all(home.name.isdecimal() and home.parent == outermost[0].parent for home in outermost):
        outermost = [max(outermost, key=lambda home: int(home.name))]
    if len(outermost) > 1:
        raise several(home.relative_to(root) for home in outermost)
    (home,) = outermost
    around = {each.name: each for each in files if home.is_relative_to(each.parent)}
    around |= {each.name: each for each in files if each.parent == home}
    anywhere = {each.name: each for each in files} | around
    chosen = [*choose_companions(anywhere, pictures=False), *choose_companions(around)]
    companions = {name: anywhere[name].read_bytes() for name in chosen}
    model_format, converted = convert(home, settings, module, out)
    converted.companions |= companions
    if others := sorted(each.relative_to(root) for each in homes - {home}):
        served = home.relative_to(root) if home != root else "its top folder"
        converted.warnings.append(
            f"Of {path.name}, the model in {served} is served, and not what is in {listing(others)}. "
            "To choose, unpack it yourself."
        )
    if "model.yaml" in around:
        converted.warnings.append(
            f"The model.yaml inside {path.name} is not read. Put it beside the archive."
        )
    return model_format, converted
