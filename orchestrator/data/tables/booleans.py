"""The literals that programs write for true and false."""

from collections.abc import Iterable

BOOLEAN_LITERALS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0"), False
)


def map_boolean_aliases(values: Iterable[str]) -> dict[str, str]:
    """Map each boolean literal to the one of `values` that has the same meaning.

    Return an empty mapping unless `values` is one lowercase literal for true and one for false.
    """
    pair = list(values)
    value_by_meaning = {BOOLEAN_LITERALS.get(value): value for value in pair}
    if len(pair) != 2 or value_by_meaning.keys() != {True, False}:
        return {}
    return {literal: value_by_meaning[meaning] for literal, meaning in BOOLEAN_LITERALS.items()}
