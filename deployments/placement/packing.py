"""Fits shares onto cards. No state, no I/O."""

from collections.abc import Sequence

# Ray's own resolution, in which sums are exact.
_WHOLE = 10_000
# Packing is NP-hard, so a very tight set of very many shares is given up on.
_MOST_DEAD_ENDS = 5_000


def pack(
    wanted: Sequence[tuple[float, int]], loads: dict[str, float], as_ray_does: bool = False
) -> list[tuple[str, ...]] | None:
    """Returns the cards for each (share, replicas) of `wanted`, or None if they can't all be fitted.

    `wanted` has the largest share first. A replica prefers the card with fewest of its model's replicas, then
    the emptiest, and tries others at a dead end. `as_ray_does` allows only the fullest card that fits.
    """
    free = {card: _WHOLE - round(load * _WHOLE) for card, load in loads.items()}
    replicas = [
        (at, round(share * _WHOLE)) for at, (share, count) in enumerate(wanted) for _ in range(count) if share
    ]
    chosen: list[list[str]] = [[] for _ in wanted]
    dead_ends: set[tuple[int, ...]] = set()

    def state(done: int) -> tuple[int, ...]:
        return done, *sorted(free.values())

    def choices(done: int) -> list[str]:
        """Returns the cards that the next replica may take, the best last."""
        owner, size = replicas[done]
        usable = sum(each for each in free.values() if each >= replicas[-1][1])
        if state(done) in dead_ends or usable < sum(size for _, size in replicas[done:]):
            return []
        fitting = [card for card in free if free[card] >= size]
        if as_ray_does:
            return sorted(fitting, key=free.__getitem__)[:1]
        return sorted(fitting, key=lambda card: (chosen[owner].count(card), -free[card]))[::-1]

    untried: list[list[str]] = []
    done = 0
    while done < len(replicas):
        if len(untried) == done:
            untried.append(choices(done))
        if untried[done]:
            owner, size = replicas[done]
            chosen[owner].append(card := untried[done].pop())
            free[card] -= size
            done += 1
            continue
        dead_ends.add(state(done))
        if not done or len(dead_ends) > _MOST_DEAD_ENDS:
            return None
        untried.pop()
        done -= 1
        owner, size = replicas[done]
        free[chosen[owner].pop()] += size
    return [tuple(cards) for cards in chosen]
