"""Runs pytest on the extension in a build folder, in place of the installed one.

python .ci/run_sanitized.py build/sanitize [--cases N] PYTEST_ARGUMENTS
"""

import argparse
import importlib.util
import sys
import sysconfig
from collections import defaultdict
from pathlib import Path

import pytest

NAME = "fastconvlstm._native"


class Share:
    """A pytest plugin that keeps a few cases of each test, spread evenly over its parameters."""

    def __init__(self, cases: int) -> None:
        self.cases = cases

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        tests = defaultdict(list)
        for item in items:
            tests[item.nodeid.partition("[")[0]].append(item)
        items[:] = [
            item for each in tests.values() for item in each[:: -(-len(each) // self.cases)]
        ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("build", type=Path)
    parser.add_argument("--cases", type=int, help="the most cases to run of each test")
    options, arguments = parser.parse_known_args()
    path = options.build.resolve() / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    spec = importlib.util.spec_from_file_location(NAME, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[NAME])
    return pytest.main(arguments, plugins=[Share(options.cases)] if options.cases else [])


if __name__ == "__main__":
    sys.exit(main())
