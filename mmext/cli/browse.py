"""Draw sample tiles with their labels, as the model will get them."""

import argparse

from .arguments import add_config_arguments, is_segmentation, load_config, positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument('-o', '--output', default='browse.png', help='the picture to write')
    parser.add_argument('--split', choices=('train', 'val', 'test'), default='train')
    parser.add_argument('--count', type=positive_int, default=12, help='tiles to draw, up to 100')
    parser.add_argument('--seed', type=int, default=0, help='another seed shows other tiles')


def run(args: argparse.Namespace) -> int:
    if args.count > 100:
        raise ValueError(f'--count {args.count} is past the limit of 100: use --seed to see more')
    config = load_config(args)
    loader = config.get(f'{args.split}_dataloader')
    if not loader:
        raise ValueError(f'{args.config} has no {args.split}_dataloader: choose another --split')
    from mmengine.registry import DATASETS, init_default_scope

    from mmext.adapter.pictures import keep_out_of_data
    from mmext.compat.datasets import explaining_empty_datasets

    init_default_scope(config.get('default_scope') or 'mmdet')
    with explaining_empty_datasets():
        dataset = DATASETS.build(loader['dataset'])
    keep_out_of_data(config, dataset, args.output)
    if is_segmentation(config):
        from mmext.seg.mask_pictures import draw_masks

        count, ignored = draw_masks(dataset, args.output, args.count, args.seed), 'Striped pixels'
    else:
        from mmext.det.visualization.samples import draw_samples

        count, ignored = draw_samples(dataset, args.output, args.count, args.seed), 'Dotted boxes'
    print(f'Drew {count} tiles into {args.output}. {ignored} are ignored in training.')
    return 0
