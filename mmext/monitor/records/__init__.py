"""A run's records, from a rank to its files and back. May import the room findings."""

from mmext.monitor.findings.finding import Finding

from .files import FOLDER, FORMAT, append, read, record_file, stamp

__all__ = ['FOLDER', 'FORMAT', 'Finding', 'append', 'read', 'record_file', 'stamp']
