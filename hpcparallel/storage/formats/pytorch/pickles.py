"""Reads a pickle as data. Nothing that it names is imported or called, and none of its values is hashed."""

import pickle
from collections.abc import Callable, Container, Iterator
from typing import Any, Protocol

from ....errors import UnsupportedError

STEPS = 2_000_000
"""What any file may take. A step is an opcode or a value, and costs about a microsecond and 100 bytes."""

PERSISTENT_ID = "bare storage"
"""The name that a persistent id gets. PyTorch uses them for storages."""

_MOST_ARGUMENTS = 256
_LONGEST_NAME = 200
_REMEDIES = {
    "sparse": "Save sparse tensors with .to_dense().",
    "qtensor": "Save quantized tensors with .dequantize() or .int_repr().",
    "nested": "Save nested tensors with .unbind().",
    "meta_tensor": "A tensor on the meta device has no values. Save it after loading them.",
    "torch.float4": "Save such a tensor as its .view(torch.uint8).",
    "torch.bits": "Save such a tensor as its .view(torch.uint8).",
    "wrapper_subclass": "Save a DTensor with torch.distributed.checkpoint, or as its .full_tensor().",
    "torch.distributed": "Save sharded tensors with torch.distributed.checkpoint's default writer.",
    "__torch__": "This is a TorchScript archive. Save torch.jit.load(path).state_dict() instead.",
}
_REMEDY = "If you trust the file, load it in PyTorch, and save only a state_dict of tensors and plain values."


class StepAllowance:
    """The work that reading a checkpoint's pickles may take. A few bytes can describe a huge value."""

    def __init__(self, steps: int = STEPS) -> None:
        self._limit = self._left = steps

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise ValueError(f"its pickle takes over {self._limit:,} steps to read")


class Pickled:
    """An object as a pickle describes it: a global's `name`, and the `args` if that was called.

    `items` are a set's members, or a mapping's keys and values in turn.
    """

    __slots__ = ("args", "items", "name", "state")
    __match_args__ = ("name", "args")

    def __init__(self, name: str, args: tuple[Any, ...] | None = None) -> None:
        self.name, self.args = name, args
        self.items: list[Any] = []
        self.state: Any = None

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        return zip(self.items[::2], self.items[1::2], strict=True)

    # The unpickler fills an object through these three.
    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items += key, value

    def add(self, member: Any) -> None:
        self.items.append(member)


class Readable(Protocol):
    def read(self, count: int, /) -> bytes: ...

    def readline(self) -> bytes: ...


def unpickle(
    file: Readable, allowed: Container[str], allowance: StepAllowance, what: str
) -> tuple[Any, list[Pickled]]:
    """Read one pickle, which may name only the `allowed` globals. Return it, and its persistent ids.

    Numbers, text, bytes, lists and tuples are themselves, and all else is `Pickled`. They may form cycles,
    or share parts so often that hashing or printing them would never end. Damage raises any type of error.
    """
    unpickler = _InertUnpickler(file, allowed, allowance, what)
    try:
        return unpickler.load(), unpickler.persistent_ids
    except EOFError:
        raise ValueError("its pickle ends too soon") from None


# The compiled unpickler would allocate whatever a length or a memo index claims, and can't be counted.
class _InertUnpickler(pickle._Unpickler):
    stack: list[Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, file: Readable, allowed: Container[str], allowance: StepAllowance, what: str) -> None:
        super().__init__(file, encoding="utf-8")
        self._allowed, self._what = allowed, what
        self.memo: list[Any] = []  # It has millions of entries for a large .metadata, so it is no dict.
        self.persistent_ids: list[Pickled] = []
        self.dispatch = _CountedOpcodes(allowance)  # type: ignore[misc, assignment]

    def find_class(self, module: str, name: str) -> Pickled:
        dotted = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if dotted not in self._allowed:
            remedy = next((text for word, text in _REMEDIES.items() if word in dotted), _REMEDY)
            raise UnsupportedError(
                f"The pickle in {self._what} uses {dotted[:_LONGEST_NAME]!r}, which is not on the "
                f"allow-list.\n{remedy}"
            )
        return Pickled(dotted)

    def persistent_load(self, pid: Any) -> Pickled:
        self.persistent_ids.append(Pickled(PERSISTENT_ID, (pid,)))
        return self.persistent_ids[-1]

    def _call(self) -> None:
        args, callee = self.stack.pop(), self.stack.pop()
        is_global = type(callee) is Pickled and callee.args is None
        if not is_global or type(args) is not tuple or len(args) > _MOST_ARGUMENTS:
            raise ValueError("its pickle has a malformed call")
        self.stack.append(Pickled(callee.name, args))

    def _memoize(self) -> None:
        self.memo.append(self.stack[-1])

    def _put(self, index_bytes: int) -> None:
        # Picklers count up from 0, or from 1 in Python 2.
        if (index := int.from_bytes(self.read(index_bytes), "little")) > len(self.memo) + 1:
            raise ValueError(f"its pickle's memo jumps to index {index:,}")
        self.memo += [None] * (index + 1 - len(self.memo))
        self.memo[index] = self.stack[-1]

    def _start_dict(self) -> None:
        self.stack.append(Pickled("builtins.dict", ()))

    def _start_set(self) -> None:
        self.stack.append(Pickled("builtins.set", ()))

    def _make_frozenset(self) -> None:
        members = self.pop_mark()
        self.stack.append(Pickled("builtins.frozenset", (members,)))

    def _read_bytearray(self) -> None:
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))


_AS_USUAL = """
PROTO FRAME STOP MARK POP POP_MARK NONE NEWTRUE NEWFALSE INT LONG BININT BININT1 BININT2 LONG1 LONG4 BINFLOAT
BINSTRING SHORT_BINSTRING BINUNICODE BINUNICODE8 SHORT_BINUNICODE BINBYTES BINBYTES8 SHORT_BINBYTES
TUPLE EMPTY_TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_LIST APPEND APPENDS SETITEM SETITEMS ADDITEMS BUILD
GLOBAL STACK_GLOBAL BINPERSID BINGET LONG_BINGET
"""
_HANDLERS: dict[int, Callable[[Any], None]] = {
    **{(code := getattr(pickle, name)[0]): pickle._Unpickler.dispatch[code] for name in _AS_USUAL.split()},
    pickle.MEMOIZE[0]: _InertUnpickler._memoize,
    pickle.BINPUT[0]: lambda unpickler: unpickler._put(1),
    pickle.LONG_BINPUT[0]: lambda unpickler: unpickler._put(4),
    pickle.REDUCE[0]: _InertUnpickler._call,
    pickle.NEWOBJ[0]: _InertUnpickler._call,
    pickle.EMPTY_DICT[0]: _InertUnpickler._start_dict,
    pickle.EMPTY_SET[0]: _InertUnpickler._start_set,
    pickle.FROZENSET[0]: _InertUnpickler._make_frozenset,
    pickle.BYTEARRAY8[0]: _InertUnpickler._read_bytearray,
}


class _CountedOpcodes:
    def __init__(self, allowance: StepAllowance) -> None:
        self._spend = allowance.spend

    def __getitem__(self, code: int) -> Callable[[Any], None]:
        self._spend(1)
        try:
            return _HANDLERS[code]
        except KeyError:
            raise ValueError(f"its pickle has the opcode {code:#04x}, which PyTorch doesn't write") from None
