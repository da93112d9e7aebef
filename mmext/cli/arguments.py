"""Reads a config the way mmdet's tools do, choosing its GPUs before anything can start CUDA."""

import argparse
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mmext.dist.devices import Devices, select_devices

if TYPE_CHECKING:
    from mmengine.config import Config


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f'{text!r} must be a whole number, 1 or more')
    return int(text)


def whole_int(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f'{text!r} must be a whole number')
    return int(text)


def _device_list(text: str) -> Devices:
    if text == 'cpu':
        return 'cpu'
    if not all(part.strip().isdecimal() for part in text.split(',')):
        raise argparse.ArgumentTypeError(f'{text!r} must be GPU numbers such as 2,3, or cpu')
    return [int(part) for part in text.split(',')]


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', help='an mmdet or mmseg config file')
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action='extend',
        default=[],
        metavar='KEY=VALUE',
        help='override values of the config, as in train_dataloader.batch_size=4',
    )
    parser.add_argument(
        '--devices',
        type=_device_list,
        help="GPUs to use, as in 2,3, or cpu; overrides the config's",
    )


def is_segmentation(config: 'Config') -> bool:
    return config.get('default_scope') == 'mmseg'


def load_config(args: argparse.Namespace) -> 'Config':
    from mmengine.config import Config

    if not os.path.isfile(args.config):
        raise FileNotFoundError(f'there is no config file at {os.path.abspath(args.config)}')
    try:
        config = Config.fromfile(args.config, import_custom_modules=False)
    except SyntaxError as error:  # MMEngine parses the text, so the error names no file.
        raise ValueError(
            f'{args.config} or one of its bases is not valid Python: {error.msg} in line '
            f'{error.lineno}, {(error.text or "").strip()!r}'
        ) from error
    return prepared(config, args)


def overrides(args: argparse.Namespace) -> dict:
    from mmengine.config import DictAction

    if bad := [option for option in args.cfg_options if '=' not in option]:
        raise ValueError(f'--cfg-options takes KEY=VALUE, not {bad[0]!r}')
    parsed = argparse.Namespace()
    DictAction([], 'options')(None, parsed, args.cfg_options)
    return parsed.options


def prepared(config: 'Config', args: argparse.Namespace) -> 'Config':
    """Applies the command's overrides, chooses the GPUs, and makes the config's imports."""
    from mmengine.utils import import_modules_from_strings

    config.merge_from_dict(overrides(args))
    if args.devices is not None:
        config.visible_devices = args.devices
    if config.get('visible_devices') is not None:
        select_devices(config.visible_devices)
        _check_that_devices_exist(config.visible_devices)
    if config.get('custom_imports'):
        # As under mmdet's tools, a project's modules are found from the working directory.
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        with importing(args):
            import_modules_from_strings(**config.custom_imports)
    if is_segmentation(config):  # MMEngine would go on without it, and then miss some class.
        import mmseg  # noqa: F401
    return config


def _check_that_devices_exist(devices: Devices) -> None:
    """CUDA passes over a number that it does not know, and all that follow it."""
    import torch

    found = torch.cuda.device_count()
    if 0 < found < len(os.environ['CUDA_VISIBLE_DEVICES'].split(',')):
        raise ValueError(
            f'visible_devices={devices} gives {found} usable GPUs: choose among those that '
            'nvidia-smi lists'
        )


@contextmanager
def importing(args: argparse.Namespace) -> Iterator[None]:
    """Keeps the garbage collector off what an import makes, which lasts as long as the process."""
    if not vars(args).get('is_program'):  # Inside another program, this would keep its garbage too.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
