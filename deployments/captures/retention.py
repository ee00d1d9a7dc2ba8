"""Which files go to keep a tag's captures within `max_mb`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from deployments.captures.records import UNLABELLED, Capture

# These bound the Supervisor's memory, however small the images are.
MOST_UNLABELLED_FILES = 200_000
MOST_REPEATS = 20


def repeats(capture: Capture) -> list[str]:
    """Returns a labelled image's second copy, and the sightings that many newer ones of their kind repeat."""
    copies = [path for path in capture.files if not path.endswith(".json") and path != capture.image]
    counts, surplus = Counter[object](), set()
    for each in capture.sightings:
        counts[kind := (each.served.revision, each.reasons)] += 1
        if counts[kind] > MOST_REPEATS:
            surplus.add(id(each))
    paths = [path for path, record in capture.files.items() if id(record) in surplus]
    return paths + [path for path in copies if path.startswith(UNLABELLED)]


def to_evict(captures: Iterable[Capture], sizes: Mapping[str, int], max_bytes: float) -> Iterator[Capture]:
    """Yields unlabelled captures until the rest fit: the discarded first, then those longest unseen."""
    excess = sum(sizes.values()) - max_bytes
    files = sum(path.startswith(UNLABELLED) for path in sizes)
    if excess <= 0 and files <= MOST_UNLABELLED_FILES:
        return
    unlabelled = (each for each in captures if not each.is_shelved)
    for capture in sorted(unlabelled, key=lambda each: (not each.is_discarded, each.last_seen)):
        yield capture
        for path in unlabelled_files(capture):
            excess, files = excess - sizes[path], files - 1
        if excess <= 0 and files <= MOST_UNLABELLED_FILES:
            return


def unlabelled_files(capture: Capture) -> list[str]:
    return [path for path in capture.files if path.startswith(UNLABELLED)]
