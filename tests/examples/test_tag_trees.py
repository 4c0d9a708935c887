import runpy
from pathlib import Path


def test_the_crf_beats_the_classifier():
    script = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tag_trees.py"))
    alone, with_crf = script["main"](["--steps", "60"]).values()
    assert with_crf > alone + 0.1
