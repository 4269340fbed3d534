"""Formatting of the fragments that many messages share."""

from collections.abc import Iterable
from difflib import get_close_matches


def find_closest_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate most similar to `name`, ignoring case, or None if none is close."""
    names_by_casefold = {candidate.casefold(): candidate for candidate in candidates}
    matches = get_close_matches(name.casefold(), names_by_casefold, n=1)
    return names_by_casefold[matches[0]] if matches else None


def suggest_name(name: str, candidates: Iterable[str], max_items: int = 12) -> str:
    """Return a sentence that suggests the closest match to `name`, or else lists `candidates`."""
    names = list(candidates)
    if (closest_name := find_closest_name(name, names)) is not None:
        return f"Did you mean {closest_name}?"
    return f"Choose from: {format_list(names, max_items)}."


def format_list(items: Iterable[object], max_items: int = 12) -> str:
    """Join the first `max_items` of `items` with commas, and append the count of the rest."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - max_items:,} more" if len(texts) > max_items else ""
    return ", ".join(texts[:max_items]) + suffix


def format_ambiguous_id(prefix: str, ids: Iterable[str]) -> str:
    """Return the error message for a `prefix` that matches all of `ids`."""
    examples = format_list(full_id[: len(prefix) + 6] for full_id in ids)
    return f"Several ids start with {prefix}, such as {examples}. Use a longer prefix."


def pluralize(count: float, noun: str) -> str:
    return f"{count:,g} {noun}{'' if count == 1 else 's'}"
