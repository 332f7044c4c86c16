"""Remove what computes nothing: assertions, unused results, and copies or reshapes that change no value."""

from torch import fx

from fusee.passes.graph import calls, redirect, value_of
from fusee.passes.patterns import CASTS, RESHAPES, aten

COPIES = (aten.alias.default, aten.clone.default, aten.contiguous.default, aten.detach.default)


def clean(graph: fx.Graph) -> int:
    before = len(graph.nodes)
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users:
            graph.erase_node(node)
    for node in calls(graph, *COPIES, *CASTS, *RESHAPES, aten.expand.default, aten.slice.Tensor, aten.dropout.default):
        source = node.args[0]
        while node.target in RESHAPES and source.target in RESHAPES and not _same_form(node, source):
            source = source.args[0]
        drops = node.target is aten.dropout.default and node.args[2]
        if _same_form(node, source) and not drops:
            redirect(node, source)
    return before - len(graph.nodes)


def _same_form(first: fx.Node, second: fx.Node) -> bool:
    return (value_of(first).shape, value_of(first).dtype) == (value_of(second).shape, value_of(second).dtype)
