"""Map the objects or the land cover of whole scenes."""

import argparse
import os
import signal
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from mmext.core.options import share
from mmext.dist.devices import refuse_unusable_gpus
from mmext.evaluation.threshold import DEFAULT_SCORE_THR

from .arguments import add_overrides, importing, load_config, overrides, positive_int, prepared
from .predict_processes import PredictProcess, current_process

if TYPE_CHECKING:
    from mmengine.config import Config

    from mmext.inference.request import PredictOutcome, PredictRequest

SOME_WERE_SKIPPED = 3
_CONFIG_SUFFIXES, _IMAGE_SUFFIXES = ('.py', '.json', '.yaml', '.yml'), ('.tif', '.tiff')
_FORMATS = ('gpkg', 'geojson', 'fgb', 'shp', 'parquet', 'csv', 'coco')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = '%(prog)s (MODEL | CONFIG CHECKPOINT) SCENE [SCENE ...] -o OUTPUT [options]'
    add = parser.add_argument
    add(
        'model', help='a file from `mmext export`, a checkpoint or a work folder; or a config first'
    )
    add('scenes', nargs='+', help='files, folders, globs, URLs or .txt lists')
    add_overrides(parser)
    add(
        '-o',
        '--output',
        required=True,
        help='a .gpkg, .geojson, .fgb, .shp, .parquet or .csv file; for segmentation also map.tif, '
        'or {stem}.tif for a map of each scene',
    )
    add('--format', choices=_FORMATS, help="by default that of the output's name")
    add(
        '--score-thr',
        type=float,
        default=DEFAULT_SCORE_THR,
        help="the lowest score to keep; by default the checkpoint's, or else 0.3",
    )
    add(
        '--boxes',
        action='store_true',
        help='write upright boxes, also for a model of outlines or rotated boxes',
    )
    add('--points', action='store_true', help="write the objects' centres")
    add('--picture', metavar='FILE', help='also draw the map with its imagery, as .png or .jpg')
    area = parser.add_mutually_exclusive_group()
    area.add_argument('--aoi', help="map only this area, instead of the config's aoi")
    area.add_argument('--everywhere', action='store_true', help="pass over the config's aoi")
    add(
        '--separate',
        action='store_true',
        help='map each file by itself, with no tile across its edge',
    )
    add('--merge-dates', action='store_true', help='map ground once, even if several dates show it')
    add('--as-is', action='store_true', help='do not compare the scenes with the training imagery')
    add('--resume', action='store_true', help='go on from where a run with this output has ended')
    add(
        '--skip-bad',
        action='store_true',
        help=f'go on without scenes that cannot be mapped, and end with status {SOME_WERE_SKIPPED}',
    )
    add(
        '--nproc',
        type=positive_int,
        help='processes here, as one for each GPU; NNODES, NODE_RANK, MASTER_ADDR and PORT join '
        'machines',
    )
    add(
        '--launcher',
        choices=('pytorch', 'slurm'),
        help='what has started processes to share the work; torchrun is recognised without it',
    )


def run(args: argparse.Namespace) -> int:
    share(args.score_thr, '--score-thr')
    config = _config(args)
    refuse_unusable_gpus()
    try:
        with current_process(args) as process:
            if not process.leads:
                _help(args, config, process)
                return 0
            outcome = _lead(args, config, process)
    except KeyboardInterrupt:
        print('mmext predict: stopped. The same command with --resume goes on.', file=sys.stderr)
        return 128 + signal.SIGINT
    if os.path.isdir(args.model):
        print(f'{args.model} stands for {args.checkpoint}')
    if args.picture:
        print(f'A picture of the map: {args.picture}')
    print(outcome.summary)
    if outcome.skipped:
        print(
            f'mmext predict: {outcome.skipped} of the scenes are left out, in whole or in part: '
            f'{outcome.listing} says why. Once they are mended, --resume adds them.',
            file=sys.stderr,
        )
    return SOME_WERE_SKIPPED if outcome.skipped else 0


def _config(args: argparse.Namespace) -> 'Config':
    """Also sets ``checkpoint``, ``scenes`` and ``model_file`` in ``args``."""
    from mmengine.config import Config

    from mmext.engine.checkpoint.work_folder import checkpoint_of

    args.model_file = None
    if args.model.endswith(_CONFIG_SUFFIXES):
        args.config, (checkpoint, *args.scenes) = args.model, args.scenes
        if not args.scenes or checkpoint.lower().endswith(_IMAGE_SUFFIXES):
            raise ValueError(
                f'{args.config} is a config, so a checkpoint must follow it, and then the scenes. '
                'Or give the work folder in its place.'
            )
        args.checkpoint = checkpoint_of(checkpoint)
        return load_config(args)
    prepared(Config(), args)
    with importing(args):
        from mmext.export.model_file import ModelFile

        args.model_file = ModelFile.open(args.model)
        args.checkpoint, config = args.model_file.path, args.model_file.config()
    config.merge_from_dict(overrides(args))
    return config


def _request(args: argparse.Namespace, config: 'Config') -> 'PredictRequest':
    from mmext.inference.request import PredictRequest

    aoi = False if args.everywhere else args.aoi
    return PredictRequest.of(vars(args) | dict(config=config, boxes_only=args.boxes, aoi=aoi))


def _lead(args: argparse.Namespace, config: 'Config', process: PredictProcess) -> 'PredictOutcome':
    from mmext.inference.task_queue import Leader

    from .progress_bar import shown_progress

    with process.store() as store, shown_progress() as progress:
        leader = Leader(store) if store else None
        try:
            with importing(args):
                from mmext.inference.predictor import Predictor, parts_for

                parts_for(config)

            return Predictor(_request(args, config), progress).complete(leader, process.sharers)
        finally:
            if leader and not leader.dismiss(process.launched):
                print(
                    'mmext predict: some of the other processes never joined, or have died. Their '
                    'own output says why.',
                    file=sys.stderr,
                )


def _help(args: argparse.Namespace, config: 'Config', process: PredictProcess) -> None:
    with importing(args):
        from mmext.inference.predictor import assist, parts_for
        from mmext.inference.task_queue import Helper

        with suppress(ImportError, ValueError):  # The first process reports that.
            parts_for(config)

    try:
        with process.store() as store:
            assert store is not None  # Only the first process can be alone.
            helper = Helper(store)
            try:
                assist(_request(args, config), helper, process.sharers)
            finally:
                if not process.is_child:
                    helper.leave()
    except (EOFError, ConnectionError) as error:
        raise OSError(f'lost contact with the first process, at {process.address}') from error
