"""Writing LLVM IR on vectors, with the instructions that a CPU has. Both tiles are written with this."""

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from bentobelt.kernels.cpu.isa import FLOAT_BYTES

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F16 = ir.HalfType()
F32 = ir.FloatType()
PREFETCH_OPTIONS = (I32(0), I32(3), I32(1))  # for reading, into every cache, as data


class Instruction(NamedTuple):
    feature: str
    bytes: int
    intrinsic: str


# Each list has the widest first.
UNSIGNED_DOTS = (  # four unsigned bytes by four signed ones, added to an int32
    Instruction("avx512vnni", 64, "llvm.x86.avx512.vpdpbusd.512"),
    Instruction("avxvnni", 32, "llvm.x86.avx512.vpdpbusd.256"),
)
SIGNED_DOTS = (Instruction("dotprod", 16, "llvm.aarch64.neon.sdot.v4i32.v16i8"),)
BYTE_PAIRS = (  # two unsigned bytes by two signed ones, to an int16 that saturates
    Instruction("avx512bw", 64, "llvm.x86.avx512.pmaddubs.w.512"),
    Instruction("avx2", 32, "llvm.x86.avx2.pmadd.ub.sw"),
    Instruction("ssse3", 16, "llvm.x86.ssse3.pmadd.ub.sw.128"),
)
SHORT_PAIRS = (  # two int16 by two, to an int32
    Instruction("avx512bw", 64, "llvm.x86.avx512.pmaddw.d.512"),
    Instruction("avx2", 32, "llvm.x86.avx2.pmadd.wd"),
    Instruction("sse2", 16, "llvm.x86.sse2.pmadd.wd"),
)
LOOKUPS = (  # each byte indexes a table of 16
    Instruction("avx512bw", 64, "llvm.x86.avx512.pshuf.b.512"),
    Instruction("avx2", 32, "llvm.x86.avx2.pshuf.b"),
    Instruction("ssse3", 16, "llvm.x86.ssse3.pshuf.b.128"),
    Instruction("neon", 16, "llvm.aarch64.neon.tbl1.v16i8"),
)
HALF_TO_FLOAT_EXPONENT = 2.0**112  # the difference of the two formats' biases


