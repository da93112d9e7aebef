"""The text of a label file and the numbers in it, also as a spreadsheet saves them."""

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from xml.etree import ElementTree

import numpy as np

from mmext.geo.io.scene_names import file_name, public_name
from mmext.geo.io.vsi_files import with_file

from .label_file import OtherFormat

_NUMBER = re.compile(r'[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?')
_DELIMITERS = ',;\t|'
_MOST_TITLE_ROWS = 20
_THOUSANDS = r'[-+]?[1-9]\d{0,2}%s\d{3}'


def read_text(path: str) -> str:
    try:
        text = with_file(path, lambda file: file.read()).decode('utf-8-sig')
    except UnicodeDecodeError as error:
        raise _not_utf_8(path, error) from None
    if '\0' in text:
        raise ValueError(f'{public_name(path)} is damaged or not UTF-8 text: save it as UTF-8')
    return text


def read_json(path: str) -> object:
    if not file_name(path).name.lower().endswith('json'):
        raise OtherFormat
    try:
        return with_file(path, json.load)
    except UnicodeDecodeError as error:
        raise _not_utf_8(path, error) from None
    except ValueError as error:
        raise OtherFormat(str(error)) from error


def read_xml(path: str) -> ElementTree.Element:
    if file_name(path).suffix.lower() != '.xml':
        raise OtherFormat
    try:
        return with_file(path, ElementTree.parse).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise ValueError(
            f'{public_name(path)} is not valid XML ({error}): if it is whole, save it as UTF-8'
        ) from None


def _not_utf_8(path: str, error: UnicodeDecodeError) -> ValueError:
    return ValueError(f'{public_name(path)} is not UTF-8 text ({error}): save it as UTF-8')


def tidy(cell: str) -> str:
    """Without the spaces, apostrophe and typographic minus that spreadsheets put on a number."""
    plain = unicodedata.normalize('NFKC', cell).strip().removeprefix("'")
    return plain.replace('\N{MINUS SIGN}', '-')


def number(cell: str, place: str, decimal_mark: str = '.') -> float:
    """``place`` says where the cell is, for the error."""
    plain = tidy(cell)
    if decimal_mark == ',':  # A point would then group thousands, and is refused.
        plain = plain.translate(str.maketrans(',.', '.,'))
    if not _NUMBER.fullmatch(plain) or not math.isfinite(float(plain)):
        raise ValueError(
            f'{place}: {cell[:40]!r} is not a plain number: write it as in 1234{decimal_mark}5'
        )
    return float(plain)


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
        """None if no early row passes ``is_header``, which gets the row's column keys."""
        text, name = read_text(path), public_name(path)
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # An outline may be long.
        for delimiter in _DELIMITERS:
            lines = io.StringIO(text, newline='')
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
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
                    f'{self.delimiter.join(row)[:60]!r}. Remove a note or a total, and quote a '
                    f'value that has a {self.delimiter!r}. If the file is cut short, copy it again.'
                )

    def find(self, keys: Sequence[str]) -> int | None:
        """The column with the first of these keys that the header has."""
        headings = list(map(column_key, self.header))
        for key in filter(headings.__contains__, keys):
            if headings.count(key) > 1:
                raise ValueError(f'{self.name} has two columns named {key!r}: rename one')
            return headings.index(key)
        return None

    def texts(self, column: int) -> list[str]:
        return [row[column].strip() for row in self.rows.values()]

    def numbers(self, columns: Sequence[int]) -> np.ndarray:
        """The numbers in these columns. A row whose cells are all blank gives NaN."""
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
        """The comma in 1,234 is ambiguous. With semicolons as delimiters, so is 1.234."""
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
