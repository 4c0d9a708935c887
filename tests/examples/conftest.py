import pytest
from accelerate.state import AcceleratorState

from tests.data.samples import ecat_text, moving_square, write_video


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    """accelerate keeps its first settings for the whole process."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="session")
def captures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captures")
    (folder / "push.txt").write_text(ecat_text(sessions=20))
    return folder


@pytest.fixture(scope="session")
def clip_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for label, direction in {"down": "down", r"up $\oops$": "up"}.items():
        for seed in range(12):
            write_video(folder / label / f"{seed}.mp4", moving_square(direction, seed))
    return folder
