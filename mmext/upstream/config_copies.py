"""Keeps tokens out of the copies that any Runner makes of its config."""

import sys
from functools import cache

from mmengine.config import Config

from mmext.core.tokens import hide_tokens_in_config

from .patches import process_patches


@cache
def hide_tokens_from_runners() -> None:
    """A Runner logs its config before it makes any other copy, and before it builds a class of ours.

    Importing the Runner to patch that would start CUDA. A user's own ``dump`` keeps its tokens.
    """
    lay_out = Config.pretty_text.fget

    def pretty_text(config: Config) -> str:
        if sys._getframe(1).f_globals.get('__name__', '').startswith('mmengine.runner.'):
            hide_tokens_in_config(config)
        return lay_out(config)

    process_patches.set(Config, 'pretty_text', property(pretty_text))
