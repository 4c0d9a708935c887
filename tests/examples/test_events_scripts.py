import statistics

import predict_events
import pytest
import torch

import fastconvlstm
from tests.examples.runs import losses_in, run_events


def test_from_files_to_sentences(captures, tmp_path, capsys):
    metrics = run_events(captures, tmp_path, "--epochs 10")
    assert (metrics["accuracy"], metrics["invalid"]) == (1, 0)
    assert sum(map(sum, metrics["confusion"]["Verb"])) == metrics["held_out_windows"] == 24
    for name in ("curves.png", "confusion.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")

    capsys.readouterr()
    predict_events.main([str(tmp_path), str(captures / "push.txt"), "--session", "take1"])
    assert capsys.readouterr().out.splitlines() == [
        "push/take1",
        *(
            f"  frames {start}-{start + 19}: The performer pulls object 2 from object 1."
            for start in (0, 5, 10)
        ),
    ]


def test_the_papers_tables_over_seeds(captures, tmp_path, capsys):
    metrics = run_events(captures, tmp_path, "--recipe paper --model all --repeats 2 --epochs 1")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert list(metrics["models"]) == ["baseline", "lstm-i", "lstm-w", "lstm-crf"]
    assert metrics["accuracy"] == metrics["models"]["lstm-crf"]["accuracy"]
    for name, summary in metrics["models"].items():
        accuracies = [run["accuracy"] for run in summary["runs"]]
        assert summary["accuracy"] == statistics.fmean(accuracies)
        whole, by_slot = (row for row in rows if row[:1] == [name])
        assert whole[1:4:2] == [f"{100 * summary[key]:.1f}" for key in ("accuracy", "accuracy_std")]
        assert len(by_slot) == 1 + 5 * 3


def test_validation_stays_on_the_training_side(captures, tmp_path, capsys):
    run_events(captures, tmp_path, "--model baseline --validate 1")
    assert "27 windows to train on, 9 held out" in capsys.readouterr().out


def test_mixed_precision_trains(captures, tmp_path):
    run_events(captures, tmp_path, "--mixed-precision bf16")
    losses = losses_in(tmp_path)
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_training_follows_the_reference_back_end(captures, tmp_path, recipe):
    rate = {"default": 0.02, "paper": 0.5}[recipe]
    for backend in ("cpu", "reference"):
        with fastconvlstm.backend(backend):
            run_events(
                captures, tmp_path / backend, f"--recipe {recipe} --learning-rate {rate} --epochs 4"
            )
    losses = losses_in(tmp_path / "cpu")
    assert losses[-3:].mean() < 0.8 * losses[0]
    torch.testing.assert_close(losses, losses_in(tmp_path / "reference"), rtol=1e-3, atol=0)
