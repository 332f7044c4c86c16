"""Let products read 4-bit weights as they are. Any other use of one gets it unpacked at load."""

import math

import torch
from torch import fx

from fusee.kernels.linear import Linear
from fusee.kernels.packed import LARGEST_GROUP, Packing
from fusee.passes.graph import add_weight, operations, replace, value_of
from fusee.program.recipes import Packed, Quantized, Share, leaves, whole


def pack_weights(graph: fx.Graph) -> int:
    return sum(_pack(node, linear) for node, linear in operations(graph, Linear))


def _pack(node: fx.Node, linear: Linear) -> bool:
    recipe, dense = linear.weight.meta["recipe"], value_of(linear.weight)
    layers = [layer for each in leaves(recipe) if isinstance(layer := whole(each), Quantized)]
    if not layers:
        return False
    columns, depth = map(int, dense.shape)
    # A group may be cut into equal smaller ones, so that none straddles two layers' groups or two ranks' shares.
    cuts = [each.split.unit for each in leaves(recipe) if isinstance(each, Share) and each.axis == 1]
    group = math.gcd(LARGEST_GROUP, depth, *(layer.group for layer in layers), *cuts)

    def part(name: str, *shape: int) -> fx.Node:
        return add_weight(linear.weight, name, shape, Packed(recipe, name, group), torch.int32)

    prologue = linear.prologue._replace(order=part("order", depth)) if layers[0].scattered else linear.prologue
    packing = Packing(part("groups", columns, depth // group), dense.dtype)
    replace(node, linear._replace(prologue=prologue, weight=part("words", columns, depth // 8), packing=packing))
    return True
