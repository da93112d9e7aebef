"""A CSV file as a spreadsheet saves it: its header, its rows, and the numbers in its columns."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from mmext.geo.io.scene_names import public_name

from .label_text import number, read_text, tidy

_DELIMITERS = ',;\t|'
_MOST_TITLE_ROWS = 20
_THOUSANDS = r'[-+]?[1-9]\d{0,2}%s\d{3}'


def column_key(heading: str) -> str:
    """The same for 'x_min', 'X Min' and 'xmin (px)'."""
    return re.sub(r'\(.*\)|\[.*\]|[\W_]', '', tidy(heading).casefold())


@dataclass
class Sheet:
    name: str
    header: list[str]
    rows: dict[int, list[str]]  # By their line. Each is as long as the header.
    delimiter: str

    @classmethod
    def read(cls, path: str, is_header: Callable[[list[str]], bool]) -> 'Sheet | None':
        """None if none of its first rows ``is_header``, which is given the keys of the columns."""
        text, name = read_text(path), public_name(path)
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # An outline may be long.
        for delimiter in _DELIMITERS:
            reader = csv.reader(
                io.StringIO(text, newline=''), delimiter=delimiter, skipinitialspace=True
            )
            try:
                top = islice(reader, _MOST_TITLE_ROWS)
                if header := next((r for r in top if is_header(list(map(column_key, r)))), None):
                    filled = (row for row in reader if row != header and ''.join(row).strip())
                    rows = dict((reader.line_num, row) for row in filled)
                    return cls(name, header, rows, delimiter)
            except csv.Error as error:
                raise ValueError(
                    f'{name}, line {reader.line_num}: {error}; check its quotation marks'
                ) from None
        return None

    def __post_init__(self) -> None:
        width = max(place for place, heading in enumerate(self.header, 1) if heading.strip())
        for line, row in self.rows.items():
            if ''.join(row[len(self.header) :]).strip() or len(row) < width:
                raise ValueError(
                    f'{self.name}, line {line} has {len(row)} cells, and the header {width}: '
                    f'{self.delimiter.join(row)[:60]!r}. Remove a note or a total, and quote a value '
                    f'that has a {self.delimiter!r}. If the file is cut short, copy it again.'
                )

    def find(self, keys: Sequence[str]) -> int | None:
        """The column with the first of these keys that the header has."""
        own = list(map(column_key, self.header))
        for key in filter(own.__contains__, keys):
            if own.count(key) > 1:
                raise ValueError(f'{self.name} has two columns named {key!r}: rename one')
            return own.index(key)
        return None

    def texts(self, column: int) -> list[str]:
        return [row[column].strip() for row in self.rows.values()]

    def numbers(self, columns: Sequence[int]) -> np.ndarray:
        """A row for each row. One whose cells are all blank is NaN."""
        mark = self._decimal_mark(columns)
        values = np.full((len(self.rows), len(columns)), np.nan)
        for place, (line, row) in enumerate(self.rows.items()):
            if any(row[column].strip() for column in columns):
                values[place] = [
                    number(row[c], f'{self.name}, line {line}, {self.header[c]}', mark)
                    for c in columns
                ]
        return values

    def _decimal_mark(self, columns: Sequence[int]) -> str:
        """1,234 may be either number, and so may 1.234 where semicolons part the cells."""
        cells = {tidy(row[c]): line for line, row in self.rows.items() for c in columns}
        for mark in '.,':
            marked = [cell for cell in cells if cell.count(mark) == 1]
            if not all(re.fullmatch(_THOUSANDS % re.escape(mark), cell) for cell in marked):
                return mark
        unsure = ',.' if self.delimiter == ';' else ','
        if cell := next((cell for cell in cells if set(cell) & set(unsure)), None):
            raise ValueError(
                f'{self.name}, line {cells[cell]}: {cell!r} may have decimals or thousands: save '
                'it with commas between the cells, and numbers as in 1234.5'
            )
        return '.'
