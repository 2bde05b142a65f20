"""Admission and placement. Nothing here does I/O or reads a clock, so simulations run this very code."""
