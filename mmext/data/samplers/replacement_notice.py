"""Tells the log that mmext's samplers stand in for mmdet's."""

from functools import cache

from mmengine.logging import MMLogger

from mmext.registry import REPLACED


def announce_replacement() -> None:
    _announce_once(MMLogger.get_current_instance())


@cache
def _announce_once(logger: MMLogger) -> None:
    logger.info(f"mmext replaces mmdet's {', '.join(REPLACED)}")
