"""`mmext check` beside a count at full size, and beside what real GPUs used.

Usage: python -m benchmarks.forecast [error] [published]
"""

import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import yaml
from mmengine.runner import Runner

from mmext.check.dry_run import DryRun
from mmext.check.verdict import check_job
from mmext.core.sizes import GIB, MIB
from tests.support.coco import stock_config, stock_job, write_coco, write_likeness
from tests.support.mask_rcnn import STOCK_CONFIGS

from .common import isolated, main, table

MODELS = {
    'Faster R-CNN R50': 'faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py',
    'RetinaNet R50': 'retinanet/retinanet_r50_fpn_1x_coco.py',
    'Mask R-CNN R50': 'mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py',
    'RTMDet-s': 'rtmdet/rtmdet_s_8xb32-300e_coco.py',
    'DETR R50': 'detr/detr_r50_8xb2-150e_coco.py',
}
FAMILIES = {
    **MODELS,
    'ATSS R50': 'atss/atss_r50_fpn_1x_coco.py',
    'FCOS R50': 'fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py',
    'YOLOX-s': 'yolox/yolox_s_8xb8-300e_coco.py',
    'AutoAssign R50': 'autoassign/autoassign_r50-caffe_fpn_1x_coco.py',
    'Cascade R-CNN R50': 'cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py',
    'CenterNet R18': 'centernet/centernet_r18_8xb16-crop512-140e_coco.py',
    'FoveaBox R50': 'foveabox/fovea_r50_fpn_4xb4-1x_coco.py',
    'FSAF R50': 'fsaf/fsaf_r50_fpn_1x_coco.py',
    'RepPoints R50': 'reppoints/reppoints-moment_r50_fpn-gn_head-gn_1x_coco.py',
    'SOLOv2 R50': 'solov2/solov2_r50_fpn_1x_coco.py',
    'SSD300': 'ssd/ssd300_coco.py',
    'TOOD R50': 'tood/tood_r50_fpn_1x_coco.py',
    'YOLOF R50': 'yolof/yolof_r50-c5_8xb8-1x_coco.py',
    'YOLOv3 320': 'yolo/yolov3_d53_8xb8-320-273e_coco.py',
}


def _compare(name: str, root: Path) -> list[str]:
    config = stock_config(name, root, batch=3)
    start = time.perf_counter()
    verdict = check_job(config)
    seconds = time.perf_counter() - start
    rehearsal = DryRun(config)
    states = [v for s in rehearsal.wrapper.optimizer.state.values() for v in s.values()]
    resident = sum(
        t.numel() * t.element_size() for t in (*rehearsal.model.state_dict().values(), *states)
    )
    cells = []
    for mode in ('train', 'val'):
        options = dict(config[f'{mode}_dataloader'], num_workers=0, persistent_workers=False)
        batch = next(iter(Runner.build_dataloader(options, seed=0)))
        counted = resident + max(rehearsal.measure(batch, mode == 'train').values())
        forecast = verdict.worst_batches[mode]['peak_tensor_bytes']
        cells += [f'{counted / MIB:,.0f} MiB', f'{forecast / counted - 1:+.1%}']
    return [*cells, f'{seconds:.0f} s']


def error() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_coco(Path(folder), 1344, 1024)
        rows = [[title, *isolated(_compare, name, Path(folder))] for title, name in MODELS.items()]
    header = ['model', 'train, counted', 'forecast', 'val, counted', 'forecast', 'check takes']
    table('Tensor peak at 1344 x 1024 px, training batch 3', header, rows)


def _published_gib(name: str) -> float:
    listed = yaml.safe_load((STOCK_CONFIGS / name).with_name('metafile.yml').read_text())['Models']
    entry = next(model for model in listed if model['Config'] == f'configs/{name}')
    return entry['Metadata']['Training Memory (GB)']


def _forecast_gib(name: str, root: Path) -> tuple[str, float, float]:
    torch.set_num_threads(1)
    verdict = check_job(stock_job(name, root), world_size=8)
    worst = verdict.worst_batches['train']
    batch = f'{worst["shape"][0]}, {worst["boxes"]}'
    return batch, verdict.peak_tensor_bytes / GIB, verdict.usual_peak_bytes / GIB


def published() -> None:
    rows, errors = [], []
    with tempfile.TemporaryDirectory() as folder:
        write_likeness(Path(folder))
        for title, name in FAMILIES.items():
            theirs = _published_gib(name)
            batch, worst, usual = isolated(_forecast_gib, name, Path(folder))
            errors.append(usual / theirs - 1)
            rows.append(
                [title, batch, f'{worst:.1f}', f'{usual:.1f}', theirs, f'{errors[-1]:+.0%}']
            )
    header = ['model', 'batch, boxes', 'worst', 'usual', 'published', 'error of usual']
    table(f'GiB a GPU on 8 ranks. Median error: {median(map(abs, errors)):.1%}', header, rows)


if __name__ == '__main__':
    main(error, published)
