"""How the user has asked a job to start. The command line imports this, so torch comes late."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mmengine.config import Config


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
