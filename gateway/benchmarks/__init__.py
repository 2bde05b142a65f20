"""Benchmarks that run the gateway's own code."""
