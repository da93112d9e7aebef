"""Keeps a model's ``test_cfg`` from cutting short what it finds in a tile."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from mmdet.structures import DetDataSample
from torch import nn

from mmext.core.log import warn_from_any_rank
from mmext.core.nested import dicts_in
from mmext.core.sizes import GIB
from mmext.evaluation.threshold import WEAKEST

_CAPS = ('max_per_img', 'nms_pre', 'max_per_image', 'topk')
_LIFTS = (3, 9, 27, 81)
_CANDIDATES, _PROPOSALS = 20, 5  # How many an object may have: before NMS, and in a first stage.
_MOST_MASK_BYTES = 2 * GIB

Step = Callable[[Mapping], Sequence[DetDataSample]]


class Caps:
    """Runs a tile again with higher caps if it comes near a cap. That works for any head.

    Args:
        score_thr: Detections from this score on must not be lost.
        is_scored: A metric counts objects beyond every cap as misses, so they only get a warning.
            Without a metric nothing would show that they are lacking, so they are an error.
    """

    def __init__(self, model: nn.Module, score_thr: float, is_scored: bool) -> None:
        self._score_thr, self._is_scored, self._has_warned = score_thr, is_scored, False
        configs = (vars(module).get('test_cfg') for module in model.modules())
        self._parts = list({id(part): part for cfg in configs for part in dicts_in(cfg)}.values())
        self._caps = [
            (part, name, part[name])
            for part in self._parts
            for name in _CAPS
            if isinstance(part.get(name), int) and part[name] > 0
        ]

    def run(self, step: Step, batch: Mapping) -> Sequence[DetDataSample]:
        """``step`` is the model's ``val_step`` or ``test_step``."""
        with self._lifted(1):
            outputs = step(batch)
        for image, sample in zip(batch['inputs'], outputs, strict=False):
            is_tile = isinstance(sample, DetDataSample) and 'window' in sample
            if is_tile and 'pred_instances' in sample:
                self._complete(step, image, sample)
        return outputs

    @contextmanager
    def _lifted(self, lift: int) -> Iterator[None]:
        least = min(self._score_thr, WEAKEST)
        strict = [p for p in self._parts if (p.get('score_thr') or 0) > least]
        changes = [(part, 'score_thr', part['score_thr'], least) for part in strict]
        changes += [(part, name, cap, cap * lift) for part, name, cap in self._caps]
        try:
            for part, name, _, new in changes:
                part[name] = new
            yield
        finally:
            for part, name, old, _ in changes:
                part[name] = old

    def _capacity(self, part: Mapping, name: str, cap: int) -> float:
        """The number of objects for which the cap surely suffices."""
        if 'nms_pre' in part and 'score_thr' not in part:
            return cap / _PROPOSALS
        return cap / _CANDIDATES if name == 'nms_pre' else cap

    def _complete(self, step: Step, image: torch.Tensor, sample: DetDataSample) -> None:
        capacity = min((self._capacity(*cap) for cap in self._caps), default=torch.inf)
        labelled = sum(not one['ignore_flag'] for one in sample.get('instances', ()))
        count, lift = self._strong(sample), 1
        for higher in _LIFTS:
            if max(count, labelled) < capacity * lift:
                return
            masks = sample.pred_instances.get('masks')
            if isinstance(masks, torch.Tensor) and 3 * masks.numel() > _MOST_MASK_BYTES:
                break
            alone = dict(inputs=[image], data_samples=[DetDataSample(metainfo=sample.metainfo)])
            try:
                with self._lifted(higher):
                    (again,) = step(alone)
            except RuntimeError:  # A head has fewer queries than that, or too little memory.
                break
            sample.pred_instances, lift = again.pred_instances, higher
            count, before = self._strong(sample), count
            if count <= before and labelled < capacity * lift:
                return
        if max(count, labelled) >= len(sample.pred_instances) > 0:
            self._report(sample, is_full=any(count == cap * lift for *_, cap in self._caps))

    def _strong(self, sample: DetDataSample) -> int:
        return int((sample.pred_instances.scores >= max(self._score_thr, WEAKEST)).sum())

    def _report(self, sample: DetDataSample, is_full: bool) -> None:
        """``is_full`` says that a cap was reached. A tile that only came near may lack nothing."""
        col, row, *_ = sample.window
        message = (
            f'The tile at column {col}, row {row} of {sample.get("img_path", "a scene")} has more '
            f'objects than the {len(sample.pred_instances)} that the model can give: '
            'lower tile_size'
        )
        if is_full and not self._is_scored:
            raise ValueError(f'{message}, or raise the score threshold if they are false alarms.')
        if not self._has_warned:
            self._has_warned = True
            warn_from_any_rank(f'{message}.')
