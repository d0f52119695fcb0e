"""The tokens are those of `transformers`, whichever of a model's files define the tokenizer."""

import io
import json
import random
from pathlib import Path
from unittest import mock

import sentencepiece
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from tool_case import LETTERS, SPECIAL, ToolCase, letter_tokenizer

AB_C = {"a.json": '{"text": "ab"}\n{"text": "c"}\n'}


def random_text(words):
    parts = ["a", "cab", "back", "abba", "1234567", " ", " ", " ", "   ", "\n", "\n\n", ".", "</s>"]
    return "".join(random.Random(1).choices(parts, k=words))


def trained(normalizer, pre_tokenizer):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    special = list(SPECIAL.values())
    trainer = trainers.BpeTrainer(vocab_size=80, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator([random_text(1000), "a" * 200], trainer)
    return tokenizer


class ModelTokenizerTest(ToolCase):
    def reference(self, text):
        # Not at the top, since the tool must first set the variables that it reads.
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.model)(text)["input_ids"]

    def assert_tokens(self, text, expected, appended=(2,)):
        """`appended` is what the tool puts after the tokens of `transformers`."""
        self.assertEqual(self.tokens({"a.txt": text}), [*expected, *appended])
        self.assertEqual(self.reference(text), expected)

    def test_the_tokenizers_end_token_wins_over_the_configs(self):
        for eos_token_id in [1, None, 5]:
            for file in ["tokenizer_config", "special_tokens_map"]:
                with self.subTest(file, eos_token_id=eos_token_id):
                    config = {"eos_token_id": eos_token_id}
                    self.save_model(letter_tokenizer(), config=config, **{file: SPECIAL})
                    self.assertEqual(self.tokens(AB_C), [1, 3, 4, 2, 1, 5, 2])
        self.assertIn("Documents: 2, each with <s> before it and </s> after it", self.output)

    def test_a_tokenizer_that_names_no_end_token_gets_the_configs_or_the_usual_one(self):
        for eos_token_id, end in [(5, 5), ([0, 2], 0), (1, 2), (None, 2)]:
            for files in [{}, {"tokenizer_config": {"eos_token": ""}}]:
                with self.subTest(eos_token_id=eos_token_id, files=files):
                    config = {"eos_token_id": eos_token_id}
                    self.save_model(letter_tokenizer(), config=config, **files)
                    self.assertEqual(self.tokens(AB_C), [1, 3, 4, end, 1, 5, end])
        self.save_model(letter_tokenizer(), config={"eos_token_id": 6})
        self.assert_refused(AB_C, "config.json: eos_token_id is not a token")

    def test_a_model_without_any_end_token_gets_a_warning(self):
        self.save_model(letter_tokenizer({"<unk>": 0, "<s>": 1, "a": 2}))
        self.assert_tokens("a", [1, 2], appended=[])
        self.assertIn("warning: nothing ends a document", self.errors)

    def test_an_end_token_that_the_tokenizer_adds_is_not_doubled(self):
        self.save_model(letter_tokenizer(template="$A </s>"), tokenizer_config=SPECIAL)
        self.assert_tokens("ab", [3, 4, 2], appended=[])

    def test_added_tokens_come_from_every_file(self):
        for files in [
            {"tokenizer_config": {"added_tokens_decoder": {"6": {"content": "ba"}}}},
            {"tokenizer_config": {"additional_special_tokens": ["ba"]}},
            {"special_tokens_map": {"pad_token": "ba"}},
            {"added_tokens": {"ba": 6}},
        ]:
            with self.subTest(files):
                self.save_model(letter_tokenizer(), **files)
                self.assert_tokens("abac", [1, 3, 6, 5])

    def test_saved_truncation_and_padding_are_ignored(self):
        tokenizer = letter_tokenizer()
        tokenizer.enable_truncation(3)
        tokenizer.enable_padding(length=9, pad_token="<unk>")
        self.save_model(tokenizer, tokenizer_config=SPECIAL | {"model_max_length": 2})
        self.assert_tokens("abcabc", [1, 3, 4, 5, 3, 4, 5])

    def test_the_options_of_a_named_class_count(self):
        for legacy, expected in [(True, [1, 6, 3, 2, 6, 4]), (False, [1, 6, 3, 2, 4])]:
            options = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy}
            self.save_model(letter_tokenizer(LETTERS | {"▁": 6}), tokenizer_config=options)
            self.assert_tokens("a</s>b", expected)
            self.assertIn("warning: transformers rebuilds the tokenizer as a Llama", self.errors)

    def test_a_lone_tokenizer_json_is_used_as_it_is(self):
        tokenizer = letter_tokenizer()
        tokenizer.normalizer = normalizers.Lowercase()
        for model_type in ["llama", "gpt2", "of our own"]:
            self.save_model(tokenizer, config={"model_type": model_type, "hidden_size": "?"})
            self.assertEqual(self.tokens({"a.txt": "A b"}), [1, 3, 0, 4, 2])
            self.assertEqual(self.errors, "")

    def test_a_models_files_may_have_byte_order_marks(self):
        for path in self.model.iterdir():
            path.write_text(path.read_text(), encoding="utf-8-sig")
        self.assertEqual(self.tokens(AB_C), [1, 3, 4, 2, 1, 5, 2])

    def test_a_sentencepiece_model_is_enough(self):
        file = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["aaaa bbb cc"] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=7,
            minloglevel=2,
        )
        for begin, end in [(True, False), (False, True)]:
            options = {"add_bos_token": begin, "add_eos_token": end}
            self.save_model(None, tokenizer_config={"tokenizer_class": "LlamaTokenizer"} | options)
            (self.model / "tokenizer.model").write_bytes(file.getvalue())
            expected = [1] * begin + [5, 3, 4, 5, 6] + [2] * end
            self.assert_tokens("ab c", expected, appended=[] if end else [2])

    def test_a_vocabulary_with_merges_is_enough(self):
        options = SPECIAL | {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True}
        self.save_model(None, tokenizer_config=options, vocab=LETTERS | {"Ġ": 6, "ab": 7})
        self.assert_refused(AB_C, "merges.txt")
        (self.model / "merges.txt").write_text("#version: 0.2\na b\n")
        self.assert_tokens("ab c", [1, 7, 6, 5])
        (self.model / "tokenizer_config.json").unlink()
        self.assert_refused(AB_C, "must name the tokenizer_class")

    def test_tokenizer_json_wins_over_add_bos_token_as_in_transformers(self):
        options = SPECIAL | {"add_bos_token": False, "add_eos_token": True}
        self.save_model(letter_tokenizer(), tokenizer_config=options)
        self.assert_tokens("ab", [1, 3, 4])

    def test_a_models_own_code_never_runs(self):
        ran = self.folder / "ran"
        asked = self.enterContext(mock.patch("builtins.input", return_value="y"))
        for kind, code, message in [
            ("Own", 1, "needs the model's own code, which is never run"),
            ("PreTrainedTokenizerFast", 0, "warning: the model's own code (auto_map) is not run"),
        ]:
            auto_map = {"AutoTokenizer": ["own.Own", None], "AutoConfig": "own.Own"}
            self.save_model(
                letter_tokenizer(),
                config={"model_type": "own", "auto_map": auto_map},
                tokenizer_config={"tokenizer_class": kind, "auto_map": auto_map},
            )
            (self.model / "own.py").write_text(f"open({str(ran)!r}, 'w')")
            self.assertEqual(self.tokenize(AB_C), code)
            self.assertIn(message, self.errors)
        self.assertFalse(ran.exists() or asked.called)

    def test_a_folder_without_a_sound_tokenizer_is_refused(self):
        for name, contents, reason in [
            ("README.md", "", "has no tokenizer: none of tokenizer.json"),
            ("tokenizer.json", "{}", f"finds no valid tokenizer in {self.model}"),
            ("tokenizer.json", "{\n?", "tokenizer.json is not valid JSON"),
            ("tokenizer.model", "version https://git-lfs", "tokenizer.model is a Git LFS pointer"),
            ("tokenizer.model", "YQ== 0", "tokenizer.model is not a SentencePiece model"),
            ("vocab.txt", "a\nb\n", "none of the files that a LlamaTokenizer reads"),
        ]:
            with self.subTest(reason):
                self.save_model(None, tokenizer_config={"tokenizer_class": "LlamaTokenizer"})
                (self.model / name).write_text(contents)
                self.assert_refused(AB_C, reason)
        self.model = Path("someone/model")
        self.assert_refused(AB_C, "there is no folder someone/model")

    def test_a_long_document_has_the_tokens_of_the_whole(self):
        self.enterContext(mock.patch.multiple("text_file", HEAD_CHARS=101, BLOCK_CHARS=101))
        self.enterContext(mock.patch("documents.BLOCK_CHARS", 101))
        limits = {"BATCH_CHARS": 200, "CONTEXT_CHARS": 64, "MAX_UNCUT_CHARS": 9000}
        self.enterContext(mock.patch.multiple("token_stream", **limits))
        text = random_text(5000) + "a" * 3000 + random_text(1000)
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        words = pre_tokenizers.Split(Regex(r"\d{1,3}| ?\w+|\s+(?!\S)"), "isolated")
        for style, tokenizer in {
            "Llama 2": trained(normalizers.Sequence(spaces), None),
            "Llama 3": trained(None, words),
            "GPT-2": trained(None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
        }.items():
            with self.subTest(style):
                self.save_model(tokenizer, tokenizer_config=SPECIAL)
                short, long = [*self.reference("cab"), 2], [*self.reference(text), 2]
                files = {"a.txt": text, "a.json": json.dumps(["cab", text, "cab"])}
                self.assertTrue(self.tokens(files) == long + short + long + short)

    def test_a_text_that_cannot_be_cut_has_a_limit(self):
        tokenizer = letter_tokenizer()
        tokenizer.normalizer = normalizers.Replace(Regex("a$"), "b")  # Any cut makes an end.
        self.save_model(tokenizer)
        with mock.patch.multiple("token_stream", BATCH_CHARS=1, MAX_UNCUT_CHARS=150_000):
            self.assert_refused({"a.txt": "a" * 200_000}, "a.txt has over 150,000 characters")
