"""What a model whose preprocessing is unknown asks of its owner."""

import posixpath
import shlex
from typing import Any

from deployments.contract.manifest import Endpoint, Manifest
from deployments.contract.source import Source


def with_questions(manifest: Manifest, source: Source, for_callers: bool = True) -> Manifest:
    """Words each endpoint's question. Callers are given only paths within the models folder."""
    if not any(each.candidates for each in manifest.endpoints.values()):
        return manifest
    model, file = source.location, source.settings_file
    has_folder = model == posixpath.dirname(file)
    if for_callers:
        file = source.settings_name
        model = posixpath.dirname(file) or "." if has_folder else source.within_store(model)
    steps = f"run `tagserve calibrate {shlex.quote(model)} --write`" + " in the models folder" * for_callers
    # Where models share a folder, code counts only under the model's own name.
    script = f"{model}/train.py" if has_folder else f"{posixpath.splitext(file)[0]}_train.py"
    steps += "" if source.code else f", or copy its training code to {script}"

    def asking(endpoint: Endpoint) -> Endpoint:
        if not (endpoint.candidates and endpoint.recipe):
            return endpoint
        lines = " or ".join(f"`{line_for(each)}`" for each in endpoint.candidates)
        question = (
            f"{source.tag} answers no photos, because its preprocessing is unknown. "
            f"{endpoint.recipe.evidence} "
            f"To settle it, {steps}. Or put the line that matches its training in {file}: {lines}."
        )
        return endpoint.model_copy(update={"question": question})

    return manifest.model_copy(
        update={"endpoints": {name: asking(each) for name, each in manifest.endpoints.items()}}
    )


def line_for(settings: dict[str, Any]) -> str:
    return f"image: {{{in_words(settings)}}}"


def in_words(settings: dict[str, Any]) -> str:
    """Writes settings as YAML does within braces."""
    return ", ".join(
        f"{key}: {str(value).lower() if isinstance(value, bool) else value}"
        for key, value in settings.items()
    )
