"""Tables for the log."""

from collections.abc import Sequence


def text_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)]
    return '\n'.join(''.join(map(str.rjust, row, widths)) for row in cells)
