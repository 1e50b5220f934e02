"""Matching a sheet's IDs, which may have lost their leading zeros, to recorded ones."""

from collections import defaultdict
from collections.abc import Collection, Iterable


def strip_leading_zeros(identifier: str) -> str:
    """Return what a spreadsheet makes of `identifier` when it reads it as a number."""
    return (identifier.lstrip("0") or "0") if identifier.isdecimal() else identifier


class IdentifierIndex[Item]:
    """Items by their normalised IDs. `sheet_ids` are all the normalised IDs of the sheet."""

    def __init__(self, items: Iterable[tuple[str, Item]], sheet_ids: Collection[str]) -> None:
        self._items: dict[str, dict[str, list[Item]]] = defaultdict(lambda: defaultdict(list))
        for identifier, item in items:
            # An ID that the sheet spells in full belongs to that row alone.
            key = identifier if identifier in sheet_ids else strip_leading_zeros(identifier)
            if key in sheet_ids:
                self._items[key][identifier].append(item)

    def find_matches(self, sheet_id: str) -> list[list[Item]]:
        """Return the items of each ID that `sheet_id` may stand for. Two lists are ambiguous."""
        return list(self._items.get(sheet_id, {}).values())
