"""Encodes conversations with a model's chat template, and finds the tokens of their answers."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator

from conversations import Conversation
from messages import InputError, warn
from model_tokenizer import ModelTokenizer

MAX_CHARS = 1 << 22
BATCH_CHARS = 1 << 20
BATCH_CONVERSATIONS = 1 << 10
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")

Span = tuple[int, int]


def render(tokenizer: ModelTokenizer, of: Conversation, count: int, then_answer: bool) -> str:
    """The text of the first `count` messages, and with `then_answer` the generation prompt."""
    if not tokenizer.pretrained.chat_template:
        raise InputError(
            f"{of.where} is a conversation, but the model has no chat template. Use its Instruct"
            " version, or put a chat_template.jinja in its folder"
        )
    try:
        text = str(
            tokenizer.pretrained.apply_chat_template(
                of.messages[:count],
                tools=of.tools,
                add_generation_prompt=then_answer,
                tokenize=False,
            )
        )
    except Exception as error:  # A template may raise anything.
        raise InputError(f"{of.where}: the model's chat template refuses it: {error}") from error
    if len(text) > MAX_CHARS:
        raise InputError(f"{of.where} has over {MAX_CHARS:,} characters")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{of.where} has half of a surrogate pair") from error
    return text


def answer_span(tokenizer: ModelTokenizer, of: Conversation, index: int, whole: str) -> Span:
    """Where in the conversation's text this message's turn lies, after its generation prompt."""
    prompt = render(tokenizer, of, index, then_answer=True)
    is_last = index + 1 == len(of.messages)
    through = whole if is_last else render(tokenizer, of, index + 1, then_answer=False)
    if of.messages[index].get("tool_calls"):
        plain = {key: value for key, value in of.messages[index].items() if key != "tool_calls"}
        without = of._replace(messages=[*of.messages[:index], plain])
        if render(tokenizer, without, index + 1, then_answer=False) == through:
            raise InputError(f"{of.where}: the model's chat template leaves out tool_calls")
    if whole.startswith(prompt) and through.startswith(prompt):
        # Qwen3's template drops the reasoning that opens a turn, once another question follows.
        ending = of.messages[index]["content"].strip()[-1:]
        for start in range(len(prompt), len(through)):
            if ending in (kept := through[start:]) and whole.startswith(kept, len(prompt)):
                return len(prompt), len(prompt) + len(kept)
    raise InputError(
        f"{of.where}: the chat template rewrites message {index + 1}, or what precedes it, as the"
        " conversation goes on, so its tokens cannot be told apart. Templates may move a system"
        " message, which can join the first question instead, or drop the reasoning between tool"
        " calls, which can be left out"
    )


class ChatStream:
    """Each conversation's tokens, with a mask that is 1 for those of its answers."""

    def __init__(self, tokenizer: ModelTokenizer, conversations: Iterable[Conversation]) -> None:
        self.conversation_count = 0
        self.unanswered_count = 0
        self.counted_tokens = 0
        self.longest = 0
        self._tokenizer = tokenizer
        self._conversations = conversations
        self._has_warned = False

    def __iter__(self) -> Iterator[tuple[list[int], bytearray]]:
        for batch in self._batches():
            encoded = self._tokenizer.encode_with_ends([text for text, _ in batch])
            for (_, spans), (ids, ends) in zip(batch, encoded, strict=True):
                mask = bytearray(len(ids))
                # A token that straddles a boundary belongs to the side on which it ends.
                for span in spans:
                    first, end = (bisect_right(ends, position) for position in span)
                    mask[first:end] = b"\1" * (end - first)
                self.conversation_count += bool(ids)
                self.unanswered_count += bool(ids) and not spans
                self.counted_tokens += mask.count(1)
                self.longest = max(self.longest, len(ids))
                if ids:
                    yield ids, mask
        if self.counted_tokens == 0:
            raise InputError('no conversation has an answer: a message with the role "assistant"')

    def _check_roles(self, of: Conversation) -> None:
        """Many templates write any role, so a misspelt answer would just not count."""
        role = next((each["role"] for each in of.messages if each["role"] not in ROLES), None)
        if role is not None and not self._has_warned:
            warn(f'{of.where} has the role {role!r:.60}; only turns of "assistant" count')
            self._has_warned = True

    def _batches(self) -> Iterator[list[tuple[str, list[Span]]]]:
        batch: list[tuple[str, list[Span]]] = []
        chars = 0
        for each in self._conversations:
            if not each.messages:
                continue
            self._check_roles(each)
            text = render(self._tokenizer, each, len(each.messages), then_answer=False)
            batch.append(
                (text, [answer_span(self._tokenizer, each, i, text) for i in each.answers])
            )
            chars += len(text)
            if chars >= BATCH_CHARS or len(batch) >= BATCH_CONVERSATIONS:
                yield batch
                batch, chars = [], 0
        if batch:
            yield batch
