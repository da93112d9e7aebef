"""Look at scenes and their labels, and write a config that trains on them."""

import argparse
import shlex
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from mmext.core.atomic_write import atomic_write
from mmext.core.options import options_as_flags, positive_number

if TYPE_CHECKING:
    from mmext.autoconfig.bundles import Bundle
    from mmext.autoconfig.project import Project
    from mmext.autoconfig.recipe import InitOptions

_NO_ROOM = 'Make room, and try again.'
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
    add(
        'scenes',
        nargs='+',
        help="files, folders, globs, URLs, .txt lists, or 'a_{band}.tif'; or, without --labels, "
        "YOLO's data.yaml or the folder of a Roboflow export",
    )
    add(
        '--labels',
        action='append',
        help="a raster or vector file, a glob, or a pattern such as '{dir}/{stem}.json'; may be "
        'given several times',
    )
    add(
        '--val',
        nargs='+',
        metavar='SCENE',
        help='validate on these, and not on a fifth of the ground',
    )
    add(
        '--from',
        dest='earlier',
        metavar='MODEL',
        help='train on from this exported model, checkpoint or work folder',
    )
    add('-o', '--output', required=True, metavar='CONFIG', help='the .py file to write')
    add(
        '--task',
        choices=('boxes', 'outlines', 'rotated', 'segment'),
        help="each object's shape, or a class for each pixel; by default from the labels",
    )
    add(
        '--unlabelled',
        choices=('background', 'ignore'),
        help='for --task segment: the ground between polygons; ignored if they cover nearly all',
    )
    add(
        '--model',
        help='an mmdet, mmrotate or mmseg config to start from, as in '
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
    from mmext.autoconfig.project import Project
    from mmext.geo.labels.label_file import checked_label_crs

    checked_label_crs(args.label_crs, '--label-crs')
    with options_as_flags(_FLAGS):
        bundle = _bundle(args)
        project = Project.survey(_options(args, bundle, size))
    _write(project, output)

    for name, fact in project.recipe.facts.items():
        print(textwrap.fill(fact, 100, initial_indent=f'{name:16}', subsequent_indent=' ' * 16))
    for note in (*bundle.notes, *project.recipe.notes):
        print(f'\n{textwrap.fill(note, 100)}')
    print(f'\nWrote {output}. Next:\n  mmext train {shlex.quote(str(output))}')
    work_dir, result = shlex.quote(f'work_dirs/{output.stem}'), Path(project.recipe.output)
    result = result.with_stem(f'{output.stem}_map') if result.exists() else result
    print(f'  mmext predict {work_dir} SCENES... -o {shlex.quote(str(result))}')
    return 0


def _bundle(args: argparse.Namespace) -> 'Bundle':
    from mmext.autoconfig.bundles import Bundle, LabelledScenes

    if described := [
        name for name in args.labels or () if name.lower().endswith(('.yaml', '.yml'))
    ]:
        raise ValueError(f'{described[0]} names the images too: give it alone, without --labels')
    if args.labels:
        parts = dict(train=args.scenes, val=args.val)
        return Bundle(
            {key: LabelledScenes(one, args.labels) for key, one in parts.items() if one}, []
        )
    if len(args.scenes) > 1 or args.val:
        raise ValueError('give the labels of these scenes as --labels')
    return Bundle.at(args.scenes[0])


def _options(args: argparse.Namespace, bundle: 'Bundle', point_size: float | None) -> 'InitOptions':
    from mmext.autoconfig.earlier_model import EarlierModel
    from mmext.autoconfig.recipe import InitOptions

    return InitOptions(
        *bundle.parts['train'],
        **{name: vars(args)[name] for name in ('model', *_LABEL_OPTIONS, 'aoi', 'resolution')},
        task=args.task,
        unlabelled=args.unlabelled,
        point_size=point_size,
        bands=args.bands and [band for part in args.bands for band in part],
        pretrained=not args.no_pretrained,
        replaces=args.output if Path(args.output).exists() else None,
        earlier=args.earlier and EarlierModel.open(args.earlier),
        val=bundle.parts.get('val'),
        test=bundle.parts.get('test'),
        numbered=bundle.classes,
    )


def _write(project: 'Project', output: Path) -> None:
    """The config comes last, so that it never names a file that is missing."""
    import torch
    from mmengine.config import Config

    from mmext.autoconfig.base_model import try_out
    from mmext.autoconfig.config_text import config_files, starting_weights

    (text, lists), request = config_files(project, output), project.brief.request
    beside = [*lists, *[starting_weights(output)] * bool(request.earlier)]
    if not output.exists() and (taken := [*filter(Path.exists, beside)]):
        raise FileExistsError(
            f'{output} would replace {taken[0]}: remove that, or choose another name'
        )
    output.parent.mkdir(parents=True, exist_ok=True)
    for path, content in lists.items():
        with atomic_write(path, _NO_ROOM) as partial:
            partial.write_text(content, encoding='utf-8')
    if request.model:
        try_out(text, request.model)
    if request.earlier:
        config, classes = Config.fromstring(text, '.py'), len(project.recipe.classes)
        with atomic_write(starting_weights(output), _NO_ROOM) as partial:
            torch.save(request.earlier.starting_checkpoint(config, classes), partial)
    with atomic_write(output, _NO_ROOM) as partial:
        partial.write_text(text, encoding='utf-8')
