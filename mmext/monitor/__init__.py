"""Probes feed records, records give findings, and both reach the log and the report."""
