"""An engine with no model: vLLM's protocol, batching and timing, for tests, demos and planning."""
