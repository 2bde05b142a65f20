"""Users' prompts and public traces, recognised by their fields and not by a flag."""

import functools
import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from loadtests.errors import LoadTestError
from loadtests.workloads import records
from loadtests.workloads.prompts import PATHS
from loadtests.workloads.request import Conversation, Request

TimeUnit = Literal["s", "ms"]
MAX_TOKENS = 10_000_000
CHARACTERS_PER_TOKEN = 4
ALIASES = {  # the first that a row has counts
    "prompt": ("prompt", "prompts", "text", "question", "instruction", "query", "input"),
    "input": ("inputlength", "inputtokens", "contexttokens", "requesttokens", "prompttokens"),
    "output": ("outputlength", "outputtokens", "generatedtokens", "responsetokens", "completiontokens"),
    "limit": ("maxtokens", "maxcompletiontokens"),
    "time": ("timestamp", "timestampms", "timestamps"),
    "blocks": ("hashids",),
    "messages": ("messages",),
    "sharegpt": ("conversations",),
    "batch": ("body",),
    "url": ("url",),
}
CSV_COLUMNS = {*ALIASES["prompt"], *ALIASES["input"], *ALIASES["messages"]}
SHAREGPT_ROLES = {"human": "user", "user": "user", "system": "system"}
SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "assistant", "model"), "assistant")
_GROUPED_DIGITS = re.compile(r"\d{1,3}([,.' \u00a0\u202f]\d{3})+")


class Dataset(NamedTuple):
    rows: list[Conversation]  # a trace's are in order of time
    notes: list[str]  # what was left out, and why
    sha256: str

    @property
    def timed(self) -> bool:
        return self.rows[0][0].at_s is not None


def read_dataset(path: Path, context: int | None = None, time_unit: TimeUnit | None = None) -> Dataset:
    """Rows whose stated lengths pass `context` are left out, and named in the notes."""
    try:
        text = records.read_text(path)
        numbered, unit = _records(text, path.suffix.lower())
        rows, left_out = _convert(numbered, unit, context, time_unit)
        notes = [_left_out(unit, places, len(rows), why) for why, places in left_out.items()]
        if any(row[0].input_tokens and not row[0].output_tokens for row in rows[:1]):
            notes.append("It has no column of output lengths, so answers may end before --output-tokens.")
        if not rows:
            raise LoadTestError(" ".join(["it has no request to send.", *notes]))
        return Dataset(_in_time_order(rows, unit), notes, hashlib.sha256(text.encode()).hexdigest())
    except LoadTestError as error:
        raise LoadTestError(f"{path}: {error}") from None


def _records(text: str, suffix: str) -> tuple[Iterator[records.Record], str]:
    """With the word for what their numbers count."""
    if suffix in (".csv", ".tsv"):
        return records.csv_records(text, CSV_COLUMNS), "line"
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return records.json_records(text), "item" if re.match(r"\s*\[", text) else "line"
    return records.text_records(text), "line"


def _convert(
    numbered: Iterator[records.Record], unit: str, context: int | None, time_unit: TimeUnit | None
) -> tuple[list[Conversation], dict[str, list[int]]]:
    rows = []
    left_out = defaultdict(list)
    columns = functools.lru_cache(64)(_columns)
    for line, record in numbered:
        fields = {"prompt": record} if isinstance(record, str) else record
        try:
            if not isinstance(fields, dict):
                raise ValueError("expected an object or a string")
            row = _conversation(fields, columns(tuple(fields)), line, time_unit)
        except (ValueError, RecursionError) as error:
            raise LoadTestError(f"{unit} {line}: {error}") from None
        if not row:
            left_out["with no prompt, no output or an unknown speaker"].append(line)
        elif context and row[0].input_tokens + (row[0].output_tokens or 0) > context:
            left_out[f"too long for the model's context of {context:,} tokens"].append(line)
        else:
            rows.append(row)
    return rows, left_out


def _left_out(unit: str, lines: list[int], kept: int, why: str) -> str:
    examples = ", ".join(map(str, lines[:5])) + (", ..." if len(lines) > 5 else "")
    return f"Left out {len(lines):,} row(s) {why} ({unit} {examples}); {kept:,} remain."


def _columns(keys: tuple[str, ...]) -> dict[str, str]:
    """From what a field means to the key that holds it."""
    names = {records.field_name(key): key for key in keys}
    return {meaning: names[alias] for meaning, known in ALIASES.items() for alias in known[::-1] if alias in names}


def _conversation(fields: dict[str, Any], keys: dict[str, str], line: int, time_unit: TimeUnit | None) -> Conversation:
    values = {meaning: fields[key] for meaning, key in keys.items() if fields[key] not in (None, "")}
    if "sharegpt" in keys:
        return _sharegpt(values.get("sharegpt", []), line)
    if isinstance(values.get("batch"), dict):
        return _batch(values["batch"], values.get("url", ""), line)
    if not keys.keys() & {"prompt", "messages", "input"}:
        raise ValueError(
            "expected `prompt`, `messages`, `conversations`, `body`, or `input_length` and `output_length`"
        )
    counts = {name: _count(values[name], keys[name]) for name in ("input", "output", "limit") if name in values}
    output = counts.get("output")
    if "messages" in values or "prompt" in values:
        body = _own_body(fields, keys, values) | ({"max_tokens": counts["limit"]} if "limit" in counts else {})
        request = Request(0, output or None, body=body, line=line)
    elif counts.get("input") and (output or "output" not in keys):
        request = Request(
            counts["input"], output, blocks=_decoded(values.get("blocks", ()), tuple[int, ...]), line=line
        )
    else:
        return ()
    if "time" not in values:
        return (request,)
    # Mooncake and the gateway's access log count in ms; Azure has dates and BurstGPT seconds.
    in_ms = {records.field_name(keys.get(name, "")) for name in ("time", "input")} & {"timestampms", "inputlength"}
    at_s = _seconds(values["time"], time_unit or ("ms" if in_ms else "s"))
    return (msgspec.structs.replace(request, at_s=at_s),)


