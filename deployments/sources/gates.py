"""Turns the `evaluation` of a settings file into its tag's gate."""

import posixpath

from deployments.contract.settings import EvaluationSettings
from deployments.machine.store import Store


def located(store: Store, folder: str, gate: EvaluationSettings) -> EvaluationSettings:
    """Returns the gate with its paths, which are relative to `folder`, as `open_store` takes them."""
    scheme, is_uri, _ = store.location.partition("://")

    def locate(name: str | None) -> str | None:
        if name is None or "://" in name:
            return name
        path = posixpath.normpath(posixpath.join(folder, name.replace("\\", "/")))
        return f"{scheme}://{path}" if is_uri and not name.startswith("/") else path

    return gate.model_copy(update={"photos": locate(gate.photos), "labels": locate(gate.labels)})


def adopted(
    store: Store, folder: str, file: str, gate: EvaluationSettings
) -> tuple[EvaluationSettings, str | None]:
    """Returns the gate in `file` as that of the tag in `folder`, with advice if it belongs elsewhere.

    A gate in the wrong file counts all the same, since to pass it over would let any version through.
    """
    above, tag = posixpath.split(folder)
    name = file.removeprefix(f"{above}/")
    if name in (f"{tag}/model.yaml", f"{tag}/model.yml"):
        return located(store, folder, gate), None
    if "/" not in name:  # its author may have meant paths from either folder
        try:
            store.entry(f"{folder}/{gate.photos}")
        except OSError:
            folder = above
    advice = f"The gate is in {name}, where it is easily lost. Move its `evaluation` to {tag}/model.yaml."
    return located(store, folder, gate), advice
