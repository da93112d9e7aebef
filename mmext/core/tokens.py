"""Keeps the token of a signed URL, and the password in any URL, out of what is written down."""

import operator
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mmengine.config import Config

HIDDEN = 'TOKEN_HIDDEN'  # Stands for the token in the copies of a config.

# A quote or the punctuation of a sentence may follow a query, and a query may hold them too.
_REST = r"""(?:[^\s'"\\]|'+(?=[\w%&]))*(?<![:;,.)\]])"""
_QUERY = re.compile(rf'\?[\w.%+-]+={_REST}')
_BARE_QUERY = re.compile(rf"""((?:https?|ftp)://[^\s'"\\?]*)\?{_REST}""")
_LOGIN = re.compile(r"""(?<=://)[^\s/'"\\?]*@""")


def without_queries(text: str) -> str:
    """Also for a text in which a URL has lost its start, as in GDAL's messages."""
    return _LOGIN.sub('', _BARE_QUERY.sub(r'\1', _QUERY.sub('', text)))


def without_tokens(text: str) -> str:
    """No rule tells which part of a query is the secret, so all of it goes."""
    return without_queries(text) if '://' in text or '/vsi' in text else text


class SignedUrl(str):
    """Works as the URL. MMEngine writes a config with ``repr``, which leaves the token out."""

    def __repr__(self) -> str:
        return repr(hidden_url(self))


def hidden_url(url: str) -> str:
    return f'{without_queries(url.partition("?")[0])}?{HIDDEN}'


def hide_tokens_in_config(config: 'Config | dict', hide: Callable[[str], str] = SignedUrl) -> None:
    """A Runner copies its config into the log, the work folder and each checkpoint."""
    for key in list(config):
        # Reading a pure-Python config's name gives its class, which the copy's text cannot hold.
        if (hidden := _hiding(value := config[key], hide)) is not value:
            config[key] = hidden


def _hiding(options: object, hide: Callable[[str], str]) -> object:
    """The same object if it needs no replacing."""
    if isinstance(options, dict):
        hide_tokens_in_config(options, hide)
    elif type(options) in (list, tuple) and isinstance(options, list | tuple):
        hidden = type(options)(_hiding(part, hide) for part in options)
        return options if all(map(operator.is_, hidden, options)) else hidden
    elif isinstance(options, str) and without_tokens(options) != options:
        return hide(options)
    return options
