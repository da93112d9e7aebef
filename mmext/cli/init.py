"""Look at scenes and their labels, and write a config that trains on them."""

import argparse
import shlex
import textwrap
from pathlib import Path

from mmext.core.atomic_write import atomic_write
from mmext.core.options import options_as_flags, positive_number

_LABEL_OPTIONS = ('label_field', 'label_crs', 'label_layer')
_FLAGS = {name: f'--{name.replace("_", "-")}' for name in _LABEL_OPTIONS}
_FLAGS |= dict(ann_file='--labels', gsd='--resolution')


def _band_list(text: str) -> list[int | str]:
    parts = [part.strip() for part in text.split(',')]
    if not all(parts) or '0' in parts:
        raise argparse.ArgumentTypeError(f'{text!r} must be bands such as 1,2,3 or B04,B03,B02')
    return [int(part) if part.isdecimal() and part[0] != '0' else part for part in parts]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('scenes', nargs='+', help="files, folders, globs, URLs, .txt lists, or 'a_{band}.tif'")
    add(
        '--labels',
        required=True,
        action='append',
        help="a raster or vector file, a glob, or a pattern such as '{dir}/{stem}.json'; may be "
        'given several times',
    )
    add('-o', '--output', required=True, metavar='CONFIG', help='the .py file to write')
    add(
        '--task',
        choices=('boxes', 'segment'),
        help='a box for each object, or a class for each pixel; by default from the labels',
    )
    add(
        '--unlabelled',
        choices=('background', 'ignore'),
        help='for --task segment: the ground between polygons; ignored if they cover nearly all',
    )
    add(
        '--model',
        help='an mmdet or mmseg config to start from, as in '
        'mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py',
    )
    add('--label-field', help="the labels' attribute that has their class")
    add('--label-crs', help="the labels' CRS, if their file does not state it, or 'pixels'")
    add('--label-layer', help="the labels' layer, in a GeoPackage with several")
    add('--point-size', type=float, help='the side, in pixels, of the box around a point')
    add('--bands', type=_band_list, nargs='+', help='as in 1,2,3 or B04,B03,B02; all by default')
    add('--aoi', help='the area that was surveyed: one file of polygons, or a pattern')
    add(
        '--resolution',
        type=float,
        metavar='METRES',
        help="resample all scenes to this; by default to the usual one's, if they differ",
    )
    add('--no-pretrained', action='store_true', help='start from random weights; download nothing')
    add('--force', action='store_true', help='replace CONFIG if it exists')


def run(args: argparse.Namespace) -> int:
    output = Path(args.output)
    if output.suffix != '.py':
        raise ValueError(f'{output} must end in .py')
    if output.exists() and not args.force:
        raise FileExistsError(f'{output} exists: choose another name, or replace it with --force')
    if args.model and '::' not in args.model and output.exists() and output.samefile(args.model):
        raise ValueError(
            f'{output} is the --model that the new config builds on: choose another name'
        )
    if (size := args.point_size) is not None:
        size = int(size) if positive_number(size, '--point-size').is_integer() else size
    if args.resolution is not None:
        positive_number(args.resolution, '--resolution')
    from mmext.autoconfig.base_model import try_out
    from mmext.autoconfig.config_text import config_text
    from mmext.autoconfig.project import Project
    from mmext.autoconfig.recipe import InitOptions
    from mmext.geo.labels.label_file import checked_label_crs

    checked_label_crs(args.label_crs, '--label-crs')
    options = InitOptions(
        args.scenes,
        args.labels,
        **{name: vars(args)[name] for name in ('model', *_LABEL_OPTIONS, 'aoi', 'resolution')},
        task=args.task,
        unlabelled=args.unlabelled,
        point_size=size,
        bands=args.bands and [band for part in args.bands for band in part],
        pretrained=not args.no_pretrained,
        replaces=str(output) if output.exists() else None,
    )
    with options_as_flags(_FLAGS):
        project = Project.survey(options)
    text = config_text(project)
    if args.model:
        try_out(text, args.model)
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(output, 'Make room, and try again.') as partial:
        partial.write_text(text, encoding='utf-8')

    for name, fact in project.recipe.facts.items():
        print(textwrap.fill(fact, 100, initial_indent=f'{name:16}', subsequent_indent=' ' * 16))
    for note in project.recipe.notes:
        print(f'\n{textwrap.fill(note, 100)}')
    checkpoint = Path('work_dirs', output.stem, f'epoch_{project.recipe.tiles.epochs}.pth')
    print(f'\nWrote {output}. Next:\n  mmext train {shlex.quote(str(output))}')
    model = shlex.join(map(str, (output, checkpoint)))
    print(f'  mmext predict {model} SCENES... -o {project.recipe.output}')
    if args.aoi:
        print('To map beyond the aoi, add --everywhere.')
    return 0
