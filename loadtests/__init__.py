"""Workloads, arrivals, the runner, statistics and reports."""
