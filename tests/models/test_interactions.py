import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision

from fastconvlstm.data.clip_format import ClipFormat
from fastconvlstm.data.files import DataError
from fastconvlstm.models import InteractionModel

CLASSES = ["hug", "punch", "wave"]


def small_model(backbone="test_resnet", **options):
    defaults = {"backbone_weights": None, "hidden_channels": 8}
    defaults["clip_format"] = ClipFormat(5, (64, 80), 64)
    return InteractionModel(CLASSES, backbone, **(defaults | options)).eval()


def clips(*shape):
    return torch.randint(256, shape or (2, 5, 3, 64, 64), dtype=torch.uint8)


@pytest.fixture(scope="module")
def papers_model():
    return InteractionModel(list("1234567"), backbone_weights=None).eval()


def test_the_papers_network_has_its_size(papers_model):
    assert sum(parameter.numel() for parameter in papers_model.parameters()) == 8_385_351
    assert papers_model.features(clips(1, 1, 3, 224, 224)).shape == (1, 1, 256, 6, 6)


@torch.no_grad()
def test_sharing_features_gives_the_network_as_the_paper_draws_it(papers_model):
    frames, head = clips(1, 4, 3, 100, 100), papers_model.head
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    weight_ih, weight_hh, bias = head.convlstm.parameters()
    hidden = cell = torch.zeros(1, 256, 2, 2)
    for step in range(3):
        pair = papers_model.backbone((frames[0, step : step + 2] / 255 - mean) / std)
        volume, pair_parameters = pair.transpose(0, 1)[None], head.pair_convolution.parameters()
        joined = F.conv3d(volume, *pair_parameters, padding=(0, 1, 1)).squeeze(2)
        gates = F.conv2d(joined, weight_ih, bias, padding=1) + F.conv2d(
            hidden, weight_hh, padding=1
        )
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        hidden = output_gate.sigmoid() * cell.tanh()
    torch.testing.assert_close(papers_model(frames), head.classifier(hidden).mean((2, 3)))


@pytest.mark.parametrize("differences", [False, True])
@pytest.mark.parametrize("head", ["convlstm", "lrcn"])
def test_a_stream_gives_what_the_clip_so_far_gives(head, differences):
    model, frames = small_model(head=head, differences=differences), clips()
    model.standardize_features_by(model.features(frames).detach())
    buffer, state = torch.empty_like(frames[:, 0]), None
    for time in range(5):
        scores, state = model.step(buffer.copy_(frames[:, time]), state)
        if time < (head == "convlstm") + differences:
            assert scores is None
        else:
            torch.testing.assert_close(scores, model(frames[:, : time + 1]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("head", ["convlstm", "lrcn"])
def test_both_heads_run_under_autocast(head):
    model, frames = small_model(head=head), clips(1, 3, 3, 32, 32)
    with torch.autocast("cpu", torch.bfloat16):
        scores = model(frames)
    torch.testing.assert_close(scores.float(), model(frames), atol=0.02, rtol=0)


def test_differences_ignore_a_still_background():
    model, frames = small_model(differences=True), clips() // 2
    assert torch.equal(model(frames + clips(2, 1, 3, 64, 64) // 2), model(frames))


def test_prediction_averages_the_ten_crops():
    model, frames = small_model(), clips(5, 3, 64, 80)
    expected = model(torch.stack(model.clip_format.views(frames))).softmax(1).mean(0)
    torch.testing.assert_close(model.predict(frames), expected)


def test_inputs_are_standardized_by_the_training_set():
    model, frames = small_model(), clips() // torch.tensor([1, 2]).byte().view(2, 1, 1, 1, 1)
    model.standardize_inputs_by(frames)
    std, mean = torch.std_mean(frames.float(), dim=(0, 1, 3, 4))
    torch.testing.assert_close((model.input_mean, model.input_std), (mean, std), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("backbone", "stage"), [("test_resnet", -2), ("test_vit", -1), ("test_efficientnet", -1)]
)
def test_timm_backbones_train_every_weight_that_they_keep(backbone, stage):
    model = small_model(backbone, backbone_stage=stage).train()
    model(clips()).sum().backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


def test_weights_come_from_a_file_or_are_an_error(tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    torch.save(weights, tmp_path / "whole.pth")
    model = small_model(backbone_weights=tmp_path / "whole.pth")
    assert torch.equal(next(model.backbone.parameters()), weights["conv1.0.weight"])

    whole, values = (tmp_path / "whole.pth").read_bytes(), weights.pop("conv1.0.weight").numpy()
    (tmp_path / "damaged.pth").write_bytes(whole.replace(values.tobytes(), (-values).tobytes()))
    torch.save(weights, tmp_path / "partial.pth")
    for name in ("partial.pth", "damaged.pth", "missing.pth"):
        with pytest.raises(DataError, match=name):
            small_model(backbone_weights=tmp_path / name)


def test_alexnet_takes_torchvisions_file_and_lrcn_ends_at_fc6(tmp_path):
    alexnet = torchvision.models.alexnet().eval()
    torch.save(alexnet.state_dict(), tmp_path / "alexnet.pth")
    model = small_model("alexnet", backbone_weights=tmp_path / "alexnet.pth", head="lrcn")
    (tmp_path / "alexnet.pth").unlink()
    alexnet.classifier = alexnet.classifier[:3]
    images = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(model.backbone(images), alexnet(images))


def test_a_failed_download_is_an_error(monkeypatch):
    def offline(*arguments, **options):
        raise OSError("no network")

    monkeypatch.setattr(torchvision.models.AlexNet_Weights, "get_state_dict", offline)
    with pytest.raises(DataError, match=r"ImageNet weights of alexnet cannot be had \(no network"):
        InteractionModel(CLASSES)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="backbone: expected 'alexnet' or a model of timm"):
        small_model("resnet17")
    with pytest.raises(ValueError, match="backbone_stage"):
        small_model(backbone_stage=9)
    with pytest.raises(ValueError, match="classes: expected at least two"):
        InteractionModel(["hug"])
    model = small_model()
    with pytest.raises(TypeError, match=r"frames: expected dtype torch\.uint8"):
        model(clips().float())
    with pytest.raises(TypeError, match=r"frames: expected dtype torch\.uint8"):
        model.features(clips().float())
    with pytest.raises(TypeError, match=r"frames: expected dtype torch\.uint8"):
        model.standardize_inputs_by(clips() / 255)
    with pytest.raises(ValueError, match=r"frames: expected shape \(5, 3, 64, 80\)"):
        model.predict(clips(5, 3, 256, 340))
    with pytest.raises(ValueError, match=r"frames: expected shape \(batch, time, 3, height, width"):
        model(clips(2, 5, 64, 64, 3))
    with pytest.raises(ValueError, match="frames: expected at least 2 in time"):
        model(clips()[:, :1])
