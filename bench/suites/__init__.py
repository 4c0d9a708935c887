"""One module a suite, named after it. `bench.registry` says what a module defines."""
