"""Messages for names that are not known."""

from collections.abc import Iterable

__all__ = ["unknown"]

MAX_LISTED = 12


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    # Shared letters bound difflib's ratio. A stray variable of our prefix then costs no import.
    by_lower = {
        candidate.lower(): candidate
        for candidate in known
        if 2 * sum(x in candidate.lower() for x in name.lower()) >= cutoff * len(name + candidate)
    }
    if not by_lower:
        return None
    import difflib

    matches = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that there is no such name, and give the nearest or else the choice."""
    known = list(known)
    if match := nearest(str(name), known):
        return f'there is no {kind} "{name}"; did you mean "{match}"?'
    choice = ", ".join(known[:MAX_LISTED]) + (", ..." if len(known) > MAX_LISTED else "")
    return f'there is no {kind} "{name}"; ' + (
        f"there are: {choice}" if known else "there are none"
    )
