"""The trained model, with all that decides what it finds in a tile."""

import hashlib
from pprint import pformat

import mmdet.models  # noqa: F401  (Now, so that a helper has it by the time of its briefing.)
import torch
from mmengine.config import Config, ConfigDict
from mmengine.device import get_device
from mmengine.registry import init_default_scope

from mmext.det.trained_imagery import TrainedImagery
from mmext.engine.models import model_options
from mmext.evaluation.threshold import DEFAULT_SCORE_THR

from .tasks import digest
from .tile_source import TileSource
from .trained import load_trained


class Detector:
    def __init__(self, config: Config, checkpoint: str, score_thr: float, boxes_only: bool) -> None:
        init_default_scope(config.get('default_scope') or 'mmdet')
        self.tiles, self.boxes_only = TileSource(config), boxes_only
        classes = self.tiles.example.metainfo.get('classes')
        self.model, classes, kept, meta = load_trained(model_options(config), checkpoint, classes)
        self.classes, self.imagery = list(map(str, classes)), TrainedImagery.of(meta)
        if self.imagery:
            self.tiles.follow(self.imagery)
        self.validated = kept
        self.kept_threshold = kept if score_thr is DEFAULT_SCORE_THR else None
        self.score_thr = float(self.kept_threshold.score_thr if self.kept_threshold else score_thr)
        self.on_cpu = get_device() == 'cpu'
        self.settings = {
            'checkpoint': self._weights(),
            'model': _digest_of(model_options(config)),
            'test_dataloader': _digest_of(
                dict(self.tiles.options, batch_size=self.tiles.batch_size)
            ),
            '--score-thr': str(self.score_thr),
            '--boxes': str(boxes_only),
        }

    def _weights(self) -> str:
        weights = hashlib.blake2b(digest_size=16)
        for tensor in self.model.state_dict().values():
            if isinstance(tensor, torch.Tensor):
                weights.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy())
        return weights.hexdigest()


def _digest_of(options: dict) -> str:
    """Whatever the order of the keys, which a config's copy in the work folder changes."""
    return digest(pformat(ConfigDict(options).to_dict()))
