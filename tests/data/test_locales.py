"""Accented names read the same whatever the locale is."""

import json
import os
import subprocess
import sys

import pytest

from tests.data.samples import ecat_text

READ_THEN_PRINT = """
import json, sys
from fastconvlstm.data import ecat
from fastconvlstm.data.clip_lists import find_clips
from training.command_line import run_script

if sys.getfilesystemencoding() == "ascii":
    sources = [find_clips(name) for name in ("clips", "table.csv", "list.txt")]
    print(json.dumps([[[clip.label, clip.path.exists()] for clip in each] for each in sources]))
    training, _ = ecat.split_captures(ecat.read_captures("captures"))
    print(json.dumps(training[0].source), flush=True)
run_script(lambda: print(sys.argv[1].upper()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, file names are always Unicode")
def test_readers_and_scripts_under_an_ascii_locale(tmp_path):
    files = {
        "clips/café/été.mp4": "",
        "table.csv": "path,label\nclips/café/été.mp4,café\n",
        "list.txt": "café/été.mp4\n",
        "captures/poussée.txt": ecat_text(sessions=2),
    }
    for name, text in files.items():
        path = tmp_path / os.fsdecode(name.encode())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-c", READ_THEN_PRINT, "été".encode()]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, encoding="utf-8")
    clips, source, printed = output.splitlines()
    assert json.loads(clips) == [[["café", True]]] * 3
    assert json.loads(source) == "poussée"
    assert printed == "ÉTÉ"
