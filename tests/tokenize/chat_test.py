"""Conversations: their formats, the chat template, and which tokens count."""

import csv
import io
import json
import random
import struct
from pathlib import Path

import pyarrow
import pyarrow.parquet
from model_tokenizer import load_tokenizer
from tool_case import LETTERS, SPECIAL, ToolCase, letter_tokenizer

VOCABULARY = LETTERS | {letter: 6 + i for i, letter in enumerate("suAt:.#é")}
# A turn is its role's letter, a colon, its content and a dot.
TURN = "{{ {'system': 's', 'user': 'u', 'assistant': 'A'}[m.role] }}:"
PROMPT = "{% if add_generation_prompt %}A:{% endif %}"
TEMPLATE = (
    "<s>{{ 't' if tools }}{% for m in messages %}" + TURN + "{{ m.content }}.{% endfor %}" + PROMPT
)


def chat(*contents, first="user"):
    roles = [first, "assistant" if first == "user" else "user"]
    return [{"role": roles[i % 2], "content": content} for i, content in enumerate(contents)]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


class ChatTest(ToolCase):
    def setUp(self):
        super().setUp()
        self.use(TEMPLATE)

    def use(self, template):
        settings = SPECIAL | {"chat_template": template}
        self.save_model(letter_tokenizer(VOCABULARY), tokenizer_config=settings)

    def conversations(self, files, *flags):
        """Each one's tokens and mask, read as docs/data.md specifies."""
        self.assertEqual(self.tokenize(files, *flags), 0, self.errors)
        found = []
        for path in sorted(Path("out").glob("*.bin")):
            data, masks = path.read_bytes()[1024:], path.with_suffix(".mask").read_bytes()
            magic, version, tokens, count = struct.unpack_from("<4i", masks)
            self.assertEqual((magic, version, tokens), (20261231, 1, len(data) // 2))
            ids, ends = (
                struct.unpack(f"<{tokens}H", data),
                struct.unpack_from(f"<{count}i", masks, 16),
            )
            mask = masks[16 + 4 * count :]
            self.assertEqual((len(mask), ends[-1]), (tokens, tokens))
            for first, end in zip([0, *ends], ends, strict=False):
                found.append((list(ids[first:end]), list(mask[first:end])))
        return found

    def shown(self, files, *flags):
        """Each conversation's text, with what counts in brackets."""
        names = {id: name for name, id in VOCABULARY.items()}
        return [
            "".join(
                f"[{names[id]}]" if counts else names[id] for id, counts in zip(*each, strict=True)
            ).replace("][", "")
            for each in self.conversations(files, *flags)
        ]

    def test_tokens_and_masks_are_those_of_transformers_with_a_template_that_marks_answers(self):
        rng = random.Random(0)
        chats = [
            chat(
                *(
                    "".join(rng.choices("abé.A:", k=rng.randint(1, 9)))
                    for _ in range(rng.randint(2, 7))
                )
            )
            for _ in range(40)
        ]
        answer = "{% generation %}{{ m.content }}.{% endgeneration %}"
        marking = TEMPLATE.replace(
            "{{ m.content }}.",
            "{% if m.role == 'assistant' %}" + answer + "{% else %}{{ m.content }}.{% endif %}",
        )
        expected = load_tokenizer(self.model).pretrained.apply_chat_template(
            chats, chat_template=marking, return_assistant_tokens_mask=True
        )
        files = {"a.jsonl": lines(*({"messages": each} for each in chats))}
        self.assertEqual(
            self.conversations(files, "--shard_tokens=30"),
            list(zip(expected["input_ids"], expected["assistant_masks"], strict=True)),
        )
        counted = sum(map(sum, expected["assistant_masks"]))
        self.assertIn(f"Conversations: 40, with {counted} tokens of answers", self.output)
        self.assertIn(f"--seq_len={max(map(len, expected['input_ids'])) - 1}.", self.output)

    def test_each_way_to_save_a_conversation_gives_the_same(self):
        messages = chat("a", "bc")
        in_parts = chat([{"type": "text", "text": "a"}], "bc")
        table, parquet = io.StringIO(), io.BytesIO()
        csv.writer(table).writerows([["id", "messages"], [1, json.dumps(messages)]])
        with_null = [messages[0], messages[1] | {"name": "b"}]
        pyarrow.parquet.write_table(
            pyarrow.table({"messages": [with_null], "tools": [None]}), parquet
        )
        for name, contents, *flags in [
            ("a.jsonl", lines({"prompt": "not this", "messages": messages})),
            ("a.json", json.dumps([{"messages": in_parts}], indent=2)),
            ("a.jsonl", lines({"prompt": "a", "completion": "bc"}, {"messages": []})),
            ("a.jsonl", lines({"prompt": messages[:1], "completion": messages[1:]})),
            ("a.jsonl", lines({"text": "c", "turns": messages}), "--field=turns"),
            ("a.csv", "\ufeffcompletion;prompt\r\nbc;a\r\n"),
            ("a.csv", table.getvalue()),
            ("a.csv", table.getvalue() + "2,[]\n", "--field=messages"),
            ("a.parquet", parquet.getvalue()),
        ]:
            self.assertEqual(self.shown({name: contents}, *flags), ["<s>u:a.A:[bc.]"], contents)

    def test_only_answers_that_follow_a_generation_prompt_count(self):
        records = [
            {"messages": chat("a", "b", "c", first="assistant"), "tools": [{"type": "function"}]},
            {"prompt": chat("a", "b", "c"), "completion": "a"},
            {"messages": chat("a")},
        ]
        expected = ["<s>tA:a.u:b.A:[c.]", "<s>u:a.A:b.u:c.A:[a.]", "<s>u:a."]
        self.assertEqual(self.shown({"a.jsonl": lines(*records)}), expected)
        self.assertIn("1 of the conversations have no answer", self.errors)

    def test_a_role_or_a_column_that_is_misspelt_is_named(self):
        self.use(TEMPLATE.replace("[m.role]", "[m.role | lower]"))
        messages = chat("a", "b", "c") + [{"role": "Assistant", "content": "a"}]
        self.assertEqual(self.tokenize({"a.jsonl": lines({"messages": messages})}), 0)
        self.assertIn("a.jsonl:1 has the role 'Assistant'", self.errors)
        self.assert_refused({"a.csv": "Prompt,Completion\na,b\n"}, 'or "prompt" and "completion"')

    def test_a_record_that_also_has_text_is_still_a_document(self):
        files = {"a.jsonl": lines({"text": "b", "messages": chat("a", "b")})}
        self.assertEqual(self.tokens(files), [1, 4, 2])
        self.assertEqual(self.tokens({"a.csv": "messages\nb\n"}, "--field=messages"), [1, 4, 2])

    def test_tool_calls_keep_only_their_own_arguments_and_must_reach_the_text(self):
        asks = [chat("a") + [{"role": "assistant", "tool_calls": [{key: 1}]}] for key in "bc"]
        parquet = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.table({"messages": asks}), parquet)
        files = {"a.parquet": parquet.getvalue()}
        self.assert_refused(files, "row 1: the model's chat template leaves out tool_calls")
        calls = "{% for call in m.tool_calls %}{{ call | join }}{% endfor %}"
        self.use(TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + calls))
        self.assertEqual(self.shown(files), ["<s>u:a.A:[b.]", "<s>u:a.A:[c.]"])

    def test_a_template_may_drop_the_reasoning_of_earlier_answers(self):
        content = "{{ m.content if loop.last else m.content.split('#')[-1] }}"
        self.use(TEMPLATE.replace("{{ m.content }}", content))
        files = {"a.jsonl": lines({"messages": chat("a", "cc#b", "a", "c#a")})}
        self.assertEqual(self.shown(files), ["<s>u:a.A:[b.]u:a.A:[c#a.]"])

    def test_what_cannot_be_masked_or_is_no_conversation_is_refused_with_its_line(self):
        good = {"messages": chat("a", "b")}
        for record, reason in [
            (
                {"messages": [{"from": "human", "value": "a"}]},
                'message 1 must be an object with a "role"',
            ),
            ({"messages": chat("a", None)}, 'message 2 has no "content"'),
            ({"messages": chat([{"type": "image"}])}, 'message 1 has no "content" that is text'),
            ({"messages": None}, '"messages" must be a list'),
            ({"messages": chat(*"a" * 1025)}, "has over 1,024 messages"),
            ({"messages": chat("\ud800", "a")}, "half of a surrogate pair"),
            ({"prompt": "a", "completion": 3}, '"completion" must be a string or a list'),
            ({"text": "a"}, "is plain text, unlike what precedes it"),
        ]:
            self.assert_refused({"a.jsonl": lines(good, record)}, reason, "--shard_tokens=1")
            self.assertIn("a.jsonl:2", self.errors)
        self.assert_refused(
            {"a.jsonl": lines({"messages": chat("a")})}, "no conversation has an answer"
        )
        for template, reason in [
            ("{{ messages | length }}" + TEMPLATE, "the chat template rewrites message 2"),
            ("{{ raise_exception('roles must alternate') }}", "refuses it: roles must alternate"),
            (None, "the model has no chat template"),
        ]:
            self.use(template)
            self.assert_refused({"a.jsonl": lines(good)}, reason)

    def test_a_prompt_is_encoded_alone_or_as_a_question(self):
        self.call("--encode=ab")
        self.assertEqual(self.output, "1 3 4\n")
        self.call("--encode=ab", "--chat")
        self.assertEqual(self.output, "1 7 10 3 4 11 8 10\n")
