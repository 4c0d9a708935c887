"""Describes each window of ECAT captures in a sentence, with a checkpoint of train_events.py.

python examples/predict_events.py runs/events/checkpoint.pt capture.txt
"""

from collections.abc import Sequence

from fastconvlstm.data.ecat import WINDOW_FRAMES, WINDOW_STRIDE, read_captures
from fastconvlstm.data.event_tuples import sentence
from fastconvlstm.models import EventModel, load_model
from training.command_line import UsageError, run_script, script_parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = script_parser(__doc__)
    add = parser.add_argument
    add("checkpoint", help="a checkpoint, or the folder of its run")
    add("captures", help="an ECAT file or a folder of them; they need no events")
    add("--session", help="only the capture of this name")
    options = parser.parse_args(arguments)
    model = load_model(options.checkpoint, EventModel)
    captures = read_captures(options.captures)
    chosen = [capture for capture in captures if options.session in (None, capture.name)]
    if not chosen:
        names = [capture.name for capture in captures[:5]]
        raise UsageError(f"--session: expected a name like {names}, got {options.session!r}")
    for capture in chosen:
        print(f"{capture.source}/{capture.name}")
        windows = capture.windows()
        if not len(windows):
            print(f"  too short: {len(capture.frames)} frames, and a window has {WINDOW_FRAMES}")
            continue
        events = (event for batch in windows.split(256) for event in model.decode(batch).tolist())
        for index, event in enumerate(events):
            start = index * WINDOW_STRIDE
            print(f"  frames {start}-{start + WINDOW_FRAMES - 1}: {sentence(event)}")


if __name__ == "__main__":
    run_script(main)
