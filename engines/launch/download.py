"""Fetches the ONNX engine's checkpoint. As a process of its own it can be cancelled, which a thread cannot.

The progress bar goes to stderr, and the cause of a failure to stdout.
"""

import sys

from engines.onnx.checkpoint import fetch

try:
    fetch(sys.argv[1])
except Exception as error:
    print(error)
    sys.exit(1)