def _own_body(fields: dict[str, Any], keys: dict[str, str], values: dict[str, Any]) -> dict[str, Any]:
    if "messages" not in values:
        return {"messages": [{"role": "user", "content": msgspec.convert(values["prompt"], str)}]}
    settings = ("tools", "tool_choice", "response_format", "temperature", "top_p", "stop")
    kept = {} if isinstance(values["messages"], str) else {name: fields[name] for name in settings if name in fields}
    return kept | {"messages": _messages(values["messages"])}


class _Message(msgspec.Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None


def _messages(value: Any) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = _decoded(value, list[dict[str, Any]])
    if not msgspec.convert(messages, list[_Message]):
        raise ValueError("`messages` is empty")
    return messages


def _decoded(value: Any, into: Any) -> Any:
    """In a CSV cell, a list is written as JSON."""
    if isinstance(value, str):
        return msgspec.json.decode(value, type=into, strict=False)
    return msgspec.convert(value, into, strict=False)


def _batch(body: dict[str, Any], url: str, line: int) -> Conversation:
    body = body | {key: _count(body[key], key) for key in ("max_tokens", "max_completion_tokens") if body.get(key)}
    if "messages" in body:
        return (Request(body=body | {"messages": _messages(body["messages"])}, endpoint="chat", line=line),)
    if url not in (PATHS["completions"].decode(), PATHS["embeddings"].decode()):
        raise ValueError(f"cannot send a body without `messages` to {url!r}")
    key = "prompt" if url == PATHS["completions"].decode() else "input"
    given = body.get(key)
    if not given:
        raise ValueError(f"the body has no `{key}`")
    texts = msgspec.convert([given] if isinstance(given, str) else given, list[str])
    own = body | {"messages": [{"role": "user", "content": text} for text in texts]}
    return (Request(body=own, endpoint="completions" if key == "prompt" else "embeddings", line=line),)


class _Said(msgspec.Struct):
    speaker: str = msgspec.field(name="from")
    value: str


def _sharegpt(entries: Any, line: int) -> Conversation:
    """Each question is a turn, and the recorded answer sets its output length."""
    said = [
        (SHAREGPT_ROLES.get(records.field_name(entry.speaker), ""), entry.value)
        for entry in _decoded(entries, list[_Said])
    ]
    if not all(role for role, _ in said):
        return ()
    turns: list[Request] = []
    added: list[dict[str, str]] = []
    for place, (role, text) in enumerate(said):
        if role == "assistant" and not turns:
            continue  # a long conversation that was split opens with an answer
        added.append({"role": role, "content": text})
        next_role, answer = said[place + 1] if place + 1 < len(said) else ("assistant", "")
        if role == "user" and next_role == "assistant":
            output = math.ceil(len(answer) / CHARACTERS_PER_TOKEN) or None
            turns.append(Request(0, output, body={"messages": added}, endpoint="chat", line=line))
            added = []
    return tuple(turns)


def _count(value: Any, key: str) -> int:
    text = str(value).strip()
    if not text.isdecimal():
        grouped = isinstance(value, str) and _GROUPED_DIGITS.fullmatch(text) and not text.endswith(".000")
        text = re.sub(r"\D", "", text) if grouped else re.sub(r"[.,]00?$", "", text)
    if re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", text) and float(text).is_integer():
        text = f"{float(text):.0f}"
    if not text.isdecimal() or int(text) > MAX_TOKENS:
        raise ValueError(f"{key} is {value!r}: write a whole number of tokens up to {MAX_TOKENS:,}, such as 1200")
    return int(text)


def _seconds(value: Any, unit: TimeUnit) -> float:
    text = str(value).strip()
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"the timestamp {text!r} is ambiguous: write it without a comma")
    if re.fullmatch(r"\d{1,20}([.,]\d+)?([eE][+-]?\d\d?)?", text):
        return float(text.replace(",", ".")) / (1000 if unit == "ms" else 1)
    try:
        moment = datetime.fromisoformat(text.replace("/", "-"))
    except ValueError:
        raise ValueError(f"the timestamp {text!r} is neither a number nor a date like 2023-11-16 18:17:03.97") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _in_time_order(rows: list[Conversation], unit: str) -> list[Conversation]:
    timed = [(row[0].at_s, row[0]) for row in rows if row[0].at_s is not None]
    if not timed:
        return rows
    if len(timed) < len(rows):
        raise LoadTestError(f"{unit} {next(row[0].line for row in rows if row[0].at_s is None)} has no timestamp")
    timed.sort(key=lambda entry: entry[0])
    return [(msgspec.structs.replace(request, at_s=round(at_s - timed[0][0], 6)),) for at_s, request in timed]
