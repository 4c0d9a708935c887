"""Classifies videos with a checkpoint of train_interactions.py, which is all it needs.

python examples/predict_interactions.py runs/clips/checkpoint.pt new.mp4
ffmpeg -i /dev/video0 -f nut - | python examples/predict_interactions.py --stream CHECKPOINT -
"""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from fastconvlstm.data.video import read_clip, stream_frames
from fastconvlstm.models import InteractionModel, load_model
from training.command_line import run_script, script_parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = script_parser(__doc__)
    add = parser.add_argument
    add("checkpoint", help="a checkpoint, or the folder of its run")
    add("videos", nargs="+", help="video files or folders of frames; with --stream, - is a pipe")
    add("--stream", action="store_true", help="answer frame by frame, carrying the state over")
    options = parser.parse_args(arguments)
    if "-" in options.videos and not options.stream:
        parser.error("videos: expected files, got -; a pipe needs --stream")
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    model = load_model(options.checkpoint, InteractionModel).to(device)
    clip_format = model.clip_format
    for video in options.videos:
        if not options.stream:
            frames, _ = read_clip(video, clip_format.frames, clip_format.frame_size)
            print(f"{video}: {likeliest(model, model.predict(frames.to(device)))}")
            continue
        if len(options.videos) > 1:
            print(f"{video}:")
        source, state = sys.stdin.buffer if video == "-" else video, None
        # Motion looks as it did in training only if frames come at the same pace.
        pace = clip_format.frame_seconds or 0.0
        for time, frame in stream_frames(source, clip_format.frame_size, pace):
            scores, state = model.step(torch.stack(clip_format.views(frame.to(device))), state)
            if scores is not None:
                print(f"{time:8.2f}  {likeliest(model, scores.softmax(-1).mean(0))}", flush=True)


def likeliest(model: InteractionModel, probabilities: Tensor) -> str:
    values, indices = probabilities.topk(min(len(probabilities), 3))
    pairs = zip(values.tolist(), indices.tolist(), strict=True)
    return ", ".join(f"{model.classes[index]} {value:.0%}" for value, index in pairs)


if __name__ == "__main__":
    run_script(main)
