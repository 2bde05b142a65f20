"""Measurements of this project beside its peers. Each module is a command."""
