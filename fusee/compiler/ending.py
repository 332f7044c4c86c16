"""Find where the last layer stops writing the cache. From there on, only the rows that yield a token matter."""

from collections.abc import Mapping

from fusee.kernels.attention import Attention
from fusee.kernels.instructions import Bucket
from fusee.kernels.values import TOKENS, Value, values_in
from fusee.program.program import BodyBucket, Ending, Program, plan_statements


def find_ending(program: Program, buckets: Mapping[BodyBucket, Bucket]) -> Ending | None:
    """None if what follows the last attention's inputs still writes the cache, or reads any other input by row."""
    cut, last = [(index, each) for index, (_, each) in enumerate(program.body) if isinstance(each, Attention)][-1]
    if last.cache.cross or last.keys is not None:
        return None
    before, after = program.body[:cut], program.body[cut:]
    planned = {kind: plan_statements(after, bucket) for kind, bucket in buckets.items()}
    read = dict.fromkeys(values_in([next(iter(planned.values())), program.tail]))
    own, earlier = ({output for output, _ in each} for each in (after + program.tail, before))
    carried = tuple(value for value in read if TOKENS in value.shape and value not in own)
    if not all(value in earlier and _is_by_rows(value) for value in carried):
        return None
    return Ending({kind: len(instructions) for kind, instructions in planned.items()}, carried)


def _is_by_rows(value: Value) -> bool:
    return value.shape.count(TOKENS) == 1 and value.shape[: value.shape.index(TOKENS)] in ((), (1,))
