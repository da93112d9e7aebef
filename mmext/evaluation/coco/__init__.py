"""FastCocoMetric."""
