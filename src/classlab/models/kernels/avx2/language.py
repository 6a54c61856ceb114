"""What kernels are written in: Python that records LLVM's instructions where it would compute.

A kernel's body runs once, on stand-ins. So `for i in loop(n)` becomes a loop, and Python's own `for` is unrolled.
Nothing checks an index: a kernel's caller answers for its shapes.
"""

import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

from llvmlite import ir

INTEGER, FLOAT, POINTER = ir.IntType(64), ir.FloatType(), ir.PointerType()
REGISTER = 8  # floats
LANES = 16  # two registers, or a line of the cache

recorder: ContextVar[ir.IRBuilder] = ContextVar("recorder")

type Index = Number | int


@dataclass
class Number:
    """An integer, a float, or a vector of floats. A right operand is converted to the kind of the left."""

    value: ir.Value

    def like(self, other: Number | float) -> ir.Value:
        code, kind = recorder.get(), self.value.type
        if not isinstance(other, Number):
            return kind(other if kind == INTEGER else float(other))
        if other.value.type == kind:
            return other.value
        single = code.sitofp(other.value, FLOAT) if other.value.type == INTEGER else other.value
        first = code.insert_element(kind(None), single, INTEGER(0))
        return code.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), kind.count)(None))

    def _combine(self, operation: str, other: Number | float) -> Number:
        if isinstance(self.value.type, ir.IntType):
            return Number(getattr(recorder.get(), operation)(self.value, self.like(other)))
        # "contract" lets a product and a sum become one instruction.
        return Number(getattr(recorder.get(), f"f{operation}")(self.value, self.like(other), flags=["contract"]))

    __add__ = __radd__ = partialmethod(_combine, "add")
    __mul__ = __rmul__ = partialmethod(_combine, "mul")
    __sub__ = partialmethod(_combine, "sub")
    __floordiv__ = partialmethod(_combine, "udiv")  # both are for integers that are not negative
    __mod__ = partialmethod(_combine, "urem")
    __lshift__ = partialmethod(_combine, "shl")
    __and__ = partialmethod(_combine, "and_")

    def within(self, stop: Index) -> Number:
        """Whether an integer is in `range(stop)`."""
        return Number(recorder.get().icmp_unsigned("<", self.value, self.like(stop)))

    def beats(self, other: Number) -> Number:
        """Whether it is greater or NaN, as in PyTorch's pooling."""
        code = recorder.get()
        greater = code.fcmp_ordered(">", self.value, other.value)
        return Number(code.or_(greater, code.fcmp_unordered("uno", self.value, self.value)))

    def matches(self, other: Number) -> Number:
        """An integer with a bit for each lane that equals `other`."""
        code = recorder.get()
        same = code.fcmp_ordered("==", self.value, self.like(other))
        return Number(code.zext(code.bitcast(same, ir.IntType(same.type.count)), INTEGER))

    def total(self) -> Number:
        """The sum of a vector's lanes."""
        code, lanes = recorder.get(), range(self.value.type.count)
        first, *others = (Number(code.extract_element(self.value, INTEGER(lane))) for lane in lanes)
        return sum(others, first)

    def integer(self) -> Number:
        return Number(recorder.get().fptosi(self.value, INTEGER))


@dataclass
class Array:
    """A tensor of floats. Indices pick along its leading axes, and a load or a store acts at its start."""

    value: ir.Value
    shape: Sequence[Any] = ()
    strides: Sequence[Any] = ()

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Array:
        indices = key if isinstance(key, tuple) else (key,)
        terms = [index * self.strides[axis] for axis, index in enumerate(indices)]
        return Array(self.after(sum(terms[1:], terms[0])).value, self.shape[len(terms) :], self.strides[len(terms) :])

    def after(self, floats: Index) -> Array:
        address = recorder.get().gep(self.value, [Number(INTEGER(0)).like(floats)], source_etype=FLOAT)
        return Array(address, self.shape, self.strides)

    def load(self, lanes: int = 1) -> Number:
        return Number(recorder.get().load(self.value, typ=filled(0, lanes).value.type, align=4))

    def load_integer(self) -> Number:
        """From a `variable` that holds one."""
        return Number(recorder.get().load(self.value, typ=INTEGER))

    def store(self, number: Number) -> None:
        recorder.get().store(number.value, self.value, align=4)

    def add(self, number: Number) -> None:
        self.store(number + Number(recorder.get().load(self.value, typ=number.value.type, align=4)))

    def clear(self, floats: Index) -> None:
        code, length = recorder.get(), Number(INTEGER(4)) * floats
        memset = code.module.declare_intrinsic("llvm.memset", [POINTER, INTEGER])
        code.call(memset, [self.value, ir.IntType(8)(0), length.value, ir.IntType(1)(0)])

    def prefetch(self) -> None:
        """Start to fetch it into the second cache. It need not exist."""
        code, arguments = recorder.get(), [self.value, *map(ir.IntType(32), (0, 2, 1))]
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
        code.call(code.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind), arguments)


def filled(value: float, lanes: int) -> Number:
    return Number((FLOAT if lanes == 1 else ir.VectorType(FLOAT, lanes))(float(value)))


def where[T: (Number, Array)](condition: Number, chosen: T, otherwise: T) -> T:
    return type(chosen)(recorder.get().select(condition.value, chosen.value, otherwise.value))


def at_most(count: Number, most: Index) -> Number:
    less = recorder.get().icmp_signed("<", count.value, count.like(most))
    return where(Number(less), count, Number(count.like(most)))


def variable(first: Number) -> Array:
    """It stays in registers."""
    place = _on_stack(first.value.type)
    place.store(first)
    return place


def scratch(*shape: int) -> Array:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return Array(_on_stack(ir.ArrayType(FLOAT, math.prod(shape))).value, shape, strides)


def zeros(*shape: int) -> Array:
    array = scratch(*shape)
    array.clear(math.prod(shape))
    return array


def _on_stack(kind: ir.Type) -> Array:
    with recorder.get().goto_entry_block():  # elsewhere, every turn of a loop would take more of the stack
        address = recorder.get().alloca(kind)
    address.align, address.type = 64, POINTER
    return Array(address)


def bits(mask: Number) -> Iterator[Number]:
    """The places of an integer's ones."""
    code, left = recorder.get(), variable(mask)
    for _ in loop(Number(code.ctpop(mask.value))):
        now = left.load_integer()
        left.store(now & (now - 1))
        yield Number(code.cttz(now.value, ir.IntType(1)(1)))


def loop(stop: Index, step: int = 1) -> Iterator[Number]:
    code = recorder.get()
    before, (check, body, after) = code.block, (code.append_basic_block() for _ in range(3))
    code.branch(check)
    code.position_at_start(check)
    index = Number(code.phi(INTEGER))
    code.cbranch(code.icmp_signed("<", index.value, index.like(stop)), body, after)
    code.position_at_start(body)
    yield index
    index.value.add_incoming(INTEGER(0), before)
    index.value.add_incoming((index + step).value, code.block)
    code.branch(check)
    code.position_at_start(after)
