"""Refuses steps of a pipeline that would give a wrong sample for a tile."""

from mmcv.transforms import LoadAnnotations

from mmext.compat.classes import loaded_classes
from mmext.compat.pipelines import Pipeline, all_transforms

_WHOLE_FILE_LOADERS = (
    'mmcv.transforms.LoadImageFromFile',
    'mmdet.datasets.transforms.LoadMultiChannelImageFromFiles',
    'mmdet.datasets.transforms.InferencerLoader',
)


def check_pipeline(pipeline: Pipeline | None, name: str = 'the pipeline') -> None:
    for step in all_transforms(pipeline):
        if type(step) in loaded_classes(*_WHOLE_FILE_LOADERS):
            raise whole_scene_error(type(step).__name__, name)
        if isinstance(step, LoadAnnotations) and step.with_seg:
            raise ValueError(
                f'{type(step).__name__} in {name} has with_seg=True, but tiles have no semantic '
                'map: leave it out, with the head that needs it, or use with_mask=True'
            )


def whole_scene_error(step: str, name: str = 'the pipeline') -> ValueError:
    return ValueError(
        f"{step} would load the whole scene for one tile's boxes: put "
        f"dict(type='LoadRasterTile') in its place in {name}"
    )
