"""Which of the model's traced operations each statement of the program absorbed."""

import re
from typing import NamedTuple

from torch import fx

from fusee.kernels.traced import TRACED_ATTENTION
from fusee.passes.graph import fused, value_of


class Traced(NamedTuple):
    operator: str  # "linear"
    module: str  # "model.layers.0.mlp.up_proj"
    inputs: tuple[str, ...]


class Lineage:
    def __init__(self, graph: fx.Graph) -> None:
        """From the graph as it was traced."""
        calls = [node for node in graph.nodes if "size" not in node.meta and node.op == "call_function"]
        self.traced = {
            node.name: Traced(
                getattr(node.target, "__name__", "").partition(".")[0],
                node.meta["module"],
                tuple(map(str, node.all_input_nodes)),
            )
            for node in calls
            if node.target is not fused
        }
        self.absorbed: dict[str, list[str]] = {}  # by the name of a statement's output
        attention = next((node.meta["module"] for node in calls if node.target is TRACED_ATTENTION), "")
        self.layer = re.sub(r"(\.\d+)\..*", r"\1", attention)  # the module of the first layer

    def follow(self, graph: fx.Graph) -> None:
        """From each final node, walk back through the traced graph until another final node takes over."""
        finals = {
            value_of(node).name: node.meta.get("stands_for", frozenset())
            for node in graph.nodes
            if "value" in node.meta and node.op == "call_function"
        }
        claimed, order = frozenset().union(*finals.values()), {name: index for index, name in enumerate(self.traced)}
        for output, own in finals.items():
            found, pending = set(), list(own)
            while pending:
                if (name := pending.pop()) in self.traced and name not in found:
                    found.add(name)
                    pending += [each for each in self.traced[name].inputs if each not in claimed]
            self.absorbed[output] = sorted(found, key=order.__getitem__)

    def in_layer(self, traced_name: str) -> bool:
        return f"{self.traced[traced_name].module}.".startswith(f"{self.layer}.")

    def layer_statements(self) -> list[str]:
        """The outputs of the statements that make up the first layer."""
        names, inside = list(self.absorbed), [any(map(self.in_layer, each)) for each in self.absorbed.values()]
        return names[inside.index(True) : len(names) - inside[::-1].index(True)]
