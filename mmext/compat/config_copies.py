"""Keeps tokens out of the copies that any Runner makes of its config."""

import copy
import sys
from collections.abc import Callable
from functools import cache

from mmengine.config import Config

from mmext.core.tokens import HIDDEN, hidden_url, hide_tokens_in_config

from .patches import Patches, process_patches


@cache
def hide_tokens_from_runners() -> None:
    """A Runner logs its config before it makes any other copy, and before it builds a class of ours.

    Importing the Runner to patch that would start CUDA. A user's own ``dump`` keeps its tokens.
    """
    lay_out = Config.pretty_text.fget

    def pretty_text(config: Config) -> str:
        if sys._getframe(1).f_globals.get('__name__', '').startswith('mmengine.runner.'):
            hide_tokens_in_config(config)
            if HIDDEN in repr(config):
                _hide_in_other_copies()
        return lay_out(config)

    process_patches.set(Config, 'pretty_text', property(pretty_text))


@cache
def _hide_in_other_copies() -> None:
    """YAML, JSON and services such as MLflow take a text's value, and not its ``repr``."""
    from mmengine.runner import Runner
    from mmengine.visualization import Visualizer

    def add_config(add: Callable, visualizer: Visualizer, config: Config, **kwargs: object) -> None:
        add(visualizer, _without_tokens(config), **kwargs)

    def dump_config(dump: Callable, runner: Runner) -> None:
        with Patches() as patches:
            patches.set(runner, 'cfg', _without_tokens(runner.cfg))
            dump(runner)

    process_patches.wrap(Visualizer, 'add_config', add_config)
    process_patches.wrap(Runner, 'dump_config', dump_config)


def _without_tokens(config: Config) -> Config:
    if not isinstance(config, Config) or HIDDEN not in repr(config):
        return config
    hide_tokens_in_config(other := copy.deepcopy(config), hidden_url)
    return other
