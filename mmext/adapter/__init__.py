"""What the adapters to mmdet and to mmseg share. It needs MMEngine and mmcv, but neither toolbox."""
