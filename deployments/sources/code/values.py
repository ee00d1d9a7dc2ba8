"""What the reader knows of a value in the author's code.

A value is a number, a string, None, a tuple or a dict of values, or one of the classes here.
"""

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from deployments.sources.code.cells import Place

Value = Any
Numbers = tuple[float, float, float]

_MOST_WAYS = 32
_DEEPEST_JOIN = 3


class TooIntricate(Exception):
    """The code would take more work to follow than its length warrants."""


@dataclass(frozen=True)
class Name:
    """Something from outside the code, by its dotted name. `a.B()` is what calling `a.B` gave."""

    dotted: str = "?"


UNKNOWN = Name()


@dataclass(frozen=True)
class Items:
    """A list, an array or a generator, of which every item is like this one."""

    item: Value


@dataclass(eq=False)
class Object:
    """A module, a class or an instance that the code defines."""

    attributes: dict[str, Value]
    is_class: bool = False


@dataclass(frozen=True)
class Pixels:
    """Images that hold `pixel * gain + offset` in each channel."""

    is_decoded: bool = False
    """Whether they are known to have started as 0..255. A stored array may hold anything."""
    gain: Numbers = (1, 1, 1)
    offset: Numbers = (0, 0, 0)
    is_float: bool = False
    is_transposed: bool = False
    color: str | None = None
    """`rgb`, `bgr` or `gray`. `rgb?` is as many channels as the file has, and `bgr?` is either order."""
    size: tuple[int, int] | None = None
    filter: str | None = None
    crop_fraction: float | None = None
    dataset: str | None = None
    """The folder whose subfolders name the classes."""
    has_step: bool = False
    places: dict[str, Place] = field(default_factory=dict, compare=False)
    """Where they were read, and where each topic was last touched."""

    @property
    def is_scaled(self) -> bool:
        return (self.gain, self.offset) != ((1, 1, 1), (0, 0, 0))

    @property
    def are_images(self) -> bool:
        """Whether they surely are. Any unknown number is carried along, in case it is divided by 255."""
        return self.is_decoded or self.has_step or all(1 / 300 < abs(each) < 1 / 50 for each in self.gain)

    def changed(self, topic: str, at: Place, **changes: Any) -> "Pixels":
        return replace(self, places=self.places | {topic: at}, **changes)

    def times(self, gain: Numbers, offset: Numbers, at: Place) -> "Pixels":
        gains = tuple(a * b for a, b in zip(self.gain, gain, strict=True))
        offsets = tuple(a * b + c for a, b, c in zip(self.offset, gain, offset, strict=True))
        return self.changed("scale", at, gain=gains, offset=offsets, is_float=True)

    def swapped(self, at: Place, if_unknown: str = "bgr?") -> "Pixels":
        color = {"rgb": "bgr", "rgb?": "bgr", "bgr": "rgb", "gray": "gray"}.get(self.color or "", if_unknown)
        return self.changed("color", at, color=color, gain=self.gain[::-1], offset=self.offset[::-1])

    def after_step(self, at: Place) -> "Pixels":
        return self if self.has_step else self.changed("step", at, has_step=True)


Images = frozenset[Pixels]
"""Images, with one `Pixels` for each way through the code that they may have taken."""


@dataclass
class Call:
    at: Place
    name: str
    arguments: list[Value]
    """For a method, its object comes first."""
    named: dict[str, Value]
    apply: Callable[..., Value]
    """Calls a value with some arguments."""

    def get(self, position: int | None, *names: str, default: Value = None) -> Value:
        if position is not None and position < len(self.arguments):
            return self.arguments[position]
        return next((self.named[name] for name in names if name in self.named), default)

    @property
    def first(self) -> Value:
        return self.get(0, "x", "src", "image", "images", "img", "dataset", "generator", default=UNKNOWN)

    def place_of(self, name: str) -> Place:
        """Returns the place of a named argument, or else that of the whole call."""
        keywords = self.at.node.keywords if isinstance(self.at.node, ast.Call) else []
        return next((Place(self.at.cell, each) for each in keywords if each.arg == name), self.at)

    def images(self, value: Value) -> Images:
        """Returns the images in a value. A pair is taken to hold the images first, and then their labels."""
        while not isinstance(value, frozenset):
            if isinstance(value, Object) and "__getitem__" in value.attributes:
                value = self.apply(value.attributes["__getitem__"], UNKNOWN)
                value = UNKNOWN if isinstance(value, Object) else value
            elif isinstance(value, Items):
                value = value.item
            elif isinstance(value, tuple | dict) and value:
                value = next(iter(value.values() if isinstance(value, dict) else value))
            else:
                return frozenset([Pixels()])
        return value

    def each(self, change: Callable[[Pixels], Pixels]) -> Images:
        """Returns the images in the first argument, changed."""
        return frozenset(map(change, self.images(self.first)))


def numbers(value: Value) -> Numbers | None:
    """Returns a constant as a number for each of three channels."""
    parts = value if isinstance(value, tuple) else (value,)
    if len(parts) in (1, 3) and all(isinstance(each, int | float) and abs(each) < 1e9 for each in parts):
        return float(parts[0]), float(parts[len(parts) // 2]), float(parts[-1])
    return None


def item_of(value: Value) -> Value:
    """Returns what a loop over the value gets."""
    if isinstance(value, Items):
        return value.item
    if isinstance(value, tuple):
        return join_all(value)
    return value if isinstance(value, frozenset | Object) else UNKNOWN


def join_all(values: Iterable[Value]) -> Value:
    return reduce(join, values, ())


def join(a: Value, b: Value, depth: int = 0) -> Value:
    """Returns a value that may be either. None and an empty list add nothing to images."""
    if a is b or _is_empty(b) or _is_empty(a):
        kept, other = (b, a) if _is_empty(a) else (a, b)
        # But a flag that may be None is no constant.
        return UNKNOWN if other is None and isinstance(kept, int | float | str) else kept
    if depth > _DEEPEST_JOIN:
        return UNKNOWN
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return tuple(join(*pair, depth + 1) for pair in zip(a, b, strict=True))
    if isinstance(a, Items) or isinstance(b, Items):
        return Items(join(item_of(a), item_of(b), depth + 1))
    if isinstance(a, frozenset) or isinstance(b, frozenset):
        ways = [each if isinstance(each, frozenset) else frozenset([Pixels()]) for each in (a, b)]
        return both if len(both := ways[0] | ways[1]) <= _MOST_WAYS else UNKNOWN
    if callable(a) and callable(b):
        return lambda call: join(call.apply(a, *call.arguments), call.apply(b, *call.arguments))
    return a if isinstance(a, int | float | str | Name) and a == b else UNKNOWN


def _is_empty(value: Value) -> bool:
    return value is None or (isinstance(value, tuple) and not value)