def from_ir(result: Any, *operands: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function for kernels to call, with these Numba types, from one that writes its IR with a builder."""

    def decorate(build: Callable[..., Any]) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            built = build(builder, *values)
            return context.get_dummy_value() if result == types.void else built

        def typed(*_: Any) -> Any:
            return result(*operands), emit

        return intrinsic(functools.wraps(build)(typed))  # Numba reads the parameters' names

    return decorate


def begin_function(module: ir.Module, name: str, arguments: int) -> ir.IRBuilder:
    """One that takes so many int64s, and returns nothing."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * arguments), name)
    function.attributes.add("nounwind")
    return ir.IRBuilder(function.append_basic_block())


def emit_call(b: ir.IRBuilder, name: str, result: Any, *arguments: Any) -> Any:
    """To a function of LLVM's, which gives the type `result`."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def emit_prefetch(b: ir.IRBuilder, place: Any) -> None:
    """Any address is safe."""
    emit_call(b, "llvm.prefetch.p0", ir.VoidType(), place, *PREFETCH_OPTIONS)


def broadcast(b: ir.IRBuilder, value: Any, lanes: int) -> Any:
    one = b.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
    return b.shuffle_vector(one, one, ir.VectorType(I32, lanes)(None))


def has_short_pairs(features: Container[str], lanes: int) -> bool:
    """Whether one instruction multiplies a whole vector of int16."""
    return any(each.feature in features and each.bytes == 4 * lanes for each in SHORT_PAIRS)


def widest(instructions: Sequence[Instruction], features: Container[str], lanes: int) -> Instruction | None:
    usable = (each for each in instructions if each.feature in features and each.bytes <= 4 * lanes)
    return next(usable, None)


class Vectors:
    """Every vector has the size of `lanes` floats. Addresses are int64."""

    def __init__(self, builder: ir.IRBuilder, lanes: int, features: Container[str]) -> None:
        self.b = builder
        self.lanes = lanes
        self.features = features
        self.size = 4 * lanes
        self.floats = ir.VectorType(F32, lanes)
        self.words = ir.VectorType(I32, lanes)
        self.shorts = ir.VectorType(I16, 2 * lanes)
        self.bytes = ir.VectorType(I8, 4 * lanes)

    def pointer(self, kind: Any, address: Any, offset: int = 0) -> Any:
        start = self.b.gep(self.b.inttoptr(address, I8.as_pointer()), [I64(offset)])
        return self.b.bitcast(start, kind.as_pointer())

    def load(self, kind: Any, address: Any, offset: int = 0) -> Any:
        return self.b.load(self.pointer(kind, address, offset), align=1)

    def prefetch(self, address: Any, offset: int) -> None:
        emit_prefetch(self.b, self.pointer(I8, address, offset))

    def broadcast(self, value: Any) -> Any:
        return broadcast(self.b, value, self.lanes)

    def write(self, line: Any, address: Any, adds: Any) -> None:
        """Store floats, or add them to what is there."""
        b = self.b
        place = b.inttoptr(address, line.type.as_pointer())
        with b.if_else(adds) as (adding, replacing):
            with adding:
                b.store(b.fadd(b.load(place, align=FLOAT_BYTES), line), place, align=FLOAT_BYTES)
            with replacing:
                b.store(line, place, align=FLOAT_BYTES)

    def cases(self, value: Any, numbers: Sequence[int]) -> Iterator[int]:
        """A switch. What is written for each number runs if the int64 `value` is that number."""
        done = self.b.append_basic_block()
        switch = self.b.switch(value, done)
        for number in numbers:
            case = self.b.append_basic_block()
            switch.add_case(I64(number), case)
            self.b.position_at_end(case)
            yield number
            self.b.branch(done)
        self.b.position_at_end(done)

    def load_halves(self, address: Any, offset: int) -> Any:
        """Finite float16, as float32."""
        b = self.b
        if "f16c" in self.features or "neon" in self.features:
            return b.fpext(self.load(ir.VectorType(F16, self.lanes), address, offset), self.floats)
        words = b.sext(self.load(ir.VectorType(I16, self.lanes), address, offset), self.words)
        sign_and_rest = constant(self.words, -(1 << 31) | 0x7FFF << 13)
        moved = b.and_(b.shl(words, constant(self.words, 13)), sign_and_rest)
        return b.fmul(b.bitcast(moved, self.floats), constant(self.floats, HALF_TO_FLOAT_EXPONENT))

    def multiply_add(self, x: Any, y: Any, total: Any) -> Any:
        return self.call(f"llvm.fmuladd.v{self.lanes}f32", self.floats, x, y, total)

    def add_short_pairs(self, total: Any, left: Any, right: Any) -> Any:
        """To each int32, the products of two neighbouring int16."""
        b = self.b
        operands = [b.bitcast(each, self.shorts) for each in (left, right)]
        if instruction := widest(SHORT_PAIRS, self.features, self.lanes):
            return b.add(total, self.apply(instruction, self.words, *operands))
        for parity in (0, 1):  # as Arm's widening multiply takes them
            own = _indices(range(parity, 2 * self.lanes, 2))
            total = b.add(total, b.mul(*(b.sext(b.shuffle_vector(each, each, own), self.words) for each in operands)))
        return total

    def look_up(self, table: Sequence[int], codes: Any) -> Any:
        """Bytes under 16, to the table's."""
        instruction = widest(LOOKUPS, self.features, self.lanes)
        if instruction:
            repeated = self.bytes(list(table) * (self.size // len(table)))
            return self.apply(instruction, self.bytes, repeated, codes)
        found = self.bytes(None)
        for code, level in enumerate(table):
            is_code = self.b.icmp_unsigned("==", codes, constant(self.bytes, code))
            found = self.b.select(is_code, constant(self.bytes, level), found)
        return found

    def apply(self, instruction: Instruction, result: Any, *operands: Any) -> Any:
        """Piece by piece, if the instruction is narrower than a vector."""
        count = self.size // instruction.bytes
        piece_result = ir.VectorType(result.element, result.count // count)
        pieces = []
        for index in range(count):
            own = [self._piece(operand, index, count) for operand in operands]
            pieces.append(self.call(instruction.intrinsic, piece_result, *own))
        while len(pieces) > 1:
            pieces = [self.join(first, second) for first, second in zip(pieces[::2], pieces[1::2], strict=True)]
        return pieces[0]

    def join(self, first: Any, second: Any) -> Any:
        return self.b.shuffle_vector(first, second, _indices(range(2 * first.type.count)))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        return emit_call(self.b, name, result, *arguments)

    def keep_order(self, *values: Any) -> None:
        """An empty asm that no load or store passes. What is given to it, or pointed to, counts as used there."""
        constraints = ",".join(["r"] * len(values) + ["~{memory}"])
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        self.b.asm(signature, "", constraints, values, side_effect=True)

    def pin(self, vector: Any) -> Any:
        """The same vector, but computed by now. LLVM would regroup sums of integers, and run out of registers."""
        if not has_short_pairs(self.features, self.lanes):  # then no x86 register holds it
            return vector
        return self.b.asm(ir.FunctionType(vector.type, [vector.type]), "", "=v,0", [vector], side_effect=True)

    def variable(self, kind: Any, in_memory: bool = False) -> Any:
        """LLVM keeps it in a register if it can, unless it is to be in memory."""
        place = cgutils.alloca_once(self.b, kind)
        if in_memory:
            self.keep_order(place)
        return place

    def _piece(self, vector: Any, index: int, count: int) -> Any:
        length = vector.type.count // count
        return self.b.shuffle_vector(vector, vector, _indices(range(index * length, (index + 1) * length)))


def constant(kind: Any, value: float) -> Any:
    return kind([value] * kind.count)


def _indices(numbers: Sequence[int]) -> Any:
    return ir.VectorType(I32, len(numbers))(list(numbers))
