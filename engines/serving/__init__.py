"""The HTTP side of our own engines: vLLM's dialect of the OpenAI protocol, over the `Engine` of `base.py`."""
