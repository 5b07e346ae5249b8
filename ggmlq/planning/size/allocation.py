"""Spending bytes where they remove the most error."""

import heapq

from .sampled_errors import Choice

_MOST_RESTARTS = 16


def spend(ladders: list[list[Choice]], spare: int, tolerance: int) -> list[int]:
    """If small upgrades have crowded out a large one and left bytes over, start with that one."""

    def rank(picks: list[int]) -> tuple[int, float]:
        loss = sum(ladder[pick].loss for ladder, pick in zip(ladders, picks, strict=True))
        return max(spare - _cost(ladders, picks), tolerance), loss

    plain = _allocate(ladders, spare, [0] * len(ladders))
    if rank(plain)[0] == tolerance:
        return plain
    below_top = [t for t, ladder in enumerate(ladders) if plain[t] + 1 < len(ladder)]
    starts = [
        [plain[t] + 1 if t == tensor else 0 for t in range(len(ladders))]
        for tensor in below_top[:_MOST_RESTARTS]
    ]
    rivals = [
        _allocate(ladders, spare, start) for start in starts if _cost(ladders, start) <= spare
    ]
    return min([plain, *(picks for picks in rivals if rank(picks)[0] == tolerance)], key=rank)


def _cost(ladders: list[list[Choice]], picks: list[int]) -> int:
    return sum(
        ladder[pick].size - ladder[0].size for ladder, pick in zip(ladders, picks, strict=True)
    )


def _allocate(ladders: list[list[Choice]], spare: int, start: list[int]) -> list[int]:
    """Repeatedly take the upgrade that removes the most error per byte, among those that fit."""
    picks, spare = list(start), spare - _cost(ladders, start)
    queue: list[tuple[float, int, int]] = []

    def offer(tensor: int) -> None:
        ladder, now = ladders[tensor], ladders[tensor][picks[tensor]]
        offers = [
            ((choice.loss - now.loss) / (choice.size - now.size), tensor, pick)
            for pick, choice in enumerate(ladder)
            if 0 < choice.size - now.size <= spare
        ]
        if offers:
            heapq.heappush(queue, min(offers))

    for tensor in range(len(ladders)):
        offer(tensor)
    while queue:
        _, tensor, pick = heapq.heappop(queue)
        cost = ladders[tensor][pick].size - ladders[tensor][picks[tensor]].size
        if cost <= spare:
            picks[tensor], spare = pick, spare - cost
        offer(tensor)
    return picks
