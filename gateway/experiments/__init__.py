"""Live comparisons between the arms of a model."""
