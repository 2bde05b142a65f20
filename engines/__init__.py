"""Everything about one inference engine: talking to it, launching it, being it, and reading its GPUs."""
