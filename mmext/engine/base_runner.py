"""What ResilientRunner and mmext's commands add to MMEngine's Runner for any config."""

from pathlib import Path

from mmengine.device import get_device
from mmengine.model import is_model_wrapper, revert_sync_batchnorm
from mmengine.runner import Runner
from torch import nn


class BaseRunner(Runner):
    """It also runs on several CPU ranks, and never writes over the user's own config."""

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if self.distributed and get_device() == 'cpu' and not is_model_wrapper(model):
            model = self._without_sync_bn(model)
            if model_wrapper_cfg is None:
                unused = self.cfg.get('find_unused_parameters', False)
                model_wrapper_cfg = dict(broadcast_buffers=False, find_unused_parameters=unused)
            model_wrapper_cfg = dict(model_wrapper_cfg, device_ids=None)
        return super().wrap_model(model_wrapper_cfg, model)

    def _without_sync_bn(self, model: nn.Module) -> nn.Module:
        """The layers are changed and not the config, since some of RTMDet's are in no config."""
        layers = {name: type(layer) for name, layer in model.named_modules()}
        model = revert_sync_batchnorm(model)
        count = sum(type(layer) is not layers[name] for name, layer in model.named_modules())
        if syncs_all := self.cfg.get('sync_bn'):
            self.cfg.sync_bn = None
        if count or syncs_all:
            self.logger.warning(
                f'SyncBN needs GPUs, so on these CPU ranks {"all" if syncs_all else count} of its '
                'layers are plain BatchNorm: each rank normalises its own batch.'
            )
        return model

    @property
    def config_copy(self) -> Path | None:
        """Where ``dump_config`` writes. None if that is the config's own file."""
        source = Path(self.cfg.filename or f'{self.timestamp}.py')
        copy = Path(self.work_dir, source.name)
        return None if copy.is_file() and source.is_file() and copy.samefile(source) else copy

    def dump_config(self) -> None:
        """The copy has this run's flags, such as --resume, and none of the comments."""
        if self.config_copy:
            super().dump_config()
