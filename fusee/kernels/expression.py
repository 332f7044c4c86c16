"""Pointwise expressions as data, with one evaluator in PyTorch and one emitter to Triton. Both work in fp32."""

import functools
import hashlib
import linecache
import operator
from collections.abc import Callable, Iterator, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn import functional

from fusee.kernels.values import Operand, Step

# name: (PyTorch function, Triton source)
FUNCTIONS: MappingProxyType[str, tuple[Callable[..., Any], str]] = MappingProxyType(
    {
        "add": (operator.add, "{0} + {1}"),
        "sub": (operator.sub, "{0} - {1}"),
        "mul": (operator.mul, "{0} * {1}"),
        "div": (operator.truediv, "{0} / {1}"),
        "neg": (operator.neg, "-{0}"),
        "exp": (torch.exp, "tl.exp({0})"),
        "rsqrt": (torch.rsqrt, "tl.rsqrt({0})"),
        "sigmoid": (torch.sigmoid, "tl.sigmoid({0})"),
        "tanh": (torch.tanh, "2.0 * tl.sigmoid(2.0 * {0}) - 1.0"),
        "relu": (torch.relu, "tl.where({0} < 0.0, 0.0, {0})"),
        "silu": (functional.silu, "{0} * tl.sigmoid({0})"),
        "gelu": (functional.gelu, "0.5 * {0} * (1.0 + tl.erf({0} * 0.7071067811865476))"),
        "gelu_tanh": (
            lambda x: functional.gelu(x, approximate="tanh"),
            "{0} * tl.sigmoid(1.5957691216057308 * ({0} + 0.044715 * {0} * {0} * {0}))",
        ),
    }
)


class Expression(NamedTuple):
    """One of FUNCTIONS applied to expressions, or a leaf with one argument:

    value     the index of an incoming value: the row that a prologue read, or a product
    matrix    an operand of the result's shape, such as the residual stream
    vector    a weight with one entry a column, such as a norm's gain
    constant  a finite float
    """

    kind: str
    arguments: tuple[Any, ...]

    def leaves(self) -> Iterator["Expression"]:
        if self.kind in FUNCTIONS:
            for argument in self.arguments:
                yield from argument.leaves()
        else:
            yield self

    def operands(self, kind: str) -> tuple[Operand, ...]:
        """The distinct operands of one kind of leaf, in order."""
        return tuple(dict.fromkeys(leaf.arguments[0] for leaf in self.leaves() if leaf.kind == kind))

    def substitute(self, replacements: "dict[Expression, Expression]") -> "Expression":
        """Replace leaves, all at once."""
        if self.kind not in FUNCTIONS:
            return replacements.get(self, self)
        return Expression(self.kind, tuple(argument.substitute(replacements) for argument in self.arguments))

    def numbered(self) -> "Expression":
        """With each operand replaced by its place in `operands`, so that layers share one kernel."""
        return self.substitute(
            {
                leaf(kind, operand): leaf(kind, index)
                for kind in ("matrix", "vector")
                for index, operand in enumerate(self.operands(kind))
            }
        )

    def evaluate(self, step: Step, values: Sequence[torch.Tensor]) -> Any:
        kind, arguments = self
        if kind == "value":
            return values[arguments[0]]
        if kind == "constant":
            return arguments[0]
        if kind in FUNCTIONS:
            return FUNCTIONS[kind][0](*[argument.evaluate(step, values) for argument in arguments])
        return step[arguments[0]].float()


def leaf(kind: str, argument: Any) -> Expression:
    return Expression(kind, (argument,))


VALUE = leaf("value", 0)
SECOND_VALUE = leaf("value", 1)


@functools.cache
def keeps_zero(expression: Expression) -> bool:
    """Whether it gives zero where its values and operands are all zero."""
    alone = expression.substitute({each: VALUE for each in expression.leaves() if each.kind != "constant"})
    return bool(alone.evaluate(Step({}, {}), [torch.zeros((), device="cpu")]) == 0)


def to_triton(expression: Expression) -> Any:
    """A Triton function of (values, matrices, vectors), three tuples of tiles, for a numbered expression."""
    names: dict[Expression, str] = {}
    lines = []

    def emit(part: Expression) -> str:
        if part.kind == "constant":
            return f"({float(part.arguments[0])!r})"
        if part.kind not in FUNCTIONS:
            return f"{part.kind}[{int(part.arguments[0])}]"
        if part not in names:
            text = FUNCTIONS[part.kind][1].format(*map(emit, part.arguments))
            names[part] = f"term_{len(names)}"
            lines.append(f"    {names[part]} = {text}\n")
        return names[part]

    result = emit(expression)
    lines.append(f"    return {result}\n")
    name = "expression_" + hashlib.sha256("".join(lines).encode()).hexdigest()[:16]
    lines.insert(0, f"def {name}(value, matrix, vector):\n")
    # Triton reads a function's source back through `inspect`, which looks in linecache.
    source, filename = "".join(lines), f"<{name}>"
    linecache.cache[filename] = (len(source), None, lines, filename)
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, filename, "exec"), scope)
    return triton.jit(scope[name])


@triton.jit
def load_each(pointers, offsets, mask):
    """The same tile of each operand in a tuple."""
    return [tl.load(pointer + offsets, mask, 0.0).to(tl.float32) for pointer in pointers]
