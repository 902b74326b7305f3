"""Showing names that come from files."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """`text` with each control or formatting character spelled out as an escape."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def shape_text(shape: Sequence[int | str | None] | None) -> str:
    return "any" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
