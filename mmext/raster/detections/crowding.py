"""Notices when a model's caps on its detections cut a crowded tile short."""

import logging
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress

import torch
from mmdet.structures import DetDataSample
from mmengine.dist import get_rank
from mmengine.logging import MMLogger
from torch import nn

_CAPS = ('max_per_img', 'nms_pre', 'max_per_image', 'topk')
_LIFT = 3
_LEAST_GAIN = 1.02  # One more candidate can change what NMS keeps, without any crowding.


def _caps(options: object, name: str) -> Iterator[MutableMapping]:
    """The parts of a ``test_cfg`` that have this cap."""
    if isinstance(options, MutableMapping):
        if isinstance(options.get(name), int) and options[name] > 0:
            yield options
        for part in options.values():
            yield from _caps(part, name)


def _labelled(sample: DetDataSample) -> int:
    return sum(not one['ignore_flag'] for one in sample.get('instances', ()))


class Crowding:
    """Keeps the most crowded tile, to run it again with higher caps. That works for any kind of head."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self.has_warned = model, False
        self._weight = 0.0
        self._tile: tuple[torch.Tensor, DetDataSample] | None = None

    def see(self, batch: Mapping, outputs: Sequence[DetDataSample]) -> None:
        if self.has_warned:
            return
        for image, sample in zip(batch['inputs'], outputs, strict=False):
            is_tile = 'window' in sample and 'pred_instances' in sample
            # Test-time augmentation gives several images for a tile.
            if not (is_tile and isinstance(image, torch.Tensor)):
                continue
            weight = max(float(sample.pred_instances.scores.sum()), _labelled(sample))
            if weight > self._weight:
                self._weight = weight
                self._tile = image.clone(), DetDataSample(metainfo=sample.metainfo)

    def start_again(self) -> None:
        self._weight, self._tile = 0, None

    def check(self, score_thr: float) -> None:
        """Warns once. A tile that has been checked is not checked again."""
        tile, self._tile = self._tile, None
        if tile is not None and (problem := self._problem(tile, score_thr)):
            self.has_warned, (col, row, *_) = True, tile[1].window
            MMLogger.get_current_instance().log(
                logging.ERROR if get_rank() else logging.WARNING,  # Other ranks show only errors.
                f'In the tile at column {col}, row {row} of {tile[1].get("img_path", "a scene")}, '
                f"{problem}. Objects are lost: raise that in the model's test_cfg, or lower tile_size.",
            )

    def _problem(self, tile: tuple[torch.Tensor, DetDataSample], score_thr: float) -> str | None:
        configs = [vars(module).get('test_cfg') for module in self._model.modules()]
        caps = [
            (name, part)
            for name in _CAPS
            for part in {id(p): p for config in configs for p in _caps(config, name)}.values()
        ]
        labelled = _labelled(tile[1])
        for name, part in caps:
            if name != 'nms_pre' and part[name] < labelled:
                return f'{name}={part[name]} is less than its {labelled} labels'
        usual = self._count(tile, score_thr, [])
        if (lifted := self._count(tile, score_thr, caps)) <= usual * _LEAST_GAIN + 1:
            return None
        # The caps that matter are those that cost detections even when the others are lifted.
        names = dict.fromkeys(name for name, _ in caps)
        others = {name: [cap for cap in caps if cap[0] != name] for name in names}
        guilty = [name for name in names if self._count(tile, score_thr, others[name]) < lifted]
        listed = dict.fromkeys(
            f'{name}={part[name]}' for name, part in caps if name in (guilty or names)
        )
        return (
            f'{" with ".join(listed)} leaves {usual} of at least {lifted} detections that score '
            f'{score_thr:g} or more'
        )

    def _count(
        self,
        tile: tuple[torch.Tensor, DetDataSample],
        score_thr: float,
        lifted: list[tuple[str, MutableMapping]],
    ) -> int:
        for name, part in lifted:
            part[name] *= _LIFT
        try:
            # A head may have fewer candidates than its lifted cap, or too little memory for them.
            with suppress(RuntimeError), torch.no_grad():
                batch = dict(
                    inputs=[tile[0]], data_samples=[DetDataSample(metainfo=tile[1].metainfo)]
                )
                (sample,) = self._model(
                    **self._model.data_preprocessor(batch, False), mode='predict'
                )
                return int((sample.pred_instances.scores >= score_thr).sum())
            return 0
        finally:
            for name, part in lifted:
                part[name] //= _LIFT
