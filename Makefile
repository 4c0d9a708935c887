# Every target sets up what it needs in $(VENV). `make help` lists them.
PYTHON ?= python3
VENV ?= .venv
# Further requirements, as in `make demo REQUIRE=torch==2.13.0`.
REQUIRE ?=
# Further arguments of the target's command, as in `make bench ARGS="convlstm --threads 1"`.
ARGS ?=

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

NATIVE_SOURCES := $(shell find csrc -name '*.cpp' -o -name '*.h')
# The folders are listed too, so that a removed file also causes a build.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(NATIVE_SOURCES) $(shell find csrc -type d)

.PHONY: help setup demo lint test test-sanitize test-package bench bench-publish

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

setup: $(VENV)/installed-dev ## Install the package, editable, with all the tools

demo: $(VENV)/installed-demo ## Train a next-frame predictor, and time it beside plain PyTorch
	"$(BIN)/python" examples/predict_frames.py $(ARGS)

lint: setup ## Check style, types and the order of imports
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
	"$(BIN)/clang-format" --dry-run --Werror $(NATIVE_SOURCES)

test: lint ## Lint, then run all the tests
	OMP_NUM_THREADS=1 "$(BIN)/python" -m pytest -n 2 --dist worksteal -p no:benchmark $(ARGS)

# Python itself is not instrumented, so the runtimes are preloaded and its leaks are ignored.
# That build loads only so, which is why the usual one is put back whatever the tests say.
test-sanitize: $(VENV)/installed-sanitize ## Run the C++ kernels' tests under ASan and UBSan
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
	"$(BIN)/python" -m pytest --capture=sys -p no:benchmark tests/ops -k "not triton" $(ARGS); \
	status=$$?; $(MAKE) setup && exit $$status

test-package: ## Install a wheel, an sdist and a git URL, and run the README's first example
	PYTHON="$(PYTHON)" bash .ci/check-packages $(REQUIRE)

bench: $(VENV)/installed-bench ## Run the CPU benchmarks, and print and save their tables
	"$(BIN)/python" -m bench $(ARGS)

bench-publish: $(VENV)/installed-bench ## Do the same, and update bench/results and the docs
	"$(BIN)/python" -m bench --publish $(ARGS)

# The environment holds one build at a time, which its `installed-*` file names. Each kind of build
# keeps its own folder and the build tools stay installed, so only changed files are compiled again.
$(VENV)/installed-%: EXTRAS = $*
$(VENV)/installed-%: BUILD = -Cbuild-dir=build/release
$(VENV)/installed-dev: BUILD = -Cbuild-dir=build/checked \
	-Ccmake.define.FASTCONVLSTM_WERROR=ON -Ccmake.define.FASTCONVLSTM_EMULATE_AVX512=ON
$(VENV)/installed-sanitize: EXTRAS = dev
$(VENV)/installed-sanitize: BUILD = -Cbuild-dir=build/sanitize \
	-Ccmake.define.FASTCONVLSTM_SANITIZE=ON -Ccmake.build-type=RelWithDebInfo -Cinstall.strip=false

$(VENV)/installed-%: $(VENV)/has-build-tools $(BUILD_INPUTS)
	@rm -f $(VENV)/installed-*
	@echo "Installing the $(EXTRAS) packages and compiling the kernels, which takes minutes at first"
	"$(BIN)/python" -m pip install --quiet --no-build-isolation $(BUILD) -e ".[$(EXTRAS)]" $(REQUIRE)
	@touch $@

$(VENV)/has-build-tools:
	$(PYTHON) -m venv $(VENV)
	"$(BIN)/python" -m pip install --quiet "pip>=23.1" scikit-build-core pybind11 cmake ninja
	@touch $@
