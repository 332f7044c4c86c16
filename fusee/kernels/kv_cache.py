"""The layout of a layer's paged keys and values, and the plain way to write them."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from fusee.kernels.instructions import Bucket, Launch, launch, power_of_two
from fusee.kernels.ordering import start_next_launch, wait_for_inputs
from fusee.kernels.step_inputs import CROSS_TILES, OWN_TILES, TileLists, cache_slots
from fusee.kernels.values import ANY, Step, Value

PAGE_SIZE = 64  # tokens


@dataclass(frozen=True)
class PageForm:
    """A page is [2, heads, size, head_size]: keys, then values."""

    heads: int
    size: int
    head_size: int


@dataclass(frozen=True)
class LayerCache:
    """One layer's place in the cache. Layers of different groups share a storage, on different pages."""

    storage_index: int
    group: int
    groups: int
    window: int | None  # a token attends to this many tokens, itself included
    page: PageForm
    dtype: torch.dtype
    cross: bool = False  # it holds the keys and values of images, in groups that are counted apart

    @property
    def tiles(self) -> TileLists:
        return CROSS_TILES if self.cross else OWN_TILES

    @property
    def storage(self) -> Value:
        page = self.page
        return Value(f"cache_{self.storage_index}", (ANY, 2, page.heads, page.size, page.head_size), self.dtype)

    @property
    def slots(self) -> Value:
        return cache_slots(self.group)

    def write(self, step: Step, keys_and_values: torch.Tensor) -> None:
        """Store [tokens, 2 * heads * head_size]. References see no padding, so every slot is real."""
        page = self.page

        def find_rows() -> torch.Tensor:
            slots = step[self.slots].long()[:, None]
            heads = torch.arange(2 * page.heads, device=slots.device)
            return self.head_rows(slots // page.size, heads, slots % page.size).flatten()

        rows = step.once(("cache rows", self.group), find_rows)
        heads = keys_and_values.to(self.dtype).reshape(-1, page.head_size)
        step[self.storage].view(-1, page.head_size).index_copy_(0, rows, heads)

    def head_rows(self, pages: torch.Tensor, heads: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """Rows of the storage seen as [-1, head_size]. Value heads are numbered after key heads."""
        return (pages * (2 * self.page.heads) + heads) * self.page.size + offsets

    def plan_write(self, keys: Value, values: Value, bucket: Bucket) -> Launch:
        arguments = keys, values, self.slots, self.storage
        block = power_of_two(keys.width)
        return launch(write_cache, bucket, (keys.rows(bucket.sizes),), arguments, PAGE=self.page, BLOCK=block)


@triton.jit
def head_offset(page, head, offset, PAGE: tl.constexpr):
    """Where one token's head starts in a storage. A storage can pass 2**31 elements."""
    within = (head * PAGE.size + offset) * PAGE.head_size
    return page.to(tl.int64) * (2 * PAGE.heads * PAGE.size * PAGE.head_size) + within


@triton.jit
def store_in_cache(storage, slots, columns, tile, mask, PAGE: tl.constexpr):
    """`columns` count through a token's keys and then its values."""
    start = head_offset(slots // PAGE.size, columns // PAGE.head_size, slots % PAGE.size, PAGE)
    tl.store(storage + start + columns % PAGE.head_size, tile, mask & (slots >= 0))


@triton.jit
def write_cache(keys, values, slots, storage, PAGE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    start_next_launch(PDL)
    WIDTH: tl.constexpr = PAGE.heads * PAGE.head_size
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    slot, inside = tl.load(slots + row + tl.zeros_like(columns)), columns < WIDTH
    wait_for_inputs(PDL)
    store_in_cache(storage, slot, columns, tl.load(keys + row * WIDTH + columns, inside), inside, PAGE)
    store_in_cache(storage, slot, WIDTH + columns, tl.load(values + row * WIDTH + columns, inside), inside, PAGE)
