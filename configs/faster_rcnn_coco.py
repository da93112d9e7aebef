# A stock mmdet config, with only mmext's two lines added.
_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'

custom_imports = dict(imports=['mmext'])
runner_type = 'ResilientRunner'
