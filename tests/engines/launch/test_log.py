import pytest

from engines.launch.log import Log, cause

CORE = "(EngineCore pid=87) ERROR 01-02 13:33:35 [core.py:906] "
AFTERMATH = (
    "(APIServer pid=85) Traceback (most recent call last):\n"
    "(APIServer pid=85)     except GatedRepoError as error:\n"
    "(APIServer pid=85) RuntimeError: Engine core initialization failed. See root cause above.\n"
    "[W102 13:33:25.03 utils.cpp:68] Warning: destroy_process_group() was not called\n"
)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (CORE + "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1 GiB", "out of GPU memory"),
        (CORE + "ValueError: Free memory on device cuda:0 (3/79 GiB) on startup is less than desired", "GPU is in use"),
        (CORE + "ValueError: 16 GiB KV cache is needed, which is larger than the available KV cache memory", "context"),
        ("OSError: You are trying to access a gated repo.", "the model is gated"),
        ("ImportError: libcudart.so.13: cannot open shared object file", "wheel was built for another GPU"),
        ("RuntimeError: The NVIDIA driver on your system is too old (found version 12040)", "driver is too old"),
        ("docker: Error response from daemon: unknown or invalid runtime name: nvidia", "Container Toolkit"),
        ("permission denied while trying to connect to the docker API at unix:///x", "Docker cannot be reached"),
        ("Error: short-name resolution enforced but cannot prompt without a TTY", "Pull the image first"),
        (CORE + "AssertionError: Error in memory profiling. Initial free memory 40 GiB", "another program"),
        ("(SpawnProcess-1 pid=9) ERROR 01-02 13:33:35 [core.py:9] KeyError: 'rope'", "KeyError: 'rope'"),
        ("vllm: error: unrecognized arguments: --nope", "unrecognized arguments: --nope"),
        (
            "ValidationError: 1 validation error for ModelConfig\n  Value error, max_model_len (9) is",
            "max_model_len (9)",
        ),
        (CORE + "KeyError: 'rope'", "KeyError: 'rope'"),
        ("WARNING 01-02 13:33:25 [cuda.py:1] Failed with libcuda.so.1: cannot open it", "died without a word"),
    ],
)
def test_the_root_cause_is_found_above_its_echoes(line, expected):
    log = Log("engine")
    with log.file:
        log.file.write(f"{line}\n{AFTERMATH}".encode())
        assert expected in cause(log.lines())
