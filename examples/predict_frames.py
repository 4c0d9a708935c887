"""Trains a ConvLSTM to predict the next frame, and times it beside plain PyTorch.

python examples/predict_frames.py                               # moving digits
python examples/predict_frames.py --data radar --no-data 255    # folders of images
"""

import argparse
import itertools
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import fastconvlstm
from next_frame import clips, picture, speed
from training.command_line import UsageError, check_loss, number, run_script, script_parser
from training.saving import write_json, write_tensors

PATCH = 2  # The recurrence runs on patches of 2x2 pixels, which widens its view.
WARM_UP = 2  # Motion shows only from the second frame on, so scoring starts at the third.


class FramePredictor(nn.Module):
    """Maps frames (T, B, C, H, W), with NaN for no data, to the frame that follows each.

    For each pixel it predicts a motion, and a change in value once the frame is so moved.
    """

    mean: Tensor
    spread: Tensor

    def __init__(self, channels: int, hidden_channels: int, mean: float = 0, spread: float = 1):
        super().__init__()
        self.register_buffer("mean", torch.tensor(float(mean)))
        self.register_buffer("spread", torch.tensor(float(spread)))
        self.recurrence = fastconvlstm.ConvLSTM(channels * PATCH**2, hidden_channels, num_layers=2)
        self.head = nn.Linear(hidden_channels, (2 + channels) * PATCH**2)
        nn.init.zeros_(self.head.weight)  # Training starts from repeating the last frame.
        nn.init.zeros_(self.head.bias)

    def forward(self, frames: Tensor) -> Tensor:
        height, width = frames.shape[3:]
        scaled = ((frames - self.mean) / self.spread).nan_to_num()
        patches = F.pixel_unshuffle(F.pad(scaled, (0, -width % PATCH, 0, -height % PATCH)), PATCH)
        hidden, _ = self.recurrence(patches)
        maps = F.pixel_shuffle(self.head(hidden.movedim(2, -1)).movedim(-1, 2), PATCH)
        motion, change = maps[..., :height, :width].tensor_split([2], 2)
        moved = move(scaled.flatten(0, 1), motion.flatten(0, 1)).view_as(scaled)
        return (moved + change) * self.spread + self.mean


def move(images: Tensor, motion: Tensor) -> Tensor:
    """Moves the content of images (N, C, H, W) by `motion` (N, 2, H, W): x and y, in pixels."""
    height, width = images.shape[2:]
    columns, rows = (torch.arange(size, device=images.device) + 0.5 for size in (width, height))
    sources = (columns - motion[:, 0]) / width, (rows[:, None] - motion[:, 1]) / height
    grid = 2 * torch.stack(sources, -1) - 1
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def squared_error(prediction: Tensor, window: Tensor) -> tuple[Tensor, Tensor]:
    """Sums the error of predictions of `window[1:]`, and counts the pixels that it is over."""
    previous, truth = window[WARM_UP - 1 : -1], window[WARM_UP:]
    is_scored = (previous + truth).isfinite()
    error = torch.where(is_scored, prediction[WARM_UP - 1 :] - truth, 0)
    return error.square().sum(dtype=torch.float64), is_scored.sum()


def loss_of(model: FramePredictor, window: Tensor) -> Tensor:
    error, pixels = squared_error(model(window[:-1]), window)
    return error / pixels.clamp(min=1) / model.spread**2


def train(model: FramePredictor, draw: Callable[[], Tensor], steps: int, peak_rate: float) -> None:
    optimizer = torch.optim.Adam(model.parameters(), peak_rate, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1, 2 * (1 - step / steps))
    )
    losses = []
    for step in (progress := trange(steps, desc="Training", unit="step", mininterval=0.5)):
        loss = loss_of(model, draw())
        losses.append(loss.item())
        check_loss(losses[-1], step)  # Torch's grid_sample can crash on the gradient of NaN.
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{sum(losses[-50:]) / len(losses[-50:]):.4f}", refresh=False)


@torch.no_grad()
def evaluate(model: FramePredictor, windows: Sequence[Tensor]) -> tuple[float, float]:
    """Gives the mean squared error of the model, and that of repeating the last frame."""
    model_total = repeat_total = pixels = 0.0
    for window in windows:
        window = window[:, None].to(model.mean.device)
        error, count = squared_error(model(window[:-1]), window)
        model_total += error.item()
        repeat_total += squared_error(window[:-1], window)[0].item()
        pixels += count.item()
    return model_total / pixels, repeat_total / pixels


def scored_windows(held_out: Sequence[Tensor], frames: int) -> list[Tensor]:
    """Cuts the clips so that every frame after the warm-up is scored once."""
    windows = [
        clip[start : start + frames]
        for clip in held_out
        for start in range(0, len(clip) - WARM_UP, frames - WARM_UP)
    ]
    return [window for window in windows if squared_error(window[:-1], window)[1] > 0]


