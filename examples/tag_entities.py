"""Tags named entities over a transformer's sub-words, with no illegal transition.

A word's tag is read from its first sub-word. The mask hides the other sub-words, the special tokens
and the padding, and the CRF joins what remains into one chain. Its constraints rule out sequences
such as O, I-PER, which the best tag of each word alone can give. They need no training.

Needs the transformers package, and downloads the model unless it is a local folder.
"""

from collections.abc import Sequence

import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

from fastconvlstm import ChainCRF, tag_constraints
from training.command_line import run_script, script_parser

SENTENCES = ("Ada Lovelace met Charles Babbage in London.", "The Bank of England cut its rate.")


def starts_of_words(words: list[int | None]) -> list[bool]:
    """From each token's word, which is None for special tokens and padding."""
    return [word not in (None, before) for before, word in zip([None, *words], words, strict=False)]


def tag(model_name: str, scheme: str, sentences: Sequence[str]) -> list[list[tuple[str, str]]]:
    """Each sentence's words, with their tags."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForTokenClassification.from_pretrained(model_name).eval()
    tags = model.config.id2label
    crf = ChainCRF(len(tags), **tag_constraints(tags, scheme))

    batch = tokenizer(list(sentences), padding=True, return_tensors="pt")
    if (length := batch["input_ids"].shape[1]) > (most := tokenizer.model_max_length):
        raise ValueError(f"sentences: expected at most {most} sub-words in each, got {length}")
    mask = torch.tensor([starts_of_words(batch.word_ids(row)) for row in range(len(sentences))])
    with torch.no_grad():
        best = crf.decode(model(**batch).logits, mask=mask)

    found = []
    for row, sentence in enumerate(sentences):
        labels = best[row, mask[row]].tolist()
        words = dict.fromkeys(word for word in batch.word_ids(row) if word is not None)
        texts = [sentence[slice(*batch.word_to_chars(row, word))] for word in words]
        found.append([(text, tags[label]) for text, label in zip(texts, labels, strict=True)])
    return found


def main(argv: Sequence[str] | None = None) -> list[list[tuple[str, str]]]:
    parser = script_parser(__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default="dslim/bert-base-NER", help="a token classifier")
    parser.add_argument("--scheme", default="BIO", help="of its tags: BIO, IOB1, BIOES or BILOU")
    arguments = parser.parse_args(argv)
    try:
        found = tag(arguments.model, arguments.scheme, arguments.sentences)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for words in found:
        print(*(word if name == "O" else f"{word}/{name}" for word, name in words))
    return found


if __name__ == "__main__":
    run_script(main)
