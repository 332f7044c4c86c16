"""Paged attention in plain PyTorch."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch.nn import functional

from fusee.kernels.kv_cache import LayerCache
from fusee.kernels.step_inputs import PAGE_TABLES
from fusee.kernels.values import Step


class Gather(NamedTuple):
    """How to attend for some tiles of equal row count in one call. All layers of a KV group share it."""

    rows: torch.Tensor  # [tiles * count] of the step
    cache_rows: torch.Tensor  # [tiles, 2 * key heads, keys]
    mask: torch.Tensor  # [tiles, 1, count, keys]: 0 or -inf


def attend_tiles(step: Step, queries: torch.Tensor, cache: LayerCache, scale: float, cap: float | None) -> torch.Tensor:
    """[1, tokens, heads * head size] -> the same, in fp32."""
    page = cache.page
    if cache.cross:
        return _attend_to_images(step, queries[0].float(), cache, scale)[None]
    queries, storage = queries[0].float(), step[cache.storage].view(-1, page.head_size)
    output = queries.new_empty(queries.shape)
    for rows, cache_rows, mask in step.once(("gathers", cache.group), lambda: _gathers(step, cache)):
        tiles, _, count, length = mask.shape
        context = storage.index_select(0, cache_rows.view(-1)).float().view(tiles, 2, page.heads, length, -1)
        keys, values = context.unbind(1)
        chosen = queries.index_select(0, rows)
        if cap:
            heads = chosen.view(tiles, count, page.heads, -1, page.head_size).permute(0, 2, 3, 1, 4)
            scores = (heads @ keys[:, :, None].mT * (scale / cap)).tanh_() * cap + mask[:, None]
            mixed = (scores.softmax(-1) @ values[:, :, None]).permute(0, 3, 1, 2, 4)
        elif count == 1:  # heads that share keys become the rows of one product
            heads = chosen.view(tiles, page.heads, -1, page.head_size)
            mixed = functional.scaled_dot_product_attention(heads, keys, values, mask, scale=scale)
        else:
            heads = chosen.view(tiles, count, -1, page.head_size).transpose(1, 2)
            mixed = functional.scaled_dot_product_attention(
                heads, keys, values, mask, scale=scale, enable_gqa=True
            ).transpose(1, 2)
        output.index_copy_(0, rows, mixed.reshape(len(rows), -1))
    return output[None]


def _attend_to_images(step: Step, queries: torch.Tensor, cache: LayerCache, scale: float) -> torch.Tensor:
    page, output = cache.page, torch.zeros_like(queries)
    for row, count, last_key, table in step[cache.tiles.decode].tolist() + step[cache.tiles.prefill].tolist():
        last_slots = step[PAGE_TABLES][table + cache.group :: cache.groups][: last_key // page.size + 1].long()
        if last_slots[0] >= 0:
            filled = torch.arange(page.size) <= last_slots[:, None] % page.size
            pages = step[cache.storage][last_slots // page.size].permute(1, 2, 0, 3, 4)
            keys, values = pages[:, :, filled].float()[:, None]  # each [1, key heads, keys, head size]
            heads = queries[row : row + count].view(1, count, -1, page.head_size).transpose(1, 2)
            mixed = functional.scaled_dot_product_attention(heads, keys, values, scale=scale, enable_gqa=True)
            output[row : row + count] = mixed.transpose(1, 2).reshape(count, -1)
    return output


def _gathers(step: Step, cache: LayerCache) -> list[Gather]:
    by_length = defaultdict(list)  # so that padding to the longest at most doubles the work
    for tile in step[cache.tiles.decode].tolist():
        by_length[max(tile[2], 255).bit_length()].append(tile)
    batches = [*by_length.values(), *([tile] for tile in step[cache.tiles.prefill].tolist())]
    return [_gather(step, cache, torch.tensor(tiles)) for tiles in batches]


def _gather(step: Step, cache: LayerCache, tiles: torch.Tensor) -> Gather:
    first_row, counts, first_position, table = tiles[:, :, None].unbind(1)  # each [tiles, 1]
    within = torch.arange(int(counts[0]))
    positions, end = first_position + within, first_position + counts
    start = (first_position - cache.window + 1).clamp(min=0) if cache.window else torch.zeros_like(end)
    keys = start + torch.arange(int((end - start).max()))
    distance = positions[:, :, None] - keys[:, None, :]
    hidden = (distance < 0) | (distance >= cache.window) if cache.window else distance < 0
    keys = keys.minimum(end - 1)  # padding reads a written slot again: any other may hold NaN
    pages = step[PAGE_TABLES][table + keys // cache.page.size * cache.groups + cache.group].long()
    heads = torch.arange(2 * cache.page.heads)[:, None]
    cache_rows = cache.head_rows(pages[:, None], heads, keys[:, None] % cache.page.size)
    return Gather((first_row + within).flatten(), cache_rows, torch.where(hidden, -torch.inf, 0.0).float()[:, None])
