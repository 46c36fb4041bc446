"""Randomness that depends only on a name and a position, so that resumed work repeats exactly."""

from collections.abc import Sequence

import torch

from preftune.digest import derive_seed


def seeded(*name: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*name))


def prompts_at(prompts: Sequence[str], start: int, count: int, name: object) -> list[str]:
    """A slice of an endless stream that goes through `prompts` in a new order each time."""
    places = [divmod(position, len(prompts)) for position in range(start, start + count)]
    orders = {lap: torch.randperm(len(prompts), generator=seeded(name, lap)) for lap in dict(places)}
    return [prompts[int(orders[lap][index])] for lap, index in places]
