"""The vendor comparison: each backend's capacity within an SLO, and whether the difference is real."""
