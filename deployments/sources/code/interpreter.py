"""Follows values through the author's code, taking both sides of each `if` and each loop once.

Nothing is imported or run: this works only on syntax trees, with the values of `values.py`.
"""

import ast
import posixpath
from collections import ChainMap
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from deployments.sources.code.cells import Cell, Place
from deployments.sources.code.library import rule_for
from deployments.sources.code.operators import arithmetic, indexed
from deployments.sources.code.uses import Uses
from deployments.sources.code.values import (
    UNKNOWN,
    Call,
    Items,
    Name,
    Object,
    TooIntricate,
    Value,
    item_of,
    join,
    join_all,
)

_STEPS_PER_CHARACTER, _LEAST_STEPS = 1, 50_000
_DEEPEST_CALL = 12
_LONGEST_TUPLE = 16
_LONGEST_NAME = 200
GROWS = ("append", "extend", "insert")


@dataclass
class Frame:
    cell: Cell
    names: ChainMap[str, Value]
    results: list[Value] = field(default_factory=list)
    is_unsure: bool = False
    """Whether it is in a branch that may not be taken."""

    def inner(self) -> "Frame":
        return replace(self, names=self.names.new_child())


@dataclass(eq=False)
class Function:
    interpreter: "Interpreter"
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    frame: Frame
    bound: tuple[Value, ...] = ()

    def __call__(self, call: Call) -> Value:
        return self.interpreter.enter(self, [*self.bound, *call.arguments], call.named)


