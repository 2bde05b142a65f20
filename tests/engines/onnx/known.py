"""What transformers gives in fp32. `test_transformers.py` checks these values against it."""

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 24
ANSWERS = {
    "What is the capital of France?": "The capital of France is Paris.",
    "Explain why the sky is blue.": (
        "The sky is blue because of a process called Rayleigh scattering, "
        "which occurs when sunlight enters our atmosphere and encounters tiny particles"
    ),
    "Write a Python function that adds two numbers.": (
        "Here's a Python function that adds two numbers:\n\n```python\ndef add_numbers(a, b):"
    ),
    "Translate to Chinese: good morning, my friend 🙂": '晨食晚食！\n\nIn Chinese, the phrase "',  # noqa: RUF001
}

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCE = "The cat sits on the mat."
VECTOR_START = [0.134177, -0.0329, -0.024804, 0.041439]


def ask(question):
    return [{"role": "user", "content": question}]
