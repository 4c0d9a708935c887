import pytest
import torch

from fastconvlstm import ConvLSTM
from fastconvlstm.compat import convert_state_dict, from_keras
from tests.agreement import assert_same

keras = pytest.importorskip("keras")
layers = keras.layers


@pytest.fixture(autouse=True)
def _keras_on_the_cpu():
    with keras.device("cpu"):
        yield


def build(layer, map_size=(6, 7)):
    """Gives frames, channels last, and the layer random weights that fit them."""
    frames = torch.randn(2, 4, *map_size, 3)
    layer.build(tuple(frames.shape))
    layer.set_weights([0.3 * torch.randn(weight.shape).numpy() for weight in layer.get_weights()])
    return frames


@pytest.mark.parametrize(
    ("map_size", "kernel_size", "options"),
    [
        ((6, 7), 3, {}),
        ((6, 7), 3, {"padding": "same", "activation": "relu"}),
        ((6, 7), (4, 2), {"padding": "same", "use_bias": False}),
        ((6, 7), 3, {"padding": "same", "strides": 2}),
        ((9, 7), (2, 3), {"padding": "same", "strides": (3, 2)}),
        ((9, 8), 3, {"strides": (2, 1), "activation": None}),
        ((6, 7), 3, {"padding": "same", "dilation_rate": 2}),
        ((6, 7), 3, {"padding": "same", "recurrent_activation": "hard_sigmoid"}),
        ((9,), 3, {}),
        ((3, 4, 5), (1, 3, 2), {"padding": "same"}),
    ],
)
def test_keras_and_the_converted_layer_agree(map_size, kernel_size, options):
    kind = getattr(layers, f"ConvLSTM{len(map_size)}D")
    layer = kind(5, kernel_size, return_sequences=True, return_state=True, **options)
    frames = build(layer, map_size)
    output, (h_n, c_n) = from_keras(layer)(frames.movedim(-1, 2))
    found = [output.movedim(2, -1), h_n[0].movedim(1, -1), c_n[0].movedim(1, -1)]
    assert_same(found, list(layer(frames)))


@pytest.mark.parametrize("return_sequences", [True, False])
def test_a_bidirectional_layer_agrees(return_sequences):
    inner = layers.ConvLSTM2D(5, 3, padding="same", return_sequences=return_sequences)
    layer = layers.Bidirectional(inner)
    frames = build(layer)
    output, _ = from_keras(layer)(frames.movedim(-1, 2))
    assert_same(output.movedim(-3, -1), layer(frames))


def test_weights_convert_without_the_layer():
    layer = layers.ConvLSTM2D(5, 3, return_sequences=True)
    frames = build(layer)
    saved = dict(zip(("kernel", "recurrent_kernel", "bias"), layer.get_weights(), strict=True))
    module = ConvLSTM(3, 5, padding="valid", batch_first=True)
    module.load_state_dict(convert_state_dict(saved, module, "keras"))
    assert_same(module(frames.movedim(-1, 2))[0].movedim(2, -1), layer(frames))


def test_the_hard_sigmoid_follows_the_version_of_keras(monkeypatch):
    layer = layers.ConvLSTM2D(5, 3, recurrent_activation="hard_sigmoid")
    build(layer)
    monkeypatch.setattr(keras, "__version__", "2.15.0")
    assert from_keras(layer).gate_activation == "hard_sigmoid_keras2"


class Doubling(layers.ConvLSTM2D):
    def call(self, sequences):
        return 2 * super().call(sequences)


@pytest.mark.parametrize(
    ("make_layer", "message"),
    [
        (lambda: layers.ConvLSTM2D(5, 3), "layer: expected a built layer"),
        (lambda: layers.LSTM(5), "layer: expected a Keras ConvLSTM.* got LSTM"),
        (lambda: layers.ConvLSTM2D(5, 3, activation="gelu"), "activation: .* got 'gelu'"),
        (lambda: layers.ConvLSTM2D(5, 3, go_backwards=True), "go_backwards: expected False"),
        (lambda: layers.Bidirectional(layers.ConvLSTM2D(5, 3), "sum"), "merge_mode: .* got 'sum'"),
        (
            lambda: layers.Bidirectional(layers.ConvLSTM2D(5, 3, data_format="channels_first")),
            "data_format: expected 'channels_last' in a Bidirectional",
        ),
        (lambda: Doubling(5, 3), r"layer: expected Keras's own call\(\), got that of Doubling"),
    ],
)
def test_what_cannot_be_converted_is_refused(make_layer, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_keras(make_layer())


def test_dropout_is_not_lost_in_silence():
    layer = layers.ConvLSTM2D(5, 3, recurrent_dropout=0.5)
    build(layer)
    with pytest.warns(UserWarning, match="recurrent_dropout"):
        from_keras(layer)
