"""The log, and tables for it."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


def get_logger() -> logging.Logger:
    """MMEngine's current logger where that package is in use, and otherwise the logger 'mmext'."""
    if module := sys.modules.get('mmengine.logging'):
        return module.MMLogger.get_current_instance()
    return logging.getLogger('mmext')


def text_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)]
    return '\n'.join(''.join(map(str.rjust, row, widths)) for row in cells)


def warn_from_any_rank(message: str) -> None:
    """MMEngine shows only the errors of other ranks than 0, which may never meet the same data."""
    dist = sys.modules.get('mmengine.dist')
    get_logger().log(logging.ERROR if dist and dist.get_rank() else logging.WARNING, message)


@contextmanager
def without_info() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(before)
