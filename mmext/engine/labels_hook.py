"""Checks the labels of a run's datasets before its first step. See docs/labels.md."""

import os
from collections.abc import Callable, Mapping
from functools import partial

from mmengine import fileio
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmext.compat.datasets import leaf_configs, leaves
from mmext.compat.runners import built_datasets, built_loops, done_on_rank_0, metrics_of
from mmext.core.protocols import Samples
from mmext.data.bad_images import suspect_images
from mmext.data.coco.checked_dataset import label_count_lines, label_counts_of
from mmext.data.coco.label_checks import fit_metrics, label_problems
from mmext.data.coco.mending import in_file_order

from .recovery.sample_guard import load_or_raise
from .resume.settings import classes_of
from .runner_options import Resilience

_KEY = 'mmext_classes'  # In a checkpoint's meta: its classes were numbered by name.


class LabelsHook(Hook):
    """``is_fine_tuning`` says whether the checkpoint at hand only gives a run its first weights."""

    priority = 'HIGHEST'  # Before EditsHook compares a checkpoint's classes with the config's.

    def __init__(self, options: Resilience, is_fine_tuning: Callable[[], bool]) -> None:
        self._options, self._is_fine_tuning = options, is_fine_tuning
        self._checked: set[str] = set()

    def check(self, runner: Runner) -> None:
        """Every rank calls it, and every rank gets the error."""
        datasets = built_datasets(runner)
        new = {mode: own for mode, own in datasets.items() if mode not in self._checked}
        for line in label_count_lines(leaf for own in new.values() for leaf in leaves(own)):
            runner.logger.info(line)
        size = sum(map(len, leaves(datasets['train']))) if 'train' in datasets else 0
        problems = list(
            label_problems(runner.model, datasets, self._options.bad_sample_limit(size))
        )
        for mode, loop in built_loops(runner).items():
            if mode in new:
                one_for_each = hasattr(getattr(loop, 'evaluator', None), 'dataset_prefixes')
                problems += fit_metrics(metrics_of(runner, mode), new[mode], mode, one_for_each)
        if problems:
            raise ValueError('\n'.join(dict.fromkeys(problems)))
        if {'train', 'val'} <= set(new):
            done_on_rank_0(partial(_try_suspects, new['val']))
        self._checked.update(new)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint['meta'][_KEY] = dict(version=1)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        """Weights from the stock Runner know the classes in their training file's order."""
        meta = checkpoint.get('meta', {})
        counted = {
            mode: label_counts_of(next(leaves(own))) for mode, own in built_datasets(runner).items()
        }
        census, stored = next(iter(counted.values()), None), classes_of(meta.get('dataset_meta'))
        if _KEY in meta or self._is_fine_tuning() or not census:
            return
        if set(stored) != set(census.classes) or stored == census.classes == census.file_order:
            return
        learned = (
            census.file_order if 'train' in counted else _order_in_training(runner, meta, stored)
        )
        if learned == census.classes:
            meta['dataset_meta'] = dict(classes=tuple(learned))
        elif learned:
            raise ValueError(
                'the checkpoint has learned the classes in the order of its training file, and not '
                f'as the config lists them: write metainfo=dict(classes={tuple(learned)}) in each dataset'
            )


def _order_in_training(runner: Runner, meta: Mapping, classes: list[str]) -> list[str] | None:
    """None unless the config's training file is here, and is the checkpoint's."""
    options = leaf_configs((runner.cfg.get('train_dataloader') or {}).get('dataset', {}))[0]
    path = os.path.join(options.get('data_root') or '', name := options.get('ann_file') or '')
    if not (name.endswith('.json') and os.path.isfile(path) and name in meta.get('cfg', '')):
        return None
    return in_file_order(fileio.load(path).get('categories', []), classes)


def _try_suspects(dataset: Samples) -> None:
    """An image that cannot be scored would otherwise end the job at its first validation."""
    for leaf in leaves(dataset):
        for index in suspect_images(leaf):
            load_or_raise(leaf, index)
