"""Finds the buffers that a message's tensors are received into: those of `out=`, or new ones."""

from typing import Any

from ...device import blocks
from ...device.blocks import Block
from ...errors import ArgumentError, MismatchError
from . import wire
from .wire import TensorSpec


def allocate(spec: TensorSpec, device: str | None = None) -> Block:
    return blocks.empty(spec.shape, spec.dtype, _home(spec, device))


def placed(tensor: Block, spec: TensorSpec, device: str | None = None) -> Block:
    """Return `tensor`, or a copy of it on the device where it belongs."""
    home = _home(spec, device)
    return tensor if blocks.device_of(tensor) == home else blocks.copy_to(tensor, home)


def _home(spec: TensorSpec, device: str | None) -> str:
    return blocks.resolve(device if device and spec.kind == "array" else spec.device)


def targets_in(out: Any, header: wire.Header, source: int) -> list[Block | None]:
    """Return the buffer in `out` for each array of a message."""
    targets: dict[int, Block] = {}

    def fit(sent: Any, given: Any, where: str) -> None:
        if isinstance(sent, TensorSpec) and (sent.kind == "array" or blocks.is_block(given)):
            block = blocks.as_block(given) if blocks.is_block(given) else None
            if block is None or (block.shape, block.dtype) != (sent.shape, sent.dtype):
                raise _misfit(sent, given, where, source)
            if not blocks.is_writable(block):
                raise ArgumentError(f"{where} is read-only, so nothing can be received into it.")
            targets[id(sent)] = block
        elif isinstance(sent, dict):
            if not isinstance(given, dict) or given.keys() != sent.keys():
                raise _misfit(sent, given, where, source)
            for key, item in sent.items():
                fit(item, given[key], f"{where}[{key!r}]")
        elif isinstance(sent, tuple | list) and not isinstance(sent, TensorSpec):
            if not isinstance(given, tuple | list) or len(given) != len(sent):
                raise _misfit(sent, given, where, source)
            for index, item in enumerate(sent):
                fit(item, given[index], f"{where}[{index}]")
        elif blocks.is_block(given) or isinstance(given, tuple | list | dict):
            raise _misfit(sent, given, where, source)

    fit(wire.assemble(header.tree, iter(header.tensors), convert=False), out, "out")
    return [targets.get(id(spec)) for spec in header.tensors]


def _misfit(sent: Any, given: Any, where: str, source: int) -> MismatchError:
    def show(value: Any) -> str:
        if isinstance(value, TensorSpec) or blocks.is_block(value):
            return f"a {value.dtype} array of shape {value.shape}"
        if isinstance(value, dict):
            return f"a dict with keys {list(value)}"
        return f"a sequence of {len(value)}" if isinstance(value, tuple | list) else repr(value)[:100]

    return MismatchError(
        f"rank {source} sent {show(sent)}, but {where} is {show(given)}.\n"
        "The message is kept: receive it into buffers that match, or without out=."
    )
