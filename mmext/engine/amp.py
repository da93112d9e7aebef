"""MMEngine's mixed precision needs a GPU, but the same config should run without one."""

from mmengine.device import get_device


def drop_amp_on_cpu(optim_wrapper: dict) -> bool:
    """Change an optimizer wrapper's config in place, and say whether that was needed."""
    if get_device() != 'cpu' or 'AmpOptimWrapper' not in str(optim_wrapper.get('type')):
        return False
    for key in ('type', 'loss_scale', 'dtype', 'use_fsdp'):
        optim_wrapper.pop(key, None)
    return True
