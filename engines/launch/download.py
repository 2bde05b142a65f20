"""Fetches the ONNX engine's checkpoint. As a process of its own it can be cancelled, which a thread cannot.

The progress bar goes to stderr, and the cause of a failure to stdout.
"""

import logging
import sys

from engines.errors import EngineError
from engines.onnx.checkpoint import fetch

progress = logging.getLogger("engines.onnx")
progress.addHandler(logging.StreamHandler())
progress.setLevel(logging.INFO)
try:
    fetch(sys.argv[1])
except EngineError as error:
    print(error)
    sys.exit(1)