def new_run_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    for index in itertools.count(1):
        try:
            (folder := parent / f"run-{index}").mkdir()
        except FileExistsError:
            continue
        break
    return folder


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = script_parser(__doc__)

    def add(name: str, meaning: str, default: object = None, **settings: object) -> None:
        meaning += "" if default is None else " (default: %(default)s)"
        parser.add_argument(name, help=meaning, default=default, **settings)  # type: ignore[arg-type]

    side = number(int, 1, 8192)
    add("--data", "a folder of images or a .npy file, or a folder of such clips", type=Path)
    add("--held-out", "the clips to test on, else the last fifth", type=Path, nargs="+")
    add("--no-data", "the pixel value, or palette index, that means no data", type=float)
    add(
        "--palette", "what to read of palette images", "auto", choices=["auto", "colors", "indices"]
    )
    add("--max-side", "shrink frames to fit in this many pixels", 192, type=side)
    add("--size", "resize all frames to this instead", type=side, nargs=2, metavar=("H", "W"))
    add("--out", "each run gets a new folder in this one", Path("runs/frames"), type=Path)
    add("--steps", "of the optimiser", 1000, type=number(int, 1))
    add("--batch-size", "windows in a step", 8, type=number(int, 1, 4096))
    add("--frames", "frames in a window", 8, type=number(int, WARM_UP + 1, 1000))
    add("--crop", "pixels on a side of a training window", 32, type=side)
    add("--hidden-channels", "of each of the two layers", 32, type=number(int, 1, 2048))
    add("--learning-rate", "at its peak", 5e-3, type=number(float, 0))
    add("--seed", "of the weights and the windows", 0, type=number(int, 0, 2**31))
    add("--cpu", "train on the CPU even if there is a GPU", action="store_true")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> Path:
    options = parse_options(arguments)
    device = "cuda" if torch.cuda.is_available() and not options.cpu else "cpu"
    generator = random.Random(options.seed)
    torch.manual_seed(options.seed)
    if options.data is None:
        data = clips.moving_digits(options.frames, generator)
    else:
        data = clips.folder_clips(options)
    mean, spread = clips.mean_and_spread(data.training)
    windows = scored_windows(data.held_out, options.frames)
    if not windows:
        raise UsageError(f"--data: expected pixels with data in {data.held_out_name}, got none")
    folder = new_run_folder(options.out)

    def draw() -> Tensor:
        sizes = (options.batch_size, options.frames, options.crop)
        return clips.random_batch(data.training, *sizes, generator).to(device)

    sizes = {"channels": data.training[0].shape[1], "hidden_channels": options.hidden_channels}
    model = FramePredictor(**sizes, mean=mean, spread=spread).to(device)
    start = time.perf_counter()
    train(model, draw, options.steps, options.learning_rate)
    training_seconds = time.perf_counter() - start
    saved = {"format_version": 1, "sizes": sizes, "model": model.state_dict()}
    write_tensors(folder / "model.pt", saved)

    model_error, repeat_error = evaluate(model, windows)
    print(f"\nMean squared error on {data.held_out_name}")
    print(f"  repeating the last frame  {repeat_error:.3g}")
    share = f"  ({model_error / repeat_error:.0%} of that)" if repeat_error else ""
    print(f"  the model                 {model_error:.3g}{share}")

    batch = draw()
    ours, plain = speed.step_seconds(model, lambda contender: loss_of(contender, batch))
    place = "the GPU" if device == "cuda" else f"the CPU, threads: {torch.get_num_threads()}"
    print(f"Forward and backward pass on {place}")
    print(f"  plain PyTorch             {plain * 1e3:.1f} ms")
    print(f"  fastconvlstm              {ours * 1e3:.1f} ms  ({plain / ours:.1f}x as fast)")

    metrics = {
        "held_out": data.held_out_name,
        "model_error": model_error,
        "last_frame_error": repeat_error,
        "training_seconds": training_seconds,
        "step_seconds": {"fastconvlstm": ours, "plain": plain},
        "options": vars(options),
    }
    write_json(folder / "metrics.json", metrics)
    shown = max(windows, key=len)
    with torch.no_grad():
        prediction = model(shown[:-1, None].to(device))[WARM_UP - 1 :, 0].cpu()
    title = f"Next-frame prediction on {data.held_out_name}"
    picture.draw(shown[WARM_UP - 1 : -1], shown[WARM_UP:], prediction, title, folder / "frames.png")
    print(f"Truth beside prediction: {folder / 'frames.png'}")
    return folder


if __name__ == "__main__":
    run_script(main)
