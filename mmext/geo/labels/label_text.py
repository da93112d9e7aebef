"""The text of a label file, and the numbers in it."""

import json
import math
import re
import unicodedata
from xml.etree import ElementTree

from mmext.geo.io.scene_names import file_name, public_name
from mmext.geo.io.vsi_files import with_file

from .label_file import OtherFormat

_NUMBER = re.compile(r'[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?')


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
