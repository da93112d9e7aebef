"""Start-up and validation at COCO's size. Usage: python -m benchmarks.coco [PART...]"""

import gc
import json
import resource
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch.distributed as dist
from mmdet.datasets import CocoDataset
from mmdet.evaluation import CocoMetric

import mmext
from mmext.compat.patches import Patches
from mmext.core.sizes import MIB
from mmext.data.coco import checked_dataset
from tests.support.ranks import run_ranks
from tests.support.scored import class_names, coco_set, results

from .common import FOLDER, alternate, isolated, main, ratio, spread, table

CLASSES = tuple(f'class {n}' for n in range(80))
RANKS = 4


def _write_set(path: Path, images: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_suffix('.part')
    part.write_text(json.dumps(coco_set(images, len(CLASSES)), separators=(',', ':')))
    part.rename(path)


def annotations(images: int) -> Path:
    path = FOLDER / f'coco/{images}.json'
    if not path.exists():
        isolated(_write_set, path, images)
    return path


def _cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def _own_memory() -> int:
    """Without the mapped index, whose pages count only once they have been read."""
    return sum(m.pss for m in psutil.Process().memory_maps() if 'mmext-index' not in m.path)


def _start(rank: int, ann_file: Path, shared: dict | None) -> dict:
    options = dict(
        ann_file=str(ann_file),
        data_prefix=dict(img='train'),
        metainfo=dict(classes=CLASSES),
        filter_cfg=dict(filter_empty_gt=True, min_size=32),
    )
    gc.collect()
    dist.barrier()
    memory, cpu, start = _own_memory(), _cpu_seconds(), time.perf_counter()
    if shared is None:
        dataset = CocoDataset(**options)
    else:
        dataset = mmext.SharedDataset(dict(options, type=CocoDataset), **shared)
    cpu = _cpu_seconds() - cpu
    dist.barrier()
    seconds, memory = time.perf_counter() - start, _own_memory() - memory
    if shared is not None and rank == 0:
        memory += dataset.data_bytes.nbytes + dataset.data_address.nbytes
    records = [dataset.get_data_info(index) for index in range(0, len(dataset), 997)]
    return dict(seconds=seconds, cpu=cpu, memory=memory / MIB, records=(len(dataset), records))


def start() -> None:
    ann_file, index_dir = annotations(118_000), FOLDER / 'coco/index'
    seen = []

    def job(shared: dict | None) -> dict:
        ranks = run_ranks(_start, RANKS, ann_file, shared, timeout=900)
        seen.extend(rank['records'] for rank in ranks)
        sums = {key: sum(rank[key] for rank in ranks) for key in ('cpu', 'memory')}
        return sums | dict(seconds=max(rank['seconds'] for rank in ranks))

    shutil.rmtree(index_dir, ignore_errors=True)
    job(dict(index_dir=index_dir))
    ways = {'CocoDataset': None, 'SharedDataset': {}, 'from index_dir': dict(index_dir=index_dir)}
    runs = alternate({name: partial(job, shared) for name, shared in ways.items()})
    assert all(records == seen[0] for records in seen)
    rows = [
        [name, *(spread(run[key], digits) for key, digits in zip(run, (1, 0, 1), strict=True))]
        + [ratio(runs['CocoDataset'][key], run[key]) for key in run]
        for name, run in runs.items()
    ]
    header = ['', 'CPU, s', 'memory, MiB', 'time, s', 'less CPU', 'less memory', 'sooner']
    table(f'{RANKS} ranks, {ann_file.stat().st_size / 1e6:.0f} MB of JSON', header, rows)


def _checked_start(ann_file: Path) -> dict:
    """The checks' own functions are timed, since two whole starts differ by more than they take."""
    own = 0.0

    def timed(sign: int, function: Callable, *args: object) -> object:
        nonlocal own
        start = time.perf_counter()
        try:
            return function(*args)
        finally:
            own += sign * (time.perf_counter() - start)

    def without_stock(method: Callable, reading: object, stock: Callable, given: object) -> object:
        return timed(1, method, reading, partial(timed, -1, stock), given)

    gc.disable()  # As in the process that builds an index.
    with Patches() as patches, checked_dataset.checking_labels():
        for name in ('open', 'parse'):
            patches.wrap(checked_dataset._Reading, name, without_stock)
        patches.wrap(checked_dataset._Reading, 'conclude', partial(timed, 1))
        start = time.perf_counter()
        CocoDataset(
            ann_file=str(ann_file), data_prefix=dict(img=''), metainfo=dict(classes=CLASSES)
        )
    return dict(
        seconds=(seconds := time.perf_counter() - start), own=own, share=100 * own / seconds
    )


def checks() -> None:
    ann_file = annotations(118_000)
    (run,) = alternate({'checked': partial(isolated, _checked_start, ann_file)}).values()
    row = [spread(run[key], 2) for key in ('seconds', 'own', 'share')]
    table('Checking the labels', ['building the index, s', 'of it checks, s', '%'], [row])


def _validate(kind: type, ann_file: Path, metric: str, images: int) -> dict:
    content = json.loads(ann_file.read_text())
    scorer = kind(ann_file=str(ann_file), metric=metric)
    scorer.dataset_meta, seconds = dict(classes=class_names(content)), 0.0
    for sample in results(content, masks=metric == 'segm'):  # Making them is not timed.
        start = time.perf_counter()
        scorer.process({}, [sample])
        seconds += time.perf_counter() - start
    start = time.perf_counter()
    figures = scorer.evaluate(images)
    waited = time.perf_counter() - start
    return dict(total=seconds + waited, waited=waited, figures=list(figures.values()))


def _compare_metrics(metric: str, images: int) -> None:
    ann_file, kinds = annotations(images), (CocoMetric, mmext.FastCocoMetric)
    runs = alternate(
        {k.__name__: partial(isolated, _validate, k, ann_file, metric, images) for k in kinds}
    )
    stock = runs['CocoMetric']
    np.testing.assert_array_equal(runs['FastCocoMetric']['figures'], stock['figures'])
    rows = [
        [name, spread(run['total'], 2), spread(run['waited'], 2)]
        + [ratio(stock[key], run[key]) for key in ('total', 'waited')]
        for name, run in runs.items()
    ]
    header = ['', 'in all, s', 'of it on rank 0 alone', 'faster in all', 'on rank 0']
    table(f'{metric}, {images:,} images, mAP {stock["figures"][0][0]}', header, rows)


def boxes() -> None:
    _compare_metrics('bbox', 5000)


def masks() -> None:
    _compare_metrics('segm', 1000)


if __name__ == '__main__':
    main(start, checks, boxes, masks)
