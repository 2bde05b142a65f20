"""Run by the Python that vLLM is installed in. Prints what is installed there, without importing any of it."""

import json
import platform
import runpy
from importlib import metadata, util
from pathlib import Path

torch = util.find_spec("torch")
build = runpy.run_path(str(Path(torch.origin).with_name("version.py"))) if torch and torch.origin else {}
facts = {
    "version": next((found.version for found in metadata.distributions(name="vllm")), None),
    "python": platform.python_version(),
    "torch": build.get("__version__"),
    "cuda": build.get("cuda"),
    "rocm": build.get("hip"),
}
print(json.dumps(facts))
