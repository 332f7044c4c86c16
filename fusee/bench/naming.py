"""Names for a program's statements in tables."""

from typing import Any

from fusee.compiler.printing import operation_name
from fusee.kernels.attention import Attention
from fusee.kernels.expression import VALUE
from fusee.kernels.linear import Linear
from fusee.kernels.rowwise import Rowwise
from fusee.program.program import Statement


def describe(statement: Statement) -> str:
    """A short name, equal for the statements that do the same work in different layers."""
    operation: Any = statement.operation
    if isinstance(operation, Linear):
        epilogue = operation.epilogue
        extras: dict[str, object] = {"rotary": epilogue.angles, "kv": epilogue.cache, "gated": epilogue.paired}
        extras["residual"] = epilogue.expression.operands("matrix")
        parts = [*_stages(operation.prologue), "x".join(map(str, operation.shape)), *["int4"] * bool(operation.packing)]
        return "product " + "+".join([*parts, *(name for name, present in extras.items() if present)])
    if isinstance(operation, Attention):
        page, window = operation.cache.page, operation.cache.window
        heads = f"{operation.queries.width // page.head_size}/{page.heads}x{page.head_size}"
        return f"{'cross-' * operation.cache.cross}attention {heads}" + (f" window {window}" if window else "")
    if isinstance(operation, Rowwise):
        pointwise = [operation.expression.kind] if operation.expression != VALUE else []
        return f"rowwise {'+'.join([*_stages(operation), *pointwise]) or 'cast'} {statement.output.width}"
    return operation_name(operation).lower()


def _stages(rowwise: Rowwise) -> list[str]:
    return [name for name, stage in (("gather", rowwise.picks), ("norm", rowwise.epsilon)) if stage is not None]
