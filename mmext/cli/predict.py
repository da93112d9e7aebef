"""Detect objects in whole scenes, and write them as GeoPackage or GeoJSON."""

import argparse

from mmext.core.threshold import DEFAULT_SCORE_THR

from .config import add_config_arguments, existing_checkpoint, load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument('checkpoint', help='the trained weights')
    parser.add_argument('scenes', nargs='+', help='files, folders, globs, URLs or .txt lists')
    parser.add_argument('-o', '--output', required=True, help='a .gpkg or .geojson file')
    parser.add_argument(
        '--score-thr',
        type=float,
        default=DEFAULT_SCORE_THR,
        help="the lowest score to keep; by default the checkpoint's, or else 0.3",
    )
    parser.add_argument('--boxes', action='store_true', help='write boxes, also for a mask model')
    area = parser.add_mutually_exclusive_group()
    area.add_argument('--aoi', help="map only this area, instead of the config's aoi")
    area.add_argument('--everywhere', action='store_true', help="pass over the config's aoi")


def run(args: argparse.Namespace) -> int:
    checkpoint = existing_checkpoint(args.checkpoint)
    config = load_config(args)
    from rich.progress import MofNCompleteColumn, Progress

    from mmext.raster.predict import predict_scenes

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), transient=True) as bar:
        task = bar.add_task('Tiles', total=None)
        count = predict_scenes(
            config,
            checkpoint,
            args.scenes,
            args.output,
            args.score_thr,
            args.boxes,
            lambda done, total: bar.update(task, completed=done, total=total),
            False if args.everywhere else args.aoi,
        )
    print(f'Wrote {count} detections to {args.output}')
    return 0
