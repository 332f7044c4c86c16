"""Where each step input lies in the one int32 buffer that is copied to the GPU for a step."""

from collections.abc import Mapping

import numpy as np

from fusee.inputs.media_items import MOST_PAGES_A_PROMPT
from fusee.kernels import step_inputs as fields
from fusee.kernels.instructions import SHARED, blocks
from fusee.kernels.values import Value
from fusee.program.program import BodyBucket, Program


class StepLayout:
    """The tail's inputs come first and never move, so that any tail can follow any body.

    The page tables come last, so that the copy can stop where they end.
    """

    def __init__(self, program: Program, bucket: BodyBucket, whole: bool = True) -> None:
        """A body that is not `whole` is only its ending."""
        samples, tokens, groups = program.max_sequences, bucket.tokens, len(program.windows)

        def tiles(lists: fields.TileLists) -> list[tuple[Value, int, int]]:
            decodes, prefills = fields.tile_bounds(tokens, samples, bucket.decode_only, lists is fields.CROSS_TILES)
            return [(lists.counts, 2, 0), (lists.decode, 4 * decodes, 0), (lists.prefill, 4 * max(prefills, 1), 0)]

        prefixes = [(fields.PREFIX_TILES, 8 * fields.prefix_tile_bound(tokens), 0), (fields.PREFIX_ROWS, tokens, 0)]
        prefixes.append((fields.PREFIX_SPANS, 2 * tokens, 0))
        by_row = [  # value, length, padding
            (fields.FED_TOKENS, tokens, 0),
            (fields.POSITIONS, tokens, 0),
            *((fields.cache_slots(group), tokens, -1) for group in range(groups)),
            *([(fields.MEDIA_PICKS, tokens, -1)] if program.media else []),
            *(prefixes if bucket.contexts == SHARED else []),
            *(tiles(fields.CROSS_TILES) if program.cross_groups else []),
        ]
        parts = [
            (fields.SAMPLE_ROWS, samples, 0),
            (fields.SAMPLE_SEATS, samples, -1),
            (fields.TEMPERATURES, samples, 0),
            (fields.NOISE_KEYS, 2 * samples, 0),
            (fields.SHAPING, fields.SHAPING.width * samples, 0),
            (fields.TOKEN_LIMIT, 1, 0),
            *tiles(fields.OWN_TILES),
            *(by_row if whole else []),
            (fields.PAGE_TABLES, 0, 0),
        ]
        lengths = [4 * blocks(length, 4) for _, length, _ in parts]  # kernels assume 16-byte alignment
        self.offsets = {value.name: sum(lengths[:index]) for index, (value, _, _) in enumerate(parts)}
        self._padding = np.repeat([padding for _, _, padding in parts], lengths).astype(np.int32)
        self.capacity = sum(lengths) + samples * groups * blocks(program.max_model_len, program.page_size)
        self.capacity += (samples * MOST_PAGES_A_PROMPT + program.cross_groups) * bool(program.cross_groups)

    def pack(self, inputs: Mapping[str, np.ndarray], buffer: np.ndarray) -> int:
        """Write a step's inputs, and return how much of the buffer they take."""
        buffer[: len(self._padding)] = self._padding
        for name, offset in self.offsets.items():
            array = inputs[name]
            buffer[offset : offset + array.size] = array.reshape(-1).view(np.int32)
        return len(self._padding) + inputs[fields.PAGE_TABLES.name].size
