# A stock mmdet config, with only the import and the hooks added.
_base_ = ['mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py', '_base_/hooks.py']
