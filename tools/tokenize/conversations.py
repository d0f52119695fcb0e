"""Makes a conversation of a record with `messages`, or with `prompt` and `completion`."""

import json
import re
from typing import Any, NamedTuple

from messages import InputError

MAX_MESSAGES = 1 << 10  # Each answer takes a rendering of all before it.

Message = dict[str, Any]


class Conversation(NamedTuple):
    """`answers` are the indices of the messages whose tokens count."""

    where: str
    messages: list[Message]
    answers: list[int]
    tools: list[Any] | None = None


def holds_messages(field: str, value: object) -> bool:
    """Whether the value of --field is a conversation. A column "messages" may also hold prose."""
    if field == "messages" and isinstance(value, str):
        return bool(re.match(r'\s*\[\s*(\{\s*"|\]\s*$)', value))
    return isinstance(value, list) and (
        isinstance(value[0], dict) if value else field == "messages"
    )


def as_list(where: str, field: str, value: object) -> list[Any]:
    """A table's cell holds its list as JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise InputError(f'{where}: "{field}" must be a list, or its JSON: {error}') from error
    if not isinstance(value, list):
        raise InputError(f'{where}: "{field}" must be a list')
    return value


def read_message(where: str, value: object) -> Message:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        raise InputError(f'{where} must be an object with a "role" and a "content"')
    message = {key: each for key, each in value.items() if each is not None}
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else None for part in content]
        content = "".join(map(str, parts)) if all(isinstance(p, str) for p in parts) else None
    if not isinstance(content, str):
        raise InputError(f'{where} has no "content" that is text')
    return message | {"content": content}


def read_conversation(where: str, record: dict[str, object]) -> Conversation:
    def turns(field: str, role: str) -> list[Any]:
        value = record[field]
        if isinstance(value, str):
            return [{"role": role, "content": value}]
        if not isinstance(value, list):
            raise InputError(f'{where}: "{field}" must be a string or a list of messages')
        return value

    if "messages" in record:
        context, rest = [], as_list(where, "messages", record["messages"])
    else:
        context, rest = turns("prompt", "user"), turns("completion", "assistant")
    if len(context) + len(rest) > MAX_MESSAGES:
        raise InputError(f"{where} has over {MAX_MESSAGES:,} messages")
    messages = [
        read_message(f"{where}: message {number}", value)
        for number, value in enumerate(context + rest, 1)
    ]
    # A greeting that opens the conversation follows no generation prompt.
    candidates = range(max(len(context), 1), len(messages))
    answers = [index for index in candidates if messages[index]["role"] == "assistant"]
    tools = as_list(where, "tools", record.get("tools") or [])
    return Conversation(where, messages, answers, tools or None)
