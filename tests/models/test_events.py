import pytest
import torch

from fastconvlstm.data.event_tuples import SLOT_SIZES, is_valid
from fastconvlstm.models import EventModel
from fastconvlstm.models.event_features import relative_features

EVERY_TUPLE = torch.cartesian_prod(*map(torch.arange, SLOT_SIZES))


def scene(batch=16):
    points = torch.randn(batch, 1, 21, 3) * 0.02 + torch.randn(batch, 20, 21, 3) * 0.001
    return (points + torch.tensor([0, 0, 1.5])).flatten(2)


def wild_model(**options):
    model = EventModel(8, features="raw", **options).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    return model


def tuple_scores(model, windows):
    """The paper's score of all 1,280 tuples, written out."""
    subject, object_, locative, verb, preposition = EVERY_TUPLE.T
    scores = model(windows)[:, range(5), EVERY_TUPLE].sum(-1)
    if model.crf is None:
        return scores
    tables, start = model.crf.transitions, model.crf.start
    return scores + (
        start.expand(5, 5)[2, locative]
        + tables[0, locative, subject]
        + tables[1, locative, object_]
        + tables[3, subject, verb]
        + tables[4, locative, preposition]
    )


@pytest.mark.parametrize("crf", [True, False])
def test_the_loss_is_a_softmax_over_all_tuples(crf):
    model, windows = wild_model(crf=crf), torch.randn(16, 20, 63)
    gold = torch.randint(len(EVERY_TUPLE), (16,))
    expected = torch.nn.functional.cross_entropy(tuple_scores(model, windows), gold)
    torch.testing.assert_close(model.loss(windows, EVERY_TUPLE[gold]), expected)


@pytest.mark.parametrize("only_valid", [True, False])
@pytest.mark.parametrize("crf", [True, False])
def test_decoding_finds_the_best_tuple_or_the_best_valid_one(crf, only_valid):
    model, windows = wild_model(crf=crf, only_valid=only_valid), torch.randn(64, 20, 63)
    scores = tuple_scores(model, windows)
    assert not is_valid(EVERY_TUPLE[scores.argmax(1)]).all()
    if only_valid:
        scores = scores.masked_fill(~is_valid(EVERY_TUPLE), -torch.inf)
    assert torch.equal(model.decode(windows), EVERY_TUPLE[scores.argmax(1)])


@pytest.mark.parametrize("batch", [0, 1, 40], ids=["empty", "projected", "folded"])
def test_the_kernels_give_what_torchs_layers_give(batch):
    model, windows = EventModel(80, features="raw").eval(), torch.randn(batch, 20, 63)
    inputs = model.projection(windows.transpose(0, 1))
    expected, scores = model.heads[3](model.lstms[3](inputs)[0][-1]), model(windows)[:, 3]
    weights = [*model.projection.parameters(), *model.lstms[3].parameters()]
    torch.testing.assert_close(scores, expected)
    torch.testing.assert_close(
        torch.autograd.grad(scores.sum(), weights), torch.autograd.grad(expected.sum(), weights)
    )


@pytest.mark.parametrize("only_valid", [True, False])
@pytest.mark.parametrize("crf", [True, False])
def test_a_window_with_nan_decodes_to_no_event_and_spares_the_others(crf, only_valid):
    model, windows = wild_model(crf=crf, only_valid=only_valid), torch.randn(4, 20, 63)
    expected = model.decode(windows)
    windows[2, 7, 0], expected[2] = torch.nan, -1
    assert torch.equal(model.decode(windows), expected)


def test_windows_may_come_in_float64():
    model, windows = EventModel(8).eval(), scene()
    torch.testing.assert_close(model(windows.double()), model(windows), atol=1e-4, rtol=0)


def test_a_corner_at_the_depth_of_the_wall_hardly_moves_the_features():
    windows = scene()
    windows[..., 41::3] = 1.5
    faulty = windows.clone()
    faulty[:, 5:12, 39:42] *= 3
    torch.testing.assert_close(
        relative_features(faulty), relative_features(windows), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("value", [0.0, -1.0])
@pytest.mark.parametrize("lost", [slice(51, 54), slice(39, 63), slice(0, 63)])
def test_lost_points_give_finite_features(value, lost):
    windows = scene()
    windows[:, 3:9, lost] = value
    assert relative_features(windows).isfinite().all()


def test_slot_parameters_cover_the_model_once():
    model = EventModel(4, crf=False)
    grouped = [id(parameter) for group in model.slot_parameters() for parameter in group]
    assert sorted(grouped) == sorted(map(id, model.parameters()))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="features: expected one of"):
        EventModel(features="absolute")
    with pytest.raises(ValueError, match=r"windows: expected shape \(batch, frames, 63\)"):
        EventModel(4)(torch.zeros(20, 63))
