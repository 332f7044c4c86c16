"""A program as files: JSON, cubins and safetensors. Reading them can create only the classes listed here.

A plan repeats itself over layers and buckets, so the JSON is a table that holds each distinct object once.
A row is a number, a string or null, or [kind, *rows of its parts]. Parts come before their whole; the root is last.
"""

import dataclasses
import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import safetensors.torch
import torch

from fusee.inputs.media_items import MediaForm
from fusee.kernels.aten import Aten, Size
from fusee.kernels.attention import Attention
from fusee.kernels.attention_loop import AttentionForm, AttentionTile
from fusee.kernels.collectives import AllGather, AllReduce
from fusee.kernels.epilogue import Epilogue, EpilogueForm
from fusee.kernels.experts import ExpertForm, Experts
from fusee.kernels.expression import Expression
from fusee.kernels.feed import Feed
from fusee.kernels.instructions import Call, Kernel, Launch, Product, Target
from fusee.kernels.kv_cache import LayerCache, PageForm
from fusee.kernels.linear import Linear
from fusee.kernels.linear_tiles import MatrixTile, SlicedTile, VectorTile
from fusee.kernels.merge_media import MergeMedia
from fusee.kernels.packed import Packing
from fusee.kernels.rotary import Angles, Rotary
from fusee.kernels.routing import Route
from fusee.kernels.rowwise import RowForm, Rowwise
from fusee.kernels.sample import Sample
from fusee.kernels.shape_logits import ShapeLogits
from fusee.kernels.split_heads import HeadNorm, HeadsForm, SplitHeads
from fusee.kernels.splits import Split
from fusee.kernels.values import Value
from fusee.program.program import Binary, BodyBucket, Ending, Plan, Program, Statement
from fusee.program.recipes import Concatenated, Constant, Packed, Paired, Places, Quantized, Repeated, Share, Stored

CLASSES: Mapping[str, Any] = MappingProxyType(
    {
        each.__name__: each
        for group in (
            (AllGather, AllReduce, Aten, Attention, Feed, Linear, MergeMedia, Rotary, Rowwise, Sample, ShapeLogits),
            (ExpertForm, Experts, HeadNorm, HeadsForm, Route, SplitHeads),
            (Angles, Epilogue, Expression, LayerCache, MediaForm, Packing, Size, Split, Value),
            (AttentionForm, AttentionTile, EpilogueForm, MatrixTile, PageForm, RowForm, SlicedTile, VectorTile),
            (Binary, BodyBucket, Call, Ending, Kernel, Launch, Plan, Product, Program, Statement, Target),
            (Concatenated, Constant, Packed, Paired, Places, Quantized, Repeated, Share, Stored),
        )
        for each in group
    }
)
TABLE, TENSORS = "program.json", "constants.safetensors"


def encode(root: Any) -> dict[str, bytes]:
    rows: dict[Any, int] = {}
    table: list[Any] = []
    files: dict[str, bytes] = {}
    tensors: dict[str, torch.Tensor] = {}
    seen: dict[int, tuple[int, Any]] = {}  # by id; the object is kept so that its id is not used again

    def row_of(item: Any) -> int:
        if id(item) not in seen:
            row = describe(item)
            key = row if isinstance(row, tuple) else repr(row)  # 1, 1.0 and True are equal, but not the same
            if rows.setdefault(key, len(table)) == len(table):
                table.append(row)
            seen[id(item)] = rows[key], item
        return seen[id(item)][0]

    def describe(item: Any) -> Any:
        kind = type(item)
        if item is None or kind in (bool, int, float, str):
            return item
        if isinstance(item, tuple) and (kind is tuple or CLASSES.get(kind.__name__) is kind):
            return kind.__name__, *map(row_of, item)
        if CLASSES.get(kind.__name__) is kind:
            return kind.__name__, *(row_of(getattr(item, field.name)) for field in dataclasses.fields(item))
        if isinstance(item, Mapping):
            return "dict", *map(row_of, item.items())
        if isinstance(item, torch.dtype | torch.layout | torch.memory_format | torch.device):
            return "device" if kind is torch.device else "torch", row_of(str(item).removeprefix("torch."))
        if isinstance(item, torch.Tensor):
            tensors[name := str(len(tensors))] = item.contiguous()
            return "tensor", row_of(name)
        if isinstance(item, bytes):
            files[name := f"kernel_{len(files)}.cubin"] = item
            return "file", row_of(name)
        raise TypeError(f"{kind.__name__} is not among the classes that a stored program may hold.")

    row_of(root)
    return files | {TABLE: json.dumps(table, separators=(",", ":")).encode(), TENSORS: safetensors.torch.save(tensors)}


def decode(files: Mapping[str, bytes]) -> Any:
    makers: dict[str, Any] = {
        **CLASSES,
        "tuple": lambda *parts: parts,
        "dict": lambda *pairs: dict(pairs),
        "torch": lambda name: getattr(torch, name),
        "device": torch.device,
        "tensor": safetensors.torch.load(files[TENSORS]).__getitem__,
        "file": files.__getitem__,
    }
    items: list[Any] = []
    for row in json.loads(files[TABLE]):
        items.append(makers[row[0]](*map(items.__getitem__, row[1:])) if isinstance(row, list) else row)
    return items[-1]
