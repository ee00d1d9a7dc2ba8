"""Writes loops over float32 vectors, and has LLVM compile them for this CPU.

Numba will not keep a block of sums in registers, which is what a matrix product's speed rests on.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import binding, ir

binding.initialize_native_target()
binding.initialize_native_asmprinter()

_FEATURES = binding.get_host_cpu_features()
_INTEGER, _SMALL, _FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()

Vector = Any


@dataclass(frozen=True)
class Registers:
    lanes: int
    count: int

    @staticmethod
    def here() -> "Registers":
        if _FEATURES.get("avx512f"):
            return Registers(lanes=16, count=32)
        return Registers(lanes=8, count=16)


@dataclass(frozen=True)
class Number:
    """An integer, or the address of a float, that is known only when the code runs."""

    builder: Any
    value: Any

    def __add__(self, other: "Number | int") -> "Number":
        if self.value.type.is_pointer:
            return Number(self.builder, self.builder.gep(self.value, [_integer(other)]))
        return self._with(self.builder.add, other)

    def __mul__(self, other: "Number | int") -> "Number":
        return self._with(self.builder.mul, other)

    def __floordiv__(self, other: int) -> "Number":
        return self._with(self.builder.udiv, other)

    def __mod__(self, other: int) -> "Number":
        return self._with(self.builder.urem, other)

    def __and__(self, other: "Number") -> "Number":
        return self._with(self.builder.and_, other)

    def within(self, size: int) -> "Number":
        """Whether it is at least 0 and below `size`."""
        return Number(self.builder, self.builder.icmp_unsigned("<", self.value, _integer(size)))

    def given(self) -> "Number":
        """Whether an address is not null."""
        return Number(self.builder, self.builder.icmp_unsigned("!=", self.value, self.value.type(None)))

    def choose(self, if_so: "Number | int", if_not: "Number | int") -> "Number":
        return Number(self.builder, self.builder.select(self.value, _integer(if_so), _integer(if_not)))

    def _with(self, operation: Any, other: "Number | int") -> "Number":
        return Number(self.builder, operation(self.value, _integer(other)))


def _integer(number: Number | int) -> Any:
    return number.value if isinstance(number, Number) else _INTEGER(number)


class Function:
    """A function being written, which takes addresses of floats. Its methods append to its body."""

    def __init__(self, arguments: int, lanes: int) -> None:
        self._module, self._vector = ir.Module(), ir.VectorType(_FLOAT, lanes)
        kind = ir.FunctionType(ir.VoidType(), [_FLOAT.as_pointer()] * arguments)
        function = ir.Function(self._module, kind, "run")
        self._builder = ir.IRBuilder(function.append_basic_block())
        self.arguments = [Number(self._builder, each) for each in function.args]
        self.zero = self._vector(None)

    @contextmanager
    def loop(self, count: Number | int, carried: list[Vector] | None = None) -> Iterator[Number]:
        """Writes a loop that runs at least once. Values in `carried` reach the next pass, and the end."""
        builder, carried = self._builder, carried or []
        before, body = builder.block, builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        firsts = [_INTEGER(0), *carried]
        index, *carried[:] = currents = [builder.phi(first.type) for first in firsts]
        yield Number(builder, index)
        following = builder.add(index, _INTEGER(1))
        for current, first, then in zip(currents, firsts, [following, *carried], strict=True):
            current.add_incoming(first, before)
            current.add_incoming(then, builder.block)
        after = builder.append_basic_block()
        builder.cbranch(builder.icmp_unsigned("<", following, _integer(count)), body, after)
        builder.position_at_end(after)

    def load(self, address: Number) -> Vector:
        return self._builder.load(self._builder.bitcast(address.value, self._vector.as_pointer()), align=4)

    def store(self, vector: Vector, address: Number) -> None:
        self._builder.store(vector, self._builder.bitcast(address.value, self._vector.as_pointer()), align=4)

    def broadcast(self, address: Number) -> Vector:
        """Loads one float into every lane."""
        first = self._builder.insert_element(self.zero, self._builder.load(address.value), _SMALL(0))
        return self._builder.shuffle_vector(first, self.zero, ir.VectorType(_SMALL, self._vector.count)(None))

    def prefetch(self, address: Number) -> None:
        """Prefetches into the L2 cache, for reading. An address beyond the array does no harm."""
        kind = ir.FunctionType(ir.VoidType(), [address.value.type, _SMALL, _SMALL, _SMALL])
        fetch = self._module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        self._builder.call(fetch, [address.value, _SMALL(0), _SMALL(2), _SMALL(1)])

    def add(self, left: Vector, right: Vector) -> Vector:
        return self._builder.fadd(left, right, flags=["contract", "nsz"])

    def multiply_add(self, left: Vector, right: Vector, onto: Vector) -> Vector:
        return self.add(self._builder.fmul(left, right, flags=["contract"]), onto)

    def weighted_sum(self, weights: Sequence[float], vectors: Sequence[Vector]) -> Vector:
        total = self.zero
        for weight, vector in zip(weights, vectors, strict=True):
            if weight:
                total = self.multiply_add(self._vector([float(weight)] * self._vector.count), vector, total)
        return total

    def at_least(self, vector: Vector, floor: Vector) -> Vector:
        return self._builder.select(self._builder.fcmp_ordered("<", vector, floor), floor, vector)

    def compile(self) -> Callable[..., None]:
        """Compiles the function into a callable that runs without the GIL."""
        self._builder.ret_void()
        machine = binding.Target.from_default_triple().create_target_machine(
            binding.get_host_cpu_name(), _FEATURES.flatten(), jit=True
        )
        # It gets a context of its own, since LLVM's shared one is not thread-safe.
        context = binding.create_context()
        engine = binding.create_mcjit_compiler(binding.parse_assembly(str(self._module), context), machine)
        engine.finalize_object()
        kind = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(self.arguments))
        compiled: Any = kind(engine.get_function_address("run"))
        compiled.owners = engine, context
        return compiled  # type: ignore[no-any-return]
