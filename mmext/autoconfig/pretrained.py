"""Gives a backbone pretrained weights, where they can be had."""

import socket

from mmengine.runner import CheckpointLoader

from mmext.compat.hub import SCHEME
from mmext.core.errors import error_line

_RESNETS = {depth: f'{SCHEME}timm/resnet{depth}.a1_in1k' for depth in (18, 34, 50, 101, 152)}
_PATIENCE = 20  # Seconds. torch's download would wait for ever behind a firewall.


def choose_weights(backbone: dict, may_download: bool, is_scaled: bool) -> str:
    """Sets the backbone's ``init_cfg``, and says how.

    Args:
        is_scaled: Its own weights take pixels that are divided by their spread, as Caffe's do not.
    """
    own = backbone.get('init_cfg')
    own = own if isinstance(own, dict) and own.get('type') == 'Pretrained' else None
    candidates = [own] if own and is_scaled else []
    is_plain = backbone.get('type') == 'ResNet' and not backbone.get('deep_stem')
    if is_plain and backbone.get('depth') in _RESNETS:
        candidates.append(dict(type='Pretrained', checkpoint=_RESNETS[backbone['depth']]))
    failures = []
    for candidate in candidates if may_download else ():
        if not (failure := _failure(candidate['checkpoint'])):
            backbone['init_cfg'] = candidate
            if candidate is not own and backbone.get('style') == 'caffe':
                backbone['style'] = 'pytorch'
            return f'pretrained, from {candidate["checkpoint"]}'
        failures.append(f'{candidate["checkpoint"]} cannot be had ({failure})')
    # Random layers must all learn.
    learning: dict[str, object] = dict(init_cfg=None) if own else {}
    learning |= {
        key: value
        for key, value in dict(frozen_stages=-1, norm_eval=False).items()
        if key in backbone
    }
    backbone.update(learning)
    if 'requires_grad' in backbone.get('norm_cfg', {}):
        backbone['norm_cfg']['requires_grad'] = True
    return '; '.join(['random, which needs many more labels than pretrained ones', *failures])


def _failure(checkpoint: str) -> str | None:
    usual = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_PATIENCE)
    try:
        CheckpointLoader.load_checkpoint(checkpoint, map_location='cpu', logger='silent')
    except Exception as error:  # Each client has errors of its own.
        return error_line(error).splitlines()[0][:160]
    finally:
        socket.setdefaulttimeout(usual)
    return None
