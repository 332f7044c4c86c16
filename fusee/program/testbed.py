"""Run and time a program's statements on random tensors, with no checkpoint and no scheduler."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

import torch

from fusee.inputs.media_items import cross_table
from fusee.kernels import step_inputs as fields
from fusee.kernels.experts import Experts
from fusee.kernels.instructions import SCRATCH, Bucket, Instruction, Kernel, Target, blocks
from fusee.kernels.packed import pack_groups
from fusee.kernels.values import ANY, SAMPLES, TOKENS, Value, values_in
from fusee.program.binding import Action, as_bytes, bind
from fusee.program.program import Binary, Program
from fusee.program.recipes import Packed


class Card:
    """The current GPU, with a stream of its own. Use it in a `with`."""

    def __init__(self, target: Target) -> None:
        from fusee.program.cubin_launcher import CubinLauncher

        self.target, self.device, self._stream = target, torch.device("cuda"), torch.cuda.Stream()
        self._context = torch.cuda.stream(self._stream)
        self.launcher = CubinLauncher(self._stream, target.dependent_launch)

    def __enter__(self) -> "Card":
        torch.cuda.synchronize()
        self._context.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.synchronize()
        self._context.__exit__(None, None, None)
        self.launcher.close()

    def load(self, binaries: Mapping[Kernel, Binary]) -> None:
        self.launcher.load(binaries)

    def replayer(self, actions: Sequence[Action]) -> Action:
        """The actions as one CUDA graph, so that the host's launch cost is not timed."""
        for action in actions:
            action()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            for action in actions:
                action()
        finally:
            graph.capture_end()
        return graph.replay

    def microseconds(self, actions: Sequence[Action], repeats: int = 5) -> float:
        """The median time of all the actions in turn."""
        replay, events = self.replayer(actions), [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 2)]
        for event in events[:-1]:
            event.record()
            replay()
        events[-1].record()
        self._stream.synchronize()
        return 1e3 * statistics.median(events[index].elapsed_time(events[index + 1]) for index in range(1, repeats + 1))


