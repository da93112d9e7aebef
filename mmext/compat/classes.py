"""Recognises the classes of optional packages without importing those packages."""

import sys


def loaded_classes(*paths: str) -> tuple[type, ...]:
    """Those of the classes, each given as 'module.Class', whose modules have been imported.

    No object can be an instance of the others. Importing mmdet just to ask would take seconds,
    and fail without compiled mmcv.
    """
    places = (path.rpartition('.') for path in paths)
    found = (getattr(sys.modules.get(module), name, None) for module, _, name in places)
    return tuple(cls for cls in found if cls is not None)
