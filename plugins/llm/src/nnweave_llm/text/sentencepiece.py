"""SentencePiece's byte-pair encoding, which merges by the scores of the tokens.

The `tokenizers` package merges by a strict ranking of pairs. That splits text otherwise where
scores tie, as they all do in some converted files.
"""

import heapq
from collections.abc import Mapping, Sequence

from nnweave.errors import InputError
from nnweave_llm.text.pieces import SPACE


def encode_by_scores(text: str, ids: Mapping[str, int], scores: Sequence[float]) -> list[int]:
    """Join the two neighbours that make the best token, leftmost first, until none make one."""
    text = text.replace(" ", SPACE)
    # Each part is known by its start. `ends` is 0 at the start of one that was merged away.
    ends, before = list(range(1, len(text) + 1)), list(range(-1, len(text)))
    queue: list[tuple[float, int, int]] = []

    def offer(start: int) -> None:
        if start >= 0 and ends[start] < len(text):
            end = ends[ends[start]]
            if (token := ids.get(text[start:end])) is not None:
                heapq.heappush(queue, (-scores[token], start, end))

    for start in range(len(text)):
        offer(start)
    while queue:
        _, start, end = heapq.heappop(queue)
        if 0 < (middle := ends[start]) < end and ends[middle] == end:
            ends[start], ends[middle], before[end] = end, 0, start
            offer(before[start])
            offer(start)
    parts = (text[start:end] for start, end in enumerate(ends) if end)
    return [token for part in parts for token in _tokens(part, ids)]


def _tokens(part: str, ids: Mapping[str, int]) -> list[int]:
    try:
        return [ids[part]] if part in ids else [ids[f"<0x{x:02X}>"] for x in part.encode()]
    except KeyError:
        raise InputError(f"the model has no token for {part!r}") from None
