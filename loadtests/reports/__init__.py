"""Showing a run: in the terminal, as Markdown, CSV, JSON or one HTML page."""
