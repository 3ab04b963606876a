"""Workloads at the largest sizes that kvferry promises, for the benchmark and for tests/scale."""
