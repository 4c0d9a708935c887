"""Small made-up files in the formats that the papers' readers take."""

from fractions import Fraction

import av
import numpy as np

EVENTS = {
    "Subject,Object,None,pushes,None": (1, 2, 0, 1, 0),
    "Subject,Theme,Object,pulls,From": (1, 3, 2, 2, 2),
}


def ecat_text(sessions=5, frames=30, seed=0):
    """Even sessions move object 1 sideways and odd ones object 2 upwards: one event each."""
    random = np.random.default_rng(seed)
    lines = ['<?xml version="1.0" encoding="utf-8"?>', "<project>"]
    for session in range(sessions):
        points = random.normal([0, 0, 1.5], 0.02, (21, 3))
        lines += [f'<session name="take{session}">', "<data>"]
        for frame in range(frames):
            points[13 + 4 * (session % 2) :][:4, session % 2] += 0.01
            lines.append(f'<frame no="{frame}">')
            for kind, part in zip(
                ("rig", "glyph", "glyph"), np.split(points, [13, 17]), strict=True
            ):
                lines.append(f'<o type="{kind}">{",".join(f"{x:.4f}" for x in part.flat)}</o>')
            lines.append("</frame>")
        lines += ["</data>", "<events>"]
        for start in range(0, frames - 19, 5):
            text = list(EVENTS)[session % 2]
            lines.append(f'<event start="{start}" end="{start + 20}">{text}</event>')
        lines += ["</events>", "</session>"]
    return "\n".join([*lines, "</project>"])


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def write_video(
    path, images, *, codec="libx264", times=None, rotation=0, pixels="yuv420p", coding=(), **options
):
    """Writes uint8 `images` (T, H, W) or (T, H, W, 3) at 25 a second, or at `times` in seconds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, av.open(file, "w", options=options) as container:
        stream = container.add_stream(
            codec, rate=25, options={"threads": "1", "g": "25", **dict(coding)}
        )
        stream.codec_context.height, stream.codec_context.width = images.shape[1:3]
        stream.codec_context.pix_fmt = pixels
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, image in enumerate(images):
            layout = "rgb24" if image.ndim == 3 else {1: "gray", 2: "gray16le"}[image.itemsize]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format=layout)
            if times is not None:
                frame.pts, frame.time_base = round(1000 * times[index]), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def moving_square(direction, seed, frames=8, side=32):
    """A bright square that goes "up" or "down" from a random place."""
    top, left = np.random.default_rng(seed).integers([0, 0], [side - 8 - 2 * frames, side - 8])
    images = np.zeros((frames, side, side), np.uint8)
    for index, image in enumerate(images):
        image[top + 2 * index :][:8, left : left + 8] = 255
    return images if direction == "down" else images[::-1]
