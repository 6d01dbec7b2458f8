"""Writes the text of a kernel, which computes the rows of one plane.

A call of one of NumPy's loops splits a row's work into stages. The row is then taken in chunks, and values
pass from stage to stage through buffers that stay in the cache.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...dtypes import DType

DTYPES = frozenset(
    map(np.dtype, ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8", "c8", "c16"))
)

CHUNK = 512
# A total of floats is added up in banks of CHUNK lanes, and goes on to the next bank after this many chunks.
# That keeps each running sum short, and so its rounding error small.
CHUNKS_IN_A_BANK = 64

# A kernel's frame starts with these words. Then come its scalars, its calls and its buffers.
COUNT, CHUNKS_DONE, BANKS, HEADER_WORDS = 0, 1, 2, 4
SCALAR_BYTES = 16
# The words of a call.
FUNCTION, CONTEXT, AUXDATA, DATA, STRIDES, CALL_WORDS = 0, 1, 2, 3, 6, 9

# Numba lets LLVM assume that signed integers never overflow, so they are computed as unsigned ones.
_WRAPPING = "{t}(uint64({0}) %s uint64({1}))"

_INLINE: dict[str, dict[str, str]] = {
    "add": {"fc": "{0} + {1}", "iu": _WRAPPING % "+", "b": "{0} | {1}"},
    "subtract": {"fc": "{0} - {1}", "iu": _WRAPPING % "-"},
    "multiply": {"fc": "{0} * {1}", "iu": _WRAPPING % "*", "b": "{0} & {1}"},
    "divide": {"f": "{0} / {1}"},
    "square": {"fc": "{0} * {0}", "iu": "{t}(uint64({0}) * uint64({0}))"},
    "negative": {"fc": "-{0}", "iu": "{t}(uint64(0) - uint64({0}))"},
    "positive": {"iufc": "{0}"},
    "conjugate": {"iuf": "{0}", "c": "{0}.conjugate()"},
    "absolute": {"f": "abs({0})", "bu": "{0}", "i": "select({0} < 0, {t}(uint64(0) - uint64({0})), {0})"},
    "sqrt": {"f": "sqrt({0})"},
    "maximum": {"biuf": "select(({0} > {1}) | ({0} != {0}), {0}, {1})"},
    "minimum": {"biuf": "select(({0} < {1}) | ({0} != {0}), {0}, {1})"},
    "isnan": {"f": "{0} != {0}"},
    "less": {"iuf": "{0} < {1}"},
    "less_equal": {"iuf": "{0} <= {1}"},
    "greater": {"iuf": "{0} > {1}"},
    "greater_equal": {"iuf": "{0} >= {1}"},
    "equal": {"biuf": "{0} == {1}"},
    "not_equal": {"biuf": "{0} != {1}"},
    "logical_and": {"b": "{0} & {1}"},
    "logical_or": {"b": "{0} | {1}"},
    "logical_not": {"b": "not {0}"},
    "invert": {"b": "not {0}", "iu": "{t}(~{0})"},
    "bitwise_and": {"biu": "{t}({0} & {1})"},
    "bitwise_or": {"biu": "{t}({0} | {1})"},
    "bitwise_xor": {"biu": "{t}({0} ^ {1})"},
}
_OTHERS = {"where": "select({0}, {1}, {2})", "real": "{0}.real", "imag": "{0}.imag"}


class Instruction(NamedTuple):
    """One value of a kernel. `operands` are the numbers of earlier instructions.

    A "load" has the number of a pointer instead, where 0 is the result's, and a "scalar" has its own number.
    A "call" is one of NumPy's loops, which `ufunc` names. It is no part of the text.
    """

    op: str
    dtype: DType
    operands: tuple[int, ...]
    ufunc: np.ufunc | None = None


def is_inline(name: str, inputs: tuple[DType, ...]) -> bool:
    """Return whether a kernel computes this ufunc itself."""
    return len(set(inputs)) == 1 and any(inputs[0].kind in kinds for kinds in _INLINE.get(name, ()))


class Listing:
    """The text of a kernel, and where its values lie in its frame.

    The last instruction is the result, and `ending` says what becomes of it. It is stored at pointer 0
    ("store"), added to the banks there ("add"), or combined with what is there by one more "call". `steps`
    says how each pointer moves along a row: by "one" element, by "none", or by "any" number of bytes.
    """

    def __init__(self, program: list[Instruction], steps: tuple[str, ...], scalars: int, ending: str) -> None:
        self.program, self._steps, self._ending = program, steps, ending
        self.calls = [at for at, each in enumerate(program) if each.op == "call"]
        self._stages: list[int] = []
        for each in program:
            after = max((self._stages[at] for at in self._operands(each)), default=0)
            self._stages.append(after + (each.op == "call"))
        self._calls_start = 8 * HEADER_WORDS + SCALAR_BYTES * scalars
        self.nbytes = self.call_offset(len(self.calls) + 1) + 63 & -64
        self.buffers: dict[int, int] = {}
        """The offset of each value that passes between stages."""
        for at in sorted(self._buffered()):
            self.buffers[at] = self.nbytes
            self.nbytes += CHUNK * program[at].dtype.itemsize
        self.text = "\n".join(self._lines())

    def call_offset(self, number: int) -> int:
        return self._calls_start + 8 * CALL_WORDS * number

    def scalar_offset(self, number: int) -> int:
        return 8 * HEADER_WORDS + SCALAR_BYTES * number

    def _operands(self, instruction: Instruction) -> tuple[int, ...]:
        return () if instruction.op in ("load", "scalar") else instruction.operands

    def _buffered(self) -> set[int]:
        found = {*self.calls, *[len(self.program) - 1] * (self._ending == "call")}
        for at, each in enumerate(self.program):
            for operand in self._operands(each):
                op = self.program[operand].op
                is_late = op != "load" and self._stages[operand] < self._stages[at]
                if op != "scalar" and (is_late or each.op == "call"):
                    found.add(operand)
        return found

    def _lines(self) -> Iterator[str]:
        types = {each.operands[0]: _name(each.dtype) for each in self.program if each.op == "load"}
        types = {0: _name(self.program[-1].dtype)} | types
        count = len(self._steps)
        yield "def kernel(starts_at, strides_at, rows, length, frame):"
        yield " starts = pointer(starts_at, int64)"
        yield " strides = pointer(strides_at, int64)"
        yield " words = pointer(frame, int64)"
        for at, each in enumerate(self.program):
            if each.op == "scalar":
                address = f"frame + {self.scalar_offset(each.operands[0])}"
                yield f" v{at} = {_loaded(f'pointer({address}, {_name(each.dtype)})[0]', each.dtype)}"
            if at in self.buffers:
                yield f" b{at} = pointer(frame + {self.buffers[at]}, {_name(each.dtype)})"
        yield " for row in range(rows):"
        for k, step in enumerate(self._steps):
            start = f"starts[{k}] + row * strides[{k}]"
            if step == "any":
                yield f"  p{k}, s{k} = {start}, strides[{count + k}]"
            else:
                yield f"  p{k} = pointer({start}, {types[k]}){'[0]' * (step == 'none')}"
        if not self.buffers and self._ending == "store":
            yield "  for i in range(length):"
            yield from (f"   {line}" for line in self._stage(0))
        else:
            yield f"  for start in range(0, length, {CHUNK}):"
            yield f"   words[{COUNT}] = count = min({CHUNK}, length - start)"
            yield from (f"   {line}" for line in self._chunk())
        yield " return 0"

    def _chunk(self) -> Iterator[str]:
        if self._ending == "add":
            dtype, bank = (
                self.program[-1].dtype,
                f"words[{CHUNKS_DONE}] // {CHUNKS_IN_A_BANK} % words[{BANKS}]",
            )
            yield f"lanes = pointer(p0 + {bank} * {CHUNK * dtype.itemsize}, {_name(dtype)})"
            yield f"words[{CHUNKS_DONE}] += 1"
        for stage in range(self._stages[-1] + 1):
            yield from (self._call(n) for n, at in enumerate(self.calls) if self._stages[at] == stage)
            if lines := list(self._stage(stage)):
                yield "for j in range(count):"
                yield " i = start + j"
                yield from (f" {line}" for line in lines)
        if self._ending == "call":
            call = self.call_offset(len(self.calls)) // 8
            yield f"words[{call + DATA}] = words[{call + DATA + 2}] = p0 + start * s0"
            yield f"words[{call + STRIDES}] = words[{call + STRIDES + 2}] = s0"
            yield self._call(len(self.calls))

    def _call(self, number: int) -> str:
        at = self.call_offset(number) // 8
        arguments = f"frame + {8 * (at + DATA)}, frame + {8 * COUNT}, frame + {8 * (at + STRIDES)}"
        return f"invoke(words[{at + FUNCTION}], words[{at + CONTEXT}], {arguments}, words[{at + AUXDATA}])"

    def _stage(self, stage: int) -> Iterator[str]:
        """Yield the statements of a stage, for element `i` of the row and `j` of the chunk."""
        names = {at: f"v{at}" for at, each in enumerate(self.program) if each.op == "scalar"}
        last, lines = len(self.program) - 1, []

        def value(at: int) -> str:
            if at not in names:
                each, names[at] = self.program[at], f"v{at}_{stage}"
                if each.op == "load":
                    text = _loaded(self._element(each.operands[0], each.dtype), each.dtype)
                elif each.op == "call" or self._stages[at] < stage:
                    text = _loaded(f"b{at}[j]", each.dtype)
                else:
                    given = self.program[each.operands[0]].dtype
                    text = _template(each, given).format(*map(value, each.operands), t=_name(each.dtype))
                lines.append(f"{names[at]} = {text}")
            return names[at]

        own = [at for at in self.buffers if self._stages[at] == stage and at not in self.calls]
        stores = [f"b{at}[j] = {value(at)}" for at in own]
        if self._stages[last] == stage and self._ending == "store":
            stores.append(f"{self._element(0, self.program[last].dtype)} = {value(last)}")
        elif self._stages[last] == stage and self._ending == "add":
            stores.append(f"lanes[j] += {value(last)}")
        yield from lines + stores

    def _element(self, k: int, dtype: DType) -> str:
        return {"one": f"p{k}[i]", "none": f"p{k}", "any": f"pointer(p{k} + i * s{k}, {_name(dtype)})[0]"}[
            self._steps[k]
        ]


def _name(dtype: DType) -> str:
    return "boolean" if dtype.kind == "b" else dtype.name


def _loaded(element: str, dtype: DType) -> str:
    return f"{element} != 0" if dtype.kind == "b" else element


def _template(instruction: Instruction, given: DType) -> str:
    if instruction.op == "astype":
        return _cast(given, instruction.dtype)
    if instruction.op in _OTHERS:
        return _OTHERS[instruction.op]
    return next(text for kinds, text in _INLINE[instruction.op].items() if given.kind in kinds)


def _cast(source: DType, target: DType) -> str:
    if target.kind == "b":
        return "({0}.real != 0) | ({0}.imag != 0)" if source.kind == "c" else "{0} != 0"
    if source.kind != "f" or target.kind not in "iu":
        return "{t}({0})"
    # A float that doesn't fit has no defined result in LLVM or in NumPy. This is what NumPy gives on x86-64.
    bits = 32 if np.can_cast(target, np.int32) else 64
    limit, wide = f"2.0 ** {bits - 1}", f"int{bits}"
    signed = f"{{t}}({wide}(select(abs({{0}}) < {limit}, float64({{0}}), -{limit})))"
    if target != np.uint64:
        return signed
    return f"select({{0}} >= {limit}, uint64(select({{0}} < 2.0 ** 64, float64({{0}}), 0.0)), {signed})"
