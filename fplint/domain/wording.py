"""Put counts and lists of names into a sentence."""

from collections.abc import Iterable


def count(number: int, noun: str) -> str:
    """Return the number with its noun: "1 batch", "1,024 batches"."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def some(items: Iterable[str], most: int = 3) -> str:
    """Return the first few items and the number of the rest: "a, b, c and 2 more"."""
    names = list(items)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def listed(items: Iterable[str], last: str = "and", *, most: int | None = None) -> str:
    """Return each item once: "a, b and c". If there are more than `most`, the last part counts the rest."""
    *others, final = [*dict.fromkeys(items)] or [""]
    if most and len(others) >= most:
        return some([*others, final], most - 1)
    return f"{', '.join(others)} {last} {final}" if others else final
