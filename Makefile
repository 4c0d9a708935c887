# Every target sets up what it needs in $(VENV). `make help` lists them.
PYTHON ?= python3
VENV ?= .venv
# Further requirements, as in `make demo REQUIRE=torch==2.13.0`.
REQUIRE ?=
# Further arguments of the target's command, as in `make bench ARGS="convlstm --threads 1"`.
ARGS ?=
OLDEST_VENV ?= .venv-oldest
# Torch 2.10 brings triton 3.6, whose interpreter needs this NumPy.
OLDEST := 'torch==2.10.*' 'numpy<2.4'
# The sanitizers' runtimes are GCC's.
GCC ?= g++

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

NATIVE_SOURCES := $(shell find csrc -name '*.cpp' -o -name '*.h')
# The folders are listed too, so that a removed file also causes a build.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard cmake/*) $(NATIVE_SOURCES) \
	$(shell find csrc -type d)

.PHONY: help setup demo docs lint test test-sanitize test-sanitize-quick test-emulated test-package
.PHONY: test-oldest bench bench-publish gpu

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

setup: $(VENV)/installed-dev ## Install the package, editable, with all the tools

demo: $(VENV)/installed-demo ## Train a next-frame predictor, and time it beside plain PyTorch
	"$(BIN)/python" examples/predict_frames.py $(ARGS)

docs: setup ## Build the manual with its API reference, as build/site/README.html; a warning is an error
	"$(BIN)/sphinx-build" --quiet --fail-on-warning --fresh-env --conf-dir docs . build/site

lint: setup ## Check style, types and the order of imports and includes
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
	"$(BIN)/python" .ci/check_includes.py csrc
	"$(BIN)/clang-format" --dry-run --Werror $(NATIVE_SOURCES)

test: lint docs ## Lint, build the docs, run all the tests, and a few again under the sanitizers
	OMP_NUM_THREADS=1 "$(BIN)/python" -m pytest -n 2 --dist worksteal -p no:benchmark $(ARGS)
	@if [ -f "$(ASAN)" ]; then $(MAKE) test-sanitize-quick ARGS=; \
	else echo "The sanitizers' tests are skipped, as $(GCC) has no libasan.so"; fi

# This build has a folder of its own and is never installed. Python itself is not instrumented, so
# the runtimes are preloaded and its leaks are ignored.
ASAN = $(shell $(GCC) -print-file-name=libasan.so 2>/dev/null)
# The quick share builds one instruction set: AVX2, which most users run, if this machine has it.
test-sanitize-quick: TARGETS = $(if $(shell grep -sw -m1 avx2 /proc/cpuinfo),avx2,baseline)
test-sanitize-quick: TESTS = --cases 3 tests/ops/*/test_cpu*.py
test-sanitize: TESTS = tests/ops
test-sanitize: ## Run all the C++ kernels' tests under ASan and UBSan
test-sanitize test-sanitize-quick: setup
	"$(BIN)/cmake" -S . -B build/$@ -GNinja -DCMAKE_CXX_COMPILER=$(GCC) -DCMAKE_BUILD_TYPE=RelWithDebInfo \
	-DFASTCONVLSTM_SANITIZE=ON -DFASTCONVLSTM_TARGETS=$(TARGETS) -DPython_EXECUTABLE="$(BIN)/python" \
	-Dpybind11_DIR="$$("$(BIN)/python" -m pybind11 --cmakedir)"
	"$(BIN)/cmake" --build build/$@
	LD_PRELOAD="$(ASAN) $$($(GCC) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
	"$(BIN)/python" .ci/run_sanitized.py build/$@ --capture=sys -p no:benchmark $(TESTS) \
	-k "not triton and not emulated.py" $(ARGS)

test-emulated: setup ## Run every GPU kernel family and dtype on the PTX emulator, for sm_80 and sm_90
	for card in 80 90; do \
	OMP_NUM_THREADS=1 "$(BIN)/python" -m pytest -n 2 --dist worksteal -p no:benchmark \
	-p tests.emulator.plugin --card $$card tests/ops -k test_emulated $(ARGS) || exit 1; done

test-package: ## Install a wheel, an sdist and a git URL, also with no compiler, and try each
	PYTHON="$(PYTHON)" bash .ci/check-packages $(REQUIRE)

bench: $(VENV)/installed-peers ## Run the CPU benchmarks, and print and save their tables
	"$(BIN)/python" -m bench $(ARGS)

bench-publish: $(VENV)/installed-peers ## Do the same, and update bench/results and the docs
	"$(BIN)/python" -m bench --publish $(ARGS)

test-oldest: ## Test the ops and layers on the oldest supported torch and triton, in their own venv
	$(MAKE) $(OLDEST_VENV)/installed-oldest VENV=$(OLDEST_VENV) REQUIRE="$(OLDEST)"
	OMP_NUM_THREADS=1 "$(OLDEST_VENV)/bin/python" -m pytest -n 2 --dist worksteal tests/ops tests/nn \
	-k "not onnx" $(ARGS)

# This installs nothing and needs no network. docs/gpu-testing.md lists what $(PYTHON) must have.
gpu: ## Test, time and tune on a card; ARGS names the folder and any stages
	$(PYTHON) -m bench.card $(or $(ARGS),runs/card)

# The environment holds one build at a time, which its `installed-*` file names. Each kind of build
# keeps its own folder and the build tools stay installed, so only changed files are compiled again.
$(VENV)/installed-%: EXTRAS = $*
$(VENV)/installed-%: BUILD = -Cbuild-dir=build/release
$(VENV)/installed-dev: BUILD = -Cbuild-dir=build/checked -Ccmake.define.FASTCONVLSTM_REQUIRE_KERNELS=ON \
	-Ccmake.define.FASTCONVLSTM_WERROR=ON -Ccmake.define.FASTCONVLSTM_EMULATE_AVX512=ON
$(VENV)/installed-oldest: EXTRAS = test
$(VENV)/installed-oldest: BUILD = -Cbuild-dir=build/oldest

$(VENV)/installed-%: $(VENV)/has-build-tools $(BUILD_INPUTS)
	@rm -f $(VENV)/installed-*
	@echo "Installing the $(EXTRAS) packages and compiling the kernels, which takes minutes at first"
	"$(BIN)/python" -m pip install --quiet --no-build-isolation $(BUILD) -e ".[$(EXTRAS)]" $(REQUIRE)
	@touch $@

$(VENV)/has-build-tools:
	$(PYTHON) -m venv $(VENV)
	"$(BIN)/python" -m pip install --quiet "pip>=23.1" "scikit-build-core>=1.0" pybind11 cmake ninja
	@touch $@