class Interpreter:
    def __init__(self, files: dict[str, list[Cell]], uses: Uses) -> None:
        self._files, self._uses = files, uses
        self._by_stem: dict[str, list[str]] = {}
        for name in (name for name in files if name.endswith(".py")):
            self._by_stem.setdefault(posixpath.basename(name)[:-3], []).append(name)
        self._modules: dict[str, Object] = {}
        self._uncalled: dict[ast.AST, Function | None] = {}
        self._active: list[ast.AST] = []
        characters = sum(len(cell.text) for cells in files.values() for cell in cells)
        self._steps = _LEAST_STEPS + _STEPS_PER_CHARACTER * characters

    def follow(self) -> None:
        """Follows each file from its top, and then the functions that nothing called, such as a web app's."""
        for name in self._files:
            self._module(name)
        for node in reversed(list(self._uncalled)):  # callers mostly stand below what they call
            if function := self._uncalled[node]:
                self.enter(function, [], {})

    def enter(self, function: Function, arguments: list[Value], named: dict[str, Value]) -> Value:
        node, spec = function.node, function.node.args
        if node in self._active or len(self._active) > _DEEPEST_CALL:
            return UNKNOWN
        self._uncalled[node] = None
        frame = Frame(function.frame.cell, function.frame.names.new_child())
        ordered = spec.posonlyargs + spec.args
        defaults = dict(zip(ordered[::-1], spec.defaults[::-1], strict=False))
        defaults |= {name: each for name, each in zip(spec.kwonlyargs, spec.kw_defaults, strict=True) if each}
        for at, name in enumerate(ordered + spec.kwonlyargs):
            usual = self._value(defaults[name], function.frame) if name in defaults else UNKNOWN
            given = named.get(name.arg, UNKNOWN if "**" in named else usual)
            frame.names[name.arg] = arguments[at] if at < min(len(arguments), len(ordered)) else given
        self._active.append(node)
        if isinstance(node, ast.Lambda):
            frame.results.append(self._value(node.body, frame))
        else:
            self._block(node.body, frame)
        self._active.pop()
        return join_all(frame.results)

    def _module(self, name: str) -> Object:
        if name not in self._modules:
            module = self._modules[name] = Object({"__name__": "__main__"})
            for cell in self._files[name]:
                self._block(cell.tree.body, Frame(cell, ChainMap(module.attributes)))
        return self._modules[name]

    def _imported(self, dotted: str, cell: Cell) -> Value:
        """Returns the author's own module of that name, or else a `Name`."""
        path = dotted.replace(".", "/") + ".py"
        own = [
            each
            for each in self._by_stem.get(dotted.rpartition(".")[2], ())
            if f"/{each}".endswith(f"/{path}")
        ]
        own = [each for each in own if each == posixpath.join(posixpath.dirname(cell.file), path)] or own
        return self._module(own[0]) if len(own) == 1 and own != [cell.file] else Name(dotted)

    def _spend(self, steps: int = 1) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise TooIntricate

    def _block(self, statements: Iterable[ast.stmt], frame: Frame) -> bool:
        """Follows statements, and says whether they end in a `return` or the like."""
        return any(self._statement(each, frame) for each in statements)

    def _statement(self, node: ast.stmt, frame: Frame) -> bool:
        self._spend()
        match node:
            case ast.Expr(value):
                result = self._value(value, frame)
                if node is frame.cell.tree.body[-1]:  # a notebook shows its cell's last value
                    self._uses.shown(frame.cell, result)
            case ast.Assign(targets, value):
                result = self._value(value, frame)
                for target in targets:
                    self._assign(target, result, frame)
            case ast.AnnAssign(target, value=ast.expr() as value):
                self._assign(target, self._value(value, frame), frame)
            case ast.AugAssign(target, op, value):
                self._assign(target, self._operate(node, target, op, value, frame), frame)
            case ast.Return() | ast.Raise() | ast.Continue() | ast.Break():
                if isinstance(node, ast.Return) and node.value:
                    frame.results.append(self._value(node.value, frame))
                return True
            case ast.If(test, body, orelse):
                return self._branch(self._truth(test, frame), body, orelse, frame)
            case ast.For(target, items, body):
                self._assign(target, item_of(self._value(items, frame)), frame)
                self._block(body, frame)
            case ast.While(body=body):
                self._block(body, frame)
            case ast.With(items, body):
                for item in items:
                    self._assign(item.optional_vars, self._value(item.context_expr, frame), frame)
                return self._block(body, frame)
            case ast.Try(body, orelse=orelse, finalbody=final):
                return self._block([*body, *orelse, *final], frame)
            case ast.Match(cases=cases):
                for each in cases:
                    self._branch(None, each.body, [], frame)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                frame.names[name] = function = Function(self, node, frame)
                self._uncalled.setdefault(node, function)
            case ast.ClassDef(name, bases, body=body):
                self._block(body, inner := frame.inner())
                parents = (self._value(base, frame) for base in bases)
                inherited = next((each.attributes for each in parents if isinstance(each, Object)), {})
                self._spend(len(inherited))
                frame.names[name] = Object(inherited | dict(inner.names.maps[0]), is_class=True)
            case ast.Import(names):
                for alias in names:
                    dotted = alias.name if alias.asname else alias.name.partition(".")[0]
                    frame.names[alias.asname or dotted] = self._imported(dotted, frame.cell)
            case ast.ImportFrom(module, names):
                found = self._imported(module or "", frame.cell)
                for alias in names:
                    if not isinstance(found, Object):
                        dotted = f"{module or ''}.{alias.name}".lstrip(".")
                        frame.names[alias.asname or alias.name] = self._imported(dotted, frame.cell)
                    elif alias.name == "*":
                        self._spend(len(found.attributes))
                        frame.names.update(dict(found.attributes))
                    else:
                        frame.names[alias.asname or alias.name] = self._attribute(found, alias.name)
        return False

    def _branch(self, truth: bool | None, body: list[ast.stmt], orelse: list[ast.stmt], frame: Frame) -> bool:
        if truth is not None:
            return self._block(body if truth else orelse, frame)
        sides = [replace(frame.inner(), is_unsure=True) for _ in range(2)]
        going_on = [
            side for side, block in zip(sides, (body, orelse), strict=True) if not self._block(block, side)
        ]
        for name in {name for side in going_on for name in side.names.maps[0]}:
            self._spend()
            frame.names[name] = join_all(side.names[name] for side in going_on if name in side.names)
        return not going_on

    def _truth(self, test: ast.expr, frame: Frame) -> bool | None:
        value = self._value(test, frame)
        return (
            bool(value) if value is None or isinstance(value, int | float | str) or callable(value) else None
        )

    def _assign(self, target: ast.expr | None, value: Value, frame: Frame) -> None:
        match target:
            case ast.Name(name):
                frame.names[name] = value
            case ast.Tuple(parts) | ast.List(parts):
                fits = isinstance(value, tuple) and len(value) == len(parts)
                for at, part in enumerate(parts):
                    self._assign(part, value[at] if fits else item_of(value), frame)
            case ast.Attribute(owner, name) if isinstance(found := self._value(owner, frame), Object):
                before = found.attributes.get(name, ()) if frame.is_unsure else ()
                found.attributes[name] = join(before, value)
            case ast.Subscript(owner, ast.Constant(str() as key)):
                before = self._value(owner, frame)
                kept = before if isinstance(before, dict) and len(before) < _LONGEST_TUPLE else {}
                self._assign(owner, kept | {key: value}, frame)
            case ast.Subscript(owner):
                if isinstance(value, frozenset):  # the array's type is not known
                    value = frozenset(replace(each, is_float=True) for each in value)
                self._grow(owner, value, frame)

    def _grow(self, target: ast.expr, item: Value, frame: Frame) -> None:
        """Adds an item to a list or an array, in the scope that holds it."""
        before = self._value(target, frame)
        grown = Items(item if isinstance(before, Name) else join(item_of(before), item))
        if isinstance(target, ast.Name):
            next((each for each in frame.names.maps if target.id in each), frame.names)[target.id] = grown
        else:
            self._assign(target, grown, frame)

    def _value(self, node: ast.expr, frame: Frame) -> Value:
        self._spend()
        match node:
            case ast.Constant(value):
                if type(value) is int:
                    return float(value) if abs(value) < 1e9 else UNKNOWN
                return value if value is None or isinstance(value, bool | float | str) else UNKNOWN
            case ast.Name(name):
                return frame.names.get(name, Name(name))
            case ast.Attribute(owner, name):
                return self._attribute(self._value(owner, frame), name)
            case ast.Call():
                return self._call(node, frame)
            case ast.BinOp(left, op, right):
                return self._operate(node, left, op, right, frame)
            case ast.UnaryOp(ast.USub(), operand):
                return self._operate(node, ast.Constant(0), ast.Sub(), operand, frame)
            case ast.UnaryOp(ast.Not(), operand):
                return UNKNOWN if (truth := self._truth(operand, frame)) is None else not truth
            case ast.Compare(left, [op], [right]):
                return self._compare(node, self._value(left, frame), op, self._value(right, frame), frame)
            case ast.Tuple(parts) | ast.List(parts):
                values = tuple(self._value(part, frame) for part in parts)
                return values if len(values) <= _LONGEST_TUPLE else Items(join_all(values))
            case ast.Dict(keys, parts):
                names = (
                    getattr(key, "value", None) if isinstance(key, ast.Constant) else "**" for key in keys
                )
                pairs = zip(map(str, names), (self._value(part, frame) for part in parts), strict=True)
                return dict(pairs) if len(keys) <= 2 * _LONGEST_TUPLE else UNKNOWN
            case ast.Subscript(owner, index):
                return self._subscript(node, self._value(owner, frame), index, frame)
            case ast.IfExp(test, body, orelse):
                truth = self._truth(test, frame)
                sides = (body, orelse) if truth is None else (body if truth else orelse,)
                return join_all(self._value(side, frame) for side in sides)
            case ast.ListComp(item, loops) | ast.GeneratorExp(item, loops) | ast.DictComp(_, item, loops):
                inner = frame.inner()
                for loop in loops:
                    self._assign(loop.target, item_of(self._value(loop.iter, inner)), inner)
                return Items(self._value(item, inner))
            case ast.Lambda():
                return Function(self, node, frame)
            case ast.Yield(ast.expr() as value):
                frame.results.append(Items(self._value(value, frame)))
            case ast.Await(value) | ast.Starred(value):
                return self._value(value, frame)
            case ast.JoinedStr(parts):  # it may print the classes
                for part in (each for each in parts if isinstance(each, ast.FormattedValue)):
                    self._uses.shown(frame.cell, self._value(part.value, frame))
        return UNKNOWN

    def _calling(self, at: Place, name: str, arguments: list[Value], named: dict[str, Value]) -> Call:
        def apply(callee: Value, *given: Value) -> Value:
            return self._invoke(callee, self._calling(at, "?", list(given), {}))

        return Call(at, name, arguments, named, apply)

    def _operate(
        self, node: ast.expr | ast.stmt, left: ast.expr, op: ast.operator, right: ast.expr, frame: Frame
    ) -> Value:
        operands = [self._value(left, frame), self._value(right, frame)]
        result = arithmetic(self._calling(Place(frame.cell, node), "?", operands, {}), type(op))
        return self._uses.made(result)

    def _compare(self, node: ast.expr, left: Value, op: ast.cmpop, right: Value, frame: Frame) -> Value:
        plain = [each is None or isinstance(each, int | float | str) for each in (left, right)]
        is_same = isinstance(op, ast.Eq | ast.Is)
        if (
            isinstance(op, ast.Eq | ast.Is | ast.NotEq | ast.IsNot)
            and plain[1]
            and (plain[0] or callable(left))
        ):
            return (left == right) == is_same
        if isinstance(left, frozenset):
            return frozenset(each.after_step(Place(frame.cell, node)) for each in left)
        return UNKNOWN

    def _attribute(self, owner: Value, name: str) -> Value:
        if isinstance(owner, Object):
            return owner.attributes.get(name, Name(f"?.{name}"))
        if isinstance(owner, frozenset | Items | dict) and name in ("values", "data", "images", "T"):
            return owner
        if isinstance(owner, frozenset | Items):
            return Name(f"?.dataset.{name[:_LONGEST_NAME]}")
        dotted = owner.dotted if isinstance(owner, Name) and len(owner.dotted) < _LONGEST_NAME else "?"
        return Name(f"{dotted}.{name[:_LONGEST_NAME]}")

    def _subscript(self, node: ast.expr, owner: Value, index: ast.expr, frame: Frame) -> Value:
        key = self._value(index, frame)
        if isinstance(owner, dict):
            return owner.get(key, UNKNOWN) if isinstance(key, str) else join_all(owner.values())
        if isinstance(owner, tuple) and isinstance(key, float) and -len(owner) <= key < len(owner):
            return owner[int(key)]
        if isinstance(owner, tuple) and isinstance(index, ast.Slice):
            return Items(item_of(owner))
        is_list = isinstance(owner, tuple) or (
            isinstance(owner, Items) and not isinstance(owner.item, frozenset)
        )
        if not isinstance(index, ast.Tuple) and (is_list or not isinstance(owner, frozenset | Items)):
            return owner if isinstance(index, ast.Slice) else item_of(owner)
        axes = index.elts if isinstance(index, ast.Tuple) else [index]
        return indexed(self._calling(Place(frame.cell, node), "?", [owner], {}), list(map(ast.unparse, axes)))

    def _call(self, node: ast.Call, frame: Frame) -> Value:
        arguments, named = [self._value(each, frame) for each in node.args], dict[str, Value]()
        for keyword in node.keywords:
            value = self._value(keyword.value, frame)
            named |= (
                {keyword.arg: value} if keyword.arg else value if isinstance(value, dict) else {"**": value}
            )
        call = self._calling(Place(frame.cell, node), "?", arguments, named)
        if not isinstance(node.func, ast.Attribute):
            return self._invoke(self._value(node.func, frame), call)
        owner, call.name = self._value(node.func.value, frame), f".{node.func.attr}"
        if node.func.attr in GROWS and arguments and owner != Name("numpy"):
            added = item_of(arguments[0]) if node.func.attr == "extend" else arguments[-1]
            self._grow(node.func.value, added, frame)
            return None
        is_library = isinstance(owner, Name) and not ("?" in owner.dotted or "(" in owner.dotted)
        callee = self._attribute(owner, node.func.attr)
        if is_library or isinstance(owner, Object):
            return self._invoke(callee, call)
        if isinstance(owner, Name) and self._uses.uses(replace(call, name=callee.dotted)):
            return UNKNOWN
        name = callee.dotted if isinstance(owner, Name) and "VideoCapture" in owner.dotted else call.name
        return self._uses.made(rule_for(name)(replace(call, name=name, arguments=[owner, *arguments])))

    def _invoke(self, callee: Value, call: Call) -> Value:
        self._spend()
        if isinstance(callee, Object) and callee.is_class:
            return self._instance(callee, call)
        if isinstance(callee, Object):
            callee = callee.attributes.get(
                "__call__", Name("?.model" if "forward" in callee.attributes else "?")
            )
        if callable(callee):
            return callee(call)
        call = replace(call, name=callee.dotted if isinstance(callee, Name) else "?")
        if self._uses.uses(call):
            return self._uses.loaded(call)
        return self._uses.made(rule_for(call.name)(call))

    def _instance(self, of: Object, call: Call) -> Object:
        self._spend(len(of.attributes))
        instance = Object({})
        for name, value in of.attributes.items():
            is_method = isinstance(value, Function) and [each.arg for each in value.node.args.args[:1]] == [
                "self"
            ]
            instance.attributes[name] = replace(value, bound=(instance,)) if is_method else value
        if "__init__" in instance.attributes:
            self._invoke(instance.attributes["__init__"], call)
        return instance
