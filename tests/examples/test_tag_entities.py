import runpy
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

SCRIPT = Path(__file__).parents[2] / "examples" / "tag_entities.py"


@pytest.fixture
def run(tmp_path):
    """Runs the script on a tiny model that prefers I-PER everywhere, and then B-PER."""
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ada", "love", "##lace", "."]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=8).save_pretrained(tmp_path)
    config = transformers.BertConfig(
        vocab_size=len(pieces),
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        id2label=dict(enumerate(["O", "B-PER", "I-PER"])),
    )
    model = transformers.BertForTokenClassification(config)
    model.classifier.bias.data = torch.tensor([0.0, 5, 10])
    model.save_pretrained(tmp_path)
    main = runpy.run_path(str(SCRIPT))["main"]
    return lambda *sentences: main(["--model", str(tmp_path), *sentences])


def test_each_word_gets_one_tag_and_no_span_starts_inside(run):
    assert run("Ada Lovelace.", "Lovelace", "") == [
        [("Ada", "B-PER"), ("Lovelace", "I-PER"), (".", "I-PER")],
        [("Lovelace", "B-PER")],
        [],
    ]


def test_a_sentence_that_is_too_long_is_refused(run, capsys):
    with pytest.raises(SystemExit):
        run("Lovelace " * 4)
    assert "at most 8 sub-words in each, got 10" in capsys.readouterr().err
