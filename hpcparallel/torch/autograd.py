"""Puts an operator into autograd's graph, on all ranks or on none."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .. import probes
from ..comm import propagate_errors
from ..comm.runtime.agreement import agree_on_detail, fingerprint
from ..errors import MismatchError, RankLeftError
from .operators import ShardOperator

F = TypeVar("F", bound=Callable[..., Any])

_EVERY_RANK_GOES_BACK = (
    "Every rank's backward pass must go through the same calls of hp.torch, so each rank's loss must depend "
    "on their results, even on one without elements. Pass such a result on to the next call, or add its "
    "sum() to the loss. Where ranks run different operations, use loss.backward() and not autograd.grad, "
    "and checkpoint with use_reentrant=True."
)


def entry_point(function: F, name: probes.Name | None = None) -> F:
    """Show a public call in traces, and hide it from torch.compile, which would rewrite our NumPy code."""
    probes.mark(function, name=name or f"torch.{function.__name__}")
    return cast(F, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def differentiable(operator: ShardOperator, x: torch.Tensor, backward_of: int = 0) -> torch.Tensor:
    """Run an operator. Collective. If any rank's input needs a gradient, every rank's result does."""
    context, wants = operator.context, x.requires_grad and torch.is_grad_enabled()
    anchor = None
    if not agree_on_detail(context, fingerprint(operator.call, operator.signature), backward_of << 1 | wants):
        # Two layers often make calls that are alike, and one's gradient must never be taken for the other's.
        with propagate_errors(context, operator.call) as agreement:
            agreement.update(forward_call=backward_of)
        anchor = torch.empty(0, requires_grad=True)
    context.differentiable_calls += 1
    number = context.recoveries << 40 | context.differentiable_calls  # A graph may outlive a recovery.
    result: torch.Tensor = _Exchange.apply(operator, number, x, anchor)  # type: ignore[no-untyped-call]
    return result


class _Exchange(torch.autograd.Function):
    """`anchor` needs a gradient, so that a rank whose own input needs none still joins the backward pass."""

    @staticmethod
    def forward(operator: ShardOperator, number: int, x: torch.Tensor, anchor: Any) -> torch.Tensor:
        return operator.run(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.operator, ctx.number = inputs[:2]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None, torch.Tensor, None]:
        return None, None, _go_back(ctx.operator.transposed(), gradient.to_dense(), ctx.number), None


@functools.partial(entry_point, name=lambda transposed, *_: transposed.call.removeprefix("hp."))
def _go_back(transposed: ShardOperator, gradient: torch.Tensor, number: int) -> torch.Tensor:
    try:
        return differentiable(transposed, gradient, number)
    except (MismatchError, RankLeftError) as error:
        error.add_note(_EVERY_RANK_GOES_BACK)
        raise
