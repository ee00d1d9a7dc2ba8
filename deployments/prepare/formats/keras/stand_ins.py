"""What takes the place of layers whose own code is not in the file, or must not run."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from deployments.contract.errors import LoadError, suggestion
from deployments.contract.settings import Settings
from deployments.machine.libraries import tensorflow
from deployments.prepare.formats.keras.arithmetic import read_arithmetic
from deployments.prepare.formats.keras.files import holds_code, layers

_LOSS = re.compile(r"CTC|[Cc]tc|Loss|loss")
# Keras's layers that only act in training. RandomCrop goes on to crop the centre.
_IDLE = re.compile(
    r"Random[A-Z]\w+|RandAugment|AugMix|CutMix|MixUp|\w*Dropout(\dD)?|GaussianNoise|ActivityRegularization"
)


class StandIns:
    def __init__(self, config: dict[str, Any], settings: Settings, custom: dict[str, Any]) -> None:
        """`custom` is what the user's module defines."""
        self._settings = settings
        self._custom = custom
        every = list(layers(config))
        self._loss_classes = {
            each["class_name"] for each in every if _LOSS.search(each["class_name"])
        } - custom.keys()
        names = [each["config"].get("name") for each in every if each["class_name"] == "Lambda"]
        for layer, function in settings.lambdas.items():
            if layer not in names:
                raise LoadError(
                    f"lambdas: the model has no Lambda layer {layer!r}.{suggestion(layer, names)}"
                )
            if function not in custom:
                raise LoadError(
                    f"lambdas: the file under `module` defines no function {function!r}. Add it there."
                )
        self.notes: list[str] = []

    def function_for(self, layer: dict[str, Any]) -> Callable[..., Any] | None:
        """Returns what replaces a Lambda layer's code: the user's function, or its own plain arithmetic."""
        own = layer["config"]
        if layer["class_name"] != "Lambda":
            return None
        if own.get("name") in self._settings.lambdas:
            function: Callable[..., Any] = self._custom[self._settings.lambdas[own["name"]]]
            return function
        stored = own.get("function")
        if isinstance(stored, dict):
            inner = stored.get("config")
            stored = stored.get("items") or (inner.get("code") if isinstance(inner, dict) else None)
        code = stored[0] if isinstance(stored, list) and stored else stored
        return read_arithmetic(code) if isinstance(code, str) else None

    @contextmanager
    def in_place(self, keras: Any) -> Iterator[None]:
        original = keras.layers.Lambda.from_config

        def from_config(own: dict[str, Any], *more: Any, **named: Any) -> Any:
            function = self.function_for({"class_name": "Lambda", "config": own})
            if function is None:
                if holds_code(own) and not self._settings.trust_code:
                    raise LoadError(
                        f"The layer {own.get('name')!r} holds Python code. Set `trust_code` or `lambdas`."
                    )
                return original(own, *more, **named)
            kept = {key: own[key] for key in ("name", "dtype", "batch_input_shape") if own.get(key)}
            return keras.layers.Lambda(function, arguments=own.get("arguments"), **kept)

        losses = {name: self._loss_layer(keras, name) for name in self._loss_classes}
        # Keras has no other way to build a Lambda layer without unmarshalling its code.
        replaced = patch.object(keras.layers.Lambda, "from_config", from_config)
        with replaced, keras.utils.custom_object_scope(losses | self._custom), ExitStack() as stack:
            idle = [getattr(keras.layers, name) for name in dir(keras.layers) if _IDLE.fullmatch(name)]
            for layer, lenient in [(each, _leniently(keras, each)) for each in dict.fromkeys(idle)]:
                stack.enter_context(patch.object(layer, "from_config", lenient))
            yield

    def _loss_layer(self, keras: Any, name: str) -> type:
        """Makes a stand-in for a loss layer, such as `CTCLayer`, which only passes the scores on."""

        def call(layer: Any, *tensors: Any, **named: Any) -> Any:
            given = [each for each in tensorflow().nest.flatten([tensors, named]) if hasattr(each, "shape")]
            *others, scores = sorted(given, key=lambda each: len(each.shape))
            if not others or len(others[-1].shape) == len(scores.shape):
                raise ValueError(f"Unknown layer: {name}")
            if (
                note := f"The layer {layer.name!r} is taken to compute only a loss, and is left out."
            ) not in self.notes:
                self.notes.append(note)
            return scores

        def from_config(cls: Any, own: dict[str, Any]) -> Any:
            return cls(name=own.get("name"))

        return type(name, (keras.layers.Layer,), {"call": call, "from_config": classmethod(from_config)})


def _leniently(keras: Any, layer: Any) -> Callable[..., Any]:
    """Returns a `from_config` that survives arguments of another Keras, which serving has no use for."""
    original = layer.from_config

    def call(self: Any, inputs: Any) -> Any:
        return tensorflow().cast(inputs, self.compute_dtype)

    def from_config(own: dict[str, Any]) -> Any:
        try:
            return original(dict(own))
        except (TypeError, ValueError):
            kept = {key: own[key] for key in ("name", "batch_input_shape") if own.get(key)}
            if layer.__name__ == "RandomCrop":
                return layer(own["height"], own["width"], **kept)
            return type(layer.__name__, (keras.layers.Layer,), {"call": call})(**kept)

    return from_config
