"""Pretrained image networks without their classifiers. They need ``fastconvlstm[video]``."""

import contextlib
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastconvlstm.data.files import DataError, check_file, check_sums

# "imagenet" for the published weights, a file of the whole network's weights, or None for random.
Weights = str | os.PathLike[str] | None


class Backbone(NamedTuple):
    network: nn.Module  # images (N, 3, H, W) to maps (N, C, h, w), or to vectors (N, C)
    mean: tuple[float, ...]  # of the RGB values in [0, 1] that it was trained on
    std: tuple[float, ...]


def build_backbone(
    name: str, weights: Weights, image_size: tuple[int, int], stage: int, vectors: bool
) -> Backbone:
    """Builds torchvision's "alexnet", or a timm model up to its `stage` (-1 is the last).

    Raises:
        DataError: If the weights cannot be had, or do not fit the network.
    """
    if weights is not None and weights != "imagenet":
        check_file(Path(weights))
    if name == "alexnet":
        return _alexnet(weights, vectors)
    return _timm_model(name, weights, image_size, stage, vectors)


def _alexnet(weights: Weights, vectors: bool) -> Backbone:
    from torchvision.models import AlexNet_Weights, alexnet

    published = AlexNet_Weights.IMAGENET1K_V1
    network = alexnet()
    # The baseline keeps fc6 and its ReLU.
    network.classifier = network.classifier[: 3 if vectors else 0]
    with _naming_weights("alexnet", weights):
        if weights == "imagenet":
            _load(network, published.get_state_dict(check_hash=True, weights_only=True))
        elif weights is not None:
            _load(network, _read(weights))
    layers = list(network.features)
    if vectors:
        layers += [network.avgpool, nn.Flatten(), *network.classifier]
    transform = published.transforms()
    return Backbone(nn.Sequential(*layers), tuple(transform.mean), tuple(transform.std))


def _timm_model(
    name: str, weights: Weights, image_size: tuple[int, int], stage: int, vectors: bool
) -> Backbone:
    import timm

    if not timm.is_model(name):
        raise ValueError(f"backbone: expected 'alexnet' or a model of timm, got {name!r}")
    with _naming_weights(name, "imagenet"):
        published = timm.get_pretrained_cfg(name)
        is_fixed = published is not None and published.fixed_input_size
        size: dict[str, Any] = {"img_size": image_size} if is_fixed else {}
        network: Any = timm.create_model(
            name, pretrained=weights == "imagenet", num_classes=0, **size
        )
    if not hasattr(network, "prune_intermediate_layers"):
        raise ValueError(f"backbone: expected a model whose maps timm can give, got {name!r}")
    cut = _TimmStage(network, stage, vectors)
    # Given the file, timm would leave whatever it lacks at a random start.
    if weights is not None and weights != "imagenet":
        with _naming_weights(name, weights):
            _load(network, _read(weights))
    return Backbone(cut, network.pretrained_cfg["mean"], network.pretrained_cfg["std"])


class _TimmStage(nn.Module):
    def __init__(self, network: Any, stage: int, vectors: bool) -> None:
        super().__init__()
        self.network, self.vectors = network, vectors
        try:
            self.stages = network.prune_intermediate_layers([stage], prune_norm=True)
        except AssertionError as error:
            raise ValueError(f"backbone_stage: {error}") from None

    def forward(self, images: Tensor) -> Tensor:
        (maps,) = self.network.forward_intermediates(
            images, indices=self.stages, stop_early=True, intermediates_only=True
        )
        return maps.mean((2, 3)) if self.vectors else maps


def _read(path: str | os.PathLike[str]) -> Mapping[str, Tensor]:
    from timm.models import load_state_dict

    if zipfile.is_zipfile(path):  # As torch saves them. It does not check their sums itself.
        check_sums(Path(path))
    return load_state_dict(os.fspath(path), weights_only=True)


def _load(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Weights of the layers that were cut off are left over, but none may be missing."""
    if missing := network.load_state_dict(weights, strict=False).missing_keys:
        raise ValueError(f"it lacks {', '.join(missing)}")


@contextlib.contextmanager
def _naming_weights(name: str, weights: Weights) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # downloads and broken files fail in many ways
        cause = " ".join(str(error).split())[:200]
        if weights != "imagenet":
            raise DataError(f"{weights}: expected the weights of {name}: {cause}") from error
        raise DataError(
            f"the ImageNet weights of {name} cannot be had ({cause}); give a file of them as the "
            "backbone's weights"
        ) from error
