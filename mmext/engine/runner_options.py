"""What a user asks of the runner: how to start, and the config's ``resilience``.

The command line imports this before it has chosen the GPUs, so it imports no torch.
"""

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from mmext.core.options import positive_number, true_or_false, whole_number

if TYPE_CHECKING:
    from mmengine.config import Config

_PERCENT = re.compile(r'(100|\d{1,2}(\.\d+)?) ?%')


@dataclass(frozen=True)
class StartRequest:
    """The first two are the config's, as they are without ``--resume``."""

    resume: bool
    load_from: str | None
    flag: str | None = None  # That of --resume: a checkpoint, or 'auto'.

    @property
    def checkpoint(self) -> str | None:
        return None if self.flag == 'auto' else self.flag

    @property
    def takes_newest(self) -> bool:
        return self.flag == 'auto' or (self.resume and not self.flag)

    @classmethod
    def recovered(
        cls, resume: bool, load_from: str | None, file: str | None, argv: Sequence[str]
    ) -> 'StartRequest':
        """From the values that the Runner got, over which mmdet's tools/train.py writes ``--resume``."""
        if not (resume and file and os.path.isfile(file)):
            return cls(resume, load_from)
        parser = argparse.ArgumentParser(add_help=False)
        parser.add_argument('--resume', nargs='?', const='auto')
        parser.add_argument('--cfg-options', nargs='*', action='extend', default=[])
        flags = parser.parse_known_args(argv)[0]
        if not flags.resume or load_from not in (None, flags.resume):  # Another script set these.
            return cls(resume, load_from)
        config = _as_written(file, flags.cfg_options)
        return cls(bool(config.get('resume')), config.get('load_from'), load_from or 'auto')


def _as_written(file: str, options: Sequence[str]) -> 'Config':
    from mmengine.config import Config, DictAction

    config, parsed = Config.fromfile(file, import_custom_modules=False), argparse.Namespace()
    own = [option for option in options if option.startswith(('resume=', 'load_from='))]
    DictAction([], 'options')(None, parsed, own)
    config.merge_from_dict(parsed.options)
    return config


@dataclass(frozen=True)
class Resilience:
    """docs/reference.md describes each option."""

    checkpoint_minutes: float | None = 30
    on_non_finite: str = 'skip'
    max_skipped_steps: int = 10
    max_bad_samples: int | str = '1%'
    seed_steps: bool = True
    hooks: bool = True
    on_oom: str = 'retry'
    share_datasets: bool = True
    global_batch: int | None = None
    storage_timeout: float = 600
    max_rollbacks: int | None = 3
    fast_step: bool = True

    def __post_init__(self) -> None:
        if self.checkpoint_minutes is not None:
            positive_number(self.checkpoint_minutes, 'resilience.checkpoint_minutes')
        if self.on_oom not in ('retry', 'raise'):
            raise ValueError(f"resilience.on_oom={self.on_oom!r} must be 'retry' or 'raise'")
        if self.on_non_finite not in ('skip', 'raise'):
            raise ValueError(
                f"resilience.on_non_finite={self.on_non_finite!r} must be 'skip' or 'raise'"
            )
        whole_number(self.max_skipped_steps, 'resilience.max_skipped_steps')
        if self.global_batch is not None:
            whole_number(self.global_batch, 'resilience.global_batch')
        if self.storage_timeout != 0:
            positive_number(self.storage_timeout, 'resilience.storage_timeout')
        if self.max_rollbacks is not None:
            whole_number(self.max_rollbacks, 'resilience.max_rollbacks', least=0)
        self.bad_sample_limit(0)
        true_or_false(self.seed_steps, 'resilience.seed_steps')
        true_or_false(self.fast_step, 'resilience.fast_step')
        true_or_false(self.hooks, 'resilience.hooks')
        true_or_false(self.share_datasets, 'resilience.share_datasets')

    @classmethod
    def parse(cls, options: Mapping | None) -> 'Resilience':
        known = [field.name for field in fields(cls)]
        if not isinstance(options, Mapping | None) or set(options or ()) - set(known):
            raise ValueError(f'resilience={options!r} must be a dict with keys among {known}')
        return cls(**options or {})

    def bad_sample_limit(self, dataset_size: int) -> int:
        most = self.max_bad_samples
        if isinstance(most, str) and (match := _PERCENT.fullmatch(most)):
            share = Fraction(match[1]) / 100
            return max(1, int(share * dataset_size)) if share else 0
        if type(most) is not int or most < 0:
            raise ValueError(
                f"resilience.max_bad_samples={most!r} must be a share such as '1%', or a whole number"
            )
        return most


@runtime_checkable
class HasResilience(Protocol):
    resilience: Resilience
    first_step: int
    request: StartRequest | None
