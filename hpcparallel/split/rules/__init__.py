"""For each operator, which input rows its output rows need, and how to compute only those.

base.py defines `Rule`. The rules are grouped by how output rows relate to input rows: the same rows
(aligned.py), moved rows (shifted.py), a sliding window (windows.py and convolutions.py), interpolation
(resize.py, with sampling.py), an inner sum (products.py), or all rows (statistics.py). Each of these modules
lists its operators in `RULES`.
"""

from ..graph.nodes import Node
from ..graph.values import ValueTable
from . import aligned, convolutions, products, resize, shifted, statistics, windows
from .base import SUM, Rule, Unknown, dim_of
from .statistics import Statistic

__all__ = ["PARAMETERS", "SUM", "Rule", "Statistic", "Unknown", "dim_of", "rule_for"]

_RULES: dict[str, type[Rule]] = {
    op: rule
    for module in (aligned, convolutions, products, resize, shifted, statistics, windows)
    for op, rule in module.RULES.items()
}

PARAMETERS: dict[str, tuple[int, ...]] = {
    "ConstantOfShape": (0,),
    "Dropout": (2,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    **dict.fromkeys(("Expand", "Reshape", "Split", "Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample"), (1,)),
    **dict.fromkeys(aligned.REDUCTIONS, (1,)),
}
"""The positions of the inputs that say what an operator does, and which its rule must know."""


def rule_for(node: Node, values: ValueTable) -> Rule:
    parameters = filter(None, map(node.input, PARAMETERS.get(node.op, ())))
    if node.op in _RULES and all(map(values.is_constant, parameters)):
        return _RULES[node.op](node, values)
    return Rule(node, values)
