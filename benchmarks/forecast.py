"""`mmext check` beside a count at full size. Usage: python -m benchmarks.forecast"""

import tempfile
import time
from pathlib import Path

from mmengine.runner import Runner

from mmext.core.sizes import MIB
from mmext.preflight.rehearsal import Rehearsal
from mmext.preflight.verdict import check_job
from tests.support.coco import stock_config, write_coco

from .common import isolated, main, table

MODELS = {
    'Faster R-CNN R50': 'faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py',
    'RetinaNet R50': 'retinanet/retinanet_r50_fpn_1x_coco.py',
    'Mask R-CNN R50': 'mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py',
    'RTMDet-s': 'rtmdet/rtmdet_s_8xb32-300e_coco.py',
    'DETR R50': 'detr/detr_r50_8xb2-150e_coco.py',
}


def _compare(name: str, root: Path) -> list[str]:
    config = stock_config(name, root, batch=3)
    start = time.perf_counter()
    verdict = check_job(config)
    seconds = time.perf_counter() - start
    rehearsal = Rehearsal(config)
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


if __name__ == '__main__':
    main(error)
