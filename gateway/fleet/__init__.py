"""The backends of each model: which there are, and whether each is fit for traffic."""
