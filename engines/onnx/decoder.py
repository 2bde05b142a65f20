"""Running a decoder's graph on rows of the KV memory.

A run takes adjacent rows. It may hold one new token for each of many rows, or many for one row.
Masks are padded on the right: on the left, attention silently reads the wrong keys.
"""

import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnxruntime as ort
import psutil
from numpy.typing import NDArray

from engines.errors import EngineError
from engines.onnx.kv import DeviceKvMemory, KvMemory
from engines.onnx.layout import CHUNK, Layout
from engines.onnx.providers import Provider, runtime_errors
from engines.onnx.settings import Settings

Logits = NDArray[np.float32]
SHORT_CHUNK = 64  # also the most positions scored in one run, since each has a vocabulary of logits
_GIB = 2**30
_KV_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_INPUTS = frozenset({"input_ids", "attention_mask", "position_ids", "logit_positions"})

log = logging.getLogger(__name__)


class Decoder:
    def __init__(self, session: ort.InferenceSession, layout: Layout, provider: Provider, settings: Settings) -> None:
        self.layout = layout
        self.fixed_shapes = provider.fixes_shapes(settings.fixed_shapes)
        self._session = session
        types = {each.name: each.type for each in session.get_inputs()}
        kv_types = {types.pop(past, None) for past, _ in layout.kv_names()}
        if not (kv_types <= _KV_TYPES.keys() and "attention_mask" in types and types.keys() <= _INPUTS):
            found = ", ".join([*types, *(f"a KV cache of {kind}" for kind in kv_types)])
            raise EngineError(f"the ONNX engine cannot feed a graph whose inputs are {found}")
        self._inputs = set(types)
        dtype = np.dtype(_KV_TYPES[kv_types.pop()])
        padding = CHUNK if self.fixed_shapes else 0
        self.context, rows = _plan_memory(layout, dtype, padding, settings)
        self.kv = (DeviceKvMemory if provider.on_gpu else KvMemory)(
            layout, rows, self.context + padding, dtype, provider
        )
        self._batch_sizes = sorted({1, min(4, rows), rows}) if self.fixed_shapes else range(1, rows + 1)
        self._binding = lru_cache(256)(self._bind)

    def batch_size(self, rows: int) -> int:
        """How many rows a run must take in order to hold that many."""
        return next(size for size in self._batch_sizes if size >= rows)

    def prefill(self, row: int, past: int, tokens: list[int], every_position: bool = False) -> Logits:
        """The logits that follow the last token, or each token, as [positions, vocabulary]."""
        count = len(tokens)
        if self.fixed_shapes:
            # Attention is causal, so padding changes nothing before it, and later tokens overwrite it.
            tokens = tokens + [0] * ((SHORT_CHUNK if count <= SHORT_CHUNK else CHUNK) - count)
        wanted = range(len(tokens)) if every_position else [count - 1]
        return self._run(row, [tokens], [past], wanted)[0, :count]

    def decode(self, first_row: int, pasts: Sequence[int], tokens: Sequence[int]) -> Logits:
        """The logits that follow one more token in each row, as [rows, vocabulary]."""
        return self._run(first_row, [[token] for token in tokens], pasts, [0])[:, 0]

    def warm_up(self) -> None:
        """Run every fixed shape, so that no request waits for a compiler; or else one, to see that it works."""
        with runtime_errors("the model does not run"):
            self.decode(0, [1], [0])
            self.kv.copy(0, self.kv.rows, 1)
            if not self.fixed_shapes:
                return
            for size in self._batch_sizes[1:]:
                log.info("Warming up for %d streams", size)
                self.decode(0, [1] * size, [0] * size)
            for size, every_position in (SHORT_CHUNK, False), (SHORT_CHUNK, True), (CHUNK, False):
                log.info("Warming up to %s %d prompt tokens", "score" if every_position else "read", size)
                self.prefill(0, 0, [0] * size, every_position)

    def _run(self, first_row: int, tokens: list[list[int]], pasts: Sequence[int], wanted: Sequence[int]) -> Logits:
        ids = np.array(tokens, np.int64)
        positions = np.array(pasts, np.int64)[:, None] + np.arange(ids.shape[1])
        width = self.kv.capacity if self.fixed_shapes else max(pasts) + ids.shape[1]
        feeds = {
            "input_ids": ids,
            "attention_mask": (np.arange(width) <= positions[:, -1:]).astype(np.int64),
            "position_ids": positions,
            "logit_positions": np.array(wanted, np.int64),
        }
        binding = self._binding(first_row, len(ids))
        for name in self._inputs:
            binding.bind_cpu_input(name, feeds[name])
        binding.bind_output("logits")
        with runtime_errors("the model failed to run"):
            self._session.run_with_iobinding(binding)
        logits = binding.get_outputs()[0].numpy()
        binding.bind_output("logits")  # or every kept binding would hold on to its last logits
        return np.asarray(logits if "logit_positions" in self._inputs else logits[:, wanted], np.float32)

    def _bind(self, first_row: int, count: int) -> ort.IOBinding:
        binding = self._session.io_binding()
        binding.bind_output("logits")
        self.kv.bind(binding, first_row, count)
        return binding


def _plan_memory(layout: Layout, dtype: np.dtype[Any], padding: int, settings: Settings) -> tuple[int, int]:
    """The context length and the number of rows that fit the KV budget, a spare row included."""
    gib = settings.kv_cache_gib
    if gib is None:
        gib = min(4, psutil.virtual_memory().total / 4 / _GIB)
    token_bytes = 2 * layout.layers * layout.kv_heads * layout.head_size * dtype.itemsize
    tokens = int(gib * _GIB) // token_bytes
    longest = min(layout.context, layout.positions - padding)
    # Give up context for eight streams, but not below what a conversation needs.
    roomy = max(tokens // (min(8, settings.max_num_seqs) + 1) - padding, 4096)
    context = settings.max_model_len or min(longest, roomy, max(tokens // 2 - padding, 256))
    if not 1 < context <= longest:
        raise EngineError(f"--max-model-len is {context}, but this model can take at most {longest} tokens")
    rows = min(settings.max_num_seqs, tokens // (context + padding) - 1)
    if rows < 1:
        needed = 2 * (context + padding) * token_bytes / _GIB
        raise EngineError(f"a context of {context} tokens needs --kv-cache-gib {needed * 1.01:.3g} or more")
    return context, rows
