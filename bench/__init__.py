"""Benchmarks beside the peers. Run `python -m bench --help`, and see docs/benchmarks.md."""