class Testbed:
    """One step: `rows` requests that each decode at `context`, or one request that prefills `rows` tokens."""

    def __init__(
        self, program: Program, card: Card, rows: int, context: int, prefill: bool = False,
        weights: dict[str, torch.Tensor] | None = None,
    ) -> None:  # fmt: skip
        """`weights` is filled as needed, and lets testbeds share theirs."""
        self.program, self.card, self.prefill = program, card, prefill
        self.requests, self.context = (1, rows) if prefill else (rows, min(context, program.max_model_len))
        sizes, tuned = {TOKENS: rows, SAMPLES: self.requests}, program.plan.tuned if program.plan else {}
        self.bucket = Bucket(card.target, sizes, program.max_sequences, not prefill, tuned)
        self._pages = self.requests * blocks(self.context, program.page_size) * len(program.windows)
        self._weights = {} if weights is None else weights
        self._routed = {each.routes: each.experts for _, each in program.body if isinstance(each, Experts)}
        inputs = self._describe_step()
        self.step_inputs = (*inputs, fields.seat_counts(program.logits.width))
        self._tensors = {value.name: each.to(card.device, value.dtype).contiguous() for value, each in inputs.items()}
        self._blank = torch.zeros(16, dtype=torch.uint8, device=card.device)
        self._scratch: dict[tuple[str, int], torch.Tensor] = {}

    def tensors(self, tree: object) -> dict[str, torch.Tensor]:
        """A tensor for each Value in the tree, made on first use."""
        return {value.name: self._tensor(value) for value in values_in(tree) if not value.name.startswith(SCRATCH)}

    def actions(
        self, instructions: Iterable[Instruction], tensors: Mapping[str, torch.Tensor] | None = None
    ) -> list[Action]:
        """Only those that a CUDA graph can hold."""
        actions = []
        for instruction in instructions:
            # Attention reads one tile even from an empty list.
            given = {**self.tensors(instruction), **(tensors or {})}
            memory = {name: as_bytes(each) if each.numel() else self._blank for name, each in given.items()}
            for value in (each for each in values_in(instruction) if each.name.startswith(SCRATCH)):
                memory[value.name] = self._scratch_for(value)
            (piece,) = bind([instruction], memory, self.bucket.sizes, self.card.launcher)
            actions += piece.actions if piece.capturable else []
        return actions

    def _scratch_for(self, value: Value) -> torch.Tensor:
        key = value.name, value.bytes({})
        if key not in self._scratch:
            self._scratch[key] = torch.zeros(key[1], dtype=torch.uint8, device=self.card.device)
        return self._scratch[key]

    def _tensor(self, value: Value) -> torch.Tensor:
        is_weight = value in self.program.weights
        owner = self._weights if is_weight else self._tensors
        if value.name not in owner:
            is_by_seat = value not in self.program.storages
            shape = value.sized({**self.bucket.sizes, ANY: self.requests if is_by_seat else self._pages})
            tensor = torch.zeros(shape, dtype=value.dtype, device=self.card.device)
            if tensor.is_floating_point():  # zeros would hide faults, and run faster than real data
                tensor.normal_(0, value.width**-0.5 if is_weight and len(shape) == 2 else 1)
            elif isinstance(recipe := self.program.weights.get(value), Packed):
                tensor = _random_part(recipe, tensor)
            if experts := self._routed.get(value):
                chosen = torch.rand(*shape[:-1], experts, device=tensor.device).topk(value.width // 2)
                tensor = torch.cat((chosen.indices, chosen.values), -1)
            owner[value.name] = tensor
        return owner[value.name]

    def _describe_step(self) -> dict[Value, torch.Tensor]:
        rows, size, groups = self.bucket.sizes[TOKENS], self.program.page_size, len(self.program.windows)
        tables, each = torch.randperm(self._pages).view(self.requests, -1, groups), torch.arange(rows)
        owners, positions = (0 * each, each) if self.prefill else (each, 0 * each + self.context - 1)
        step = fields.TILE_ROWS if self.prefill else 1
        tiles = torch.stack((each, (rows - each).clamp(max=step), positions, owners * tables[0].numel()), 1)[::step]
        slots = tables[owners, positions // size] * size + positions[:, None] % size
        # Cross-attention sees one image, as long as the context, which lies in the first group's pages.
        images = tables[:, :, :1].repeat(1, 1, self.program.cross_groups).numpy()
        last_slots = torch.from_numpy(cross_table(images, size, self.context))
        crossing = torch.stack(
            (*tiles.T[:2], 0 * tiles[:, 0] + self.context - 1, tables.numel() + owners[::step] * last_slots[0].numel()),
            1,
        )
        lists: dict[Value, torch.Tensor] = {}
        for names, listed in ((fields.OWN_TILES, tiles), (fields.CROSS_TILES, crossing)):
            decodes, prefills = (listed[:0], listed) if self.prefill else (listed, listed[:0])
            lists |= dict(zip(names, (torch.tensor([len(decodes), len(prefills)]), decodes, prefills), strict=True))
        return {
            **lists,
            fields.MEDIA_PICKS: torch.zeros(1, rows),
            fields.FED_TOKENS: torch.randint(self.program.logits.width, (1, rows)),
            fields.POSITIONS: positions[None],
            fields.PAGE_TABLES: torch.cat((tables.flatten(), last_slots.flatten())),
            fields.SAMPLE_ROWS: each[-self.requests :],
            fields.SAMPLE_SEATS: each[: self.requests],
            fields.TEMPERATURES: torch.zeros(self.requests),
            fields.SHAPING: torch.zeros(self.requests, fields.SHAPING.width),
            fields.TOKEN_LIMIT: torch.tensor([self.program.logits.width]),
            fields.NOISE_KEYS: torch.zeros(self.requests, 2),
            fields.LAST_SAMPLED: torch.zeros(self.requests),
            **{
                fields.cache_slots(group): slots[:, group].clone(memory_format=torch.contiguous_format)
                for group in range(groups)
            },
        }


def _random_part(recipe: Packed, like: torch.Tensor) -> torch.Tensor:
    if recipe.part == "order":
        return torch.randperm(len(like)).to(like)
    bits = torch.randint_like(like, -(2**31), 2**31)
    scales = torch.rand(like.shape, device=like.device) / 8 * (like.shape[1] * recipe.group) ** -0.5
    return bits if recipe.part == "words" else pack_groups(scales.half(), bits & 15)
