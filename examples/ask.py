"""Prints the answers that `transformers` gets from a model, or from a LoRA adapter on its base.

usage: ask.py FOLDER QUESTION...
"""

import sys

from transformers import logging, pipeline


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    chat = pipeline("text-generation", sys.argv[1], dtype="float32")
    for question in sys.argv[2:]:
        [result] = chat([{"role": "user", "content": question}], do_sample=False, max_new_tokens=40)
        print(f"Q: {question}\nA: {result['generated_text'][-1]['content']}")


if __name__ == "__main__":
    main()
