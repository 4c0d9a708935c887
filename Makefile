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
TOOL ?= memcheck

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

NATIVE_SOURCES := $(shell find csrc -name '*.cpp' -o -name '*.h')
# The folders are listed too, so that a removed file also causes a build.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(NATIVE_SOURCES) $(shell find csrc -type d)

.PHONY: help setup demo lint test test-sanitize test-package bench bench-publish
.PHONY: test-oldest test-gpu sanitize-gpu bench-gpu tune-gpu build-for-gpu has-gpu build-in-place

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

test-emulated: setup ## Run every GPU kernel family and dtype on the PTX emulator, for sm_80 and sm_90
	for card in 80 90; do \
	OMP_NUM_THREADS=1 "$(BIN)/python" -m pytest -n 2 --dist worksteal -p no:benchmark \
	-p tests.emulator.plugin --card $$card tests/ops -k test_emulated $(ARGS) || exit 1; done

test-package: ## Install a wheel, an sdist and a git URL, and run the README's first example
	PYTHON="$(PYTHON)" bash .ci/check-packages $(REQUIRE)

bench: $(VENV)/installed-peers ## Run the CPU benchmarks, and print and save their tables
	"$(BIN)/python" -m bench $(ARGS)

bench-publish: $(VENV)/installed-peers ## Do the same, and update bench/results and the docs
	"$(BIN)/python" -m bench --publish $(ARGS)

test-oldest: ## Test the ops and layers on the oldest supported torch and triton, in their own venv
	$(MAKE) $(OLDEST_VENV)/installed-oldest VENV=$(OLDEST_VENV) REQUIRE="$(OLDEST)"
	OMP_NUM_THREADS=1 "$(OLDEST_VENV)/bin/python" -m pytest -n 2 --dist worksteal tests/ops tests/nn \
	-k "not onnx" $(ARGS)

# These install nothing and need no network. docs/gpu.md lists what $(PYTHON) must already have.
test-gpu: build-for-gpu ## Run the Triton kernels' tests on a card
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -n auto --maxprocesses 8 --dist worksteal -p no:benchmark \
	tests/ops tests/nn -k "(gpu or triton) and not test_compiled" $(ARGS)

# Without torch's caching, every tensor is an allocation whose edges the tool can see.
sanitize-gpu: build-for-gpu ## Run the kernels under compute-sanitizer; TOOL=racecheck picks a tool
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $(TOOL) --error-exitcode 1 \
	$(PYTHON) -m pytest -p no:benchmark \
	tests/ops/rnn/triton/test_kernels.py -k "tile or shared or padding or cell" $(ARGS)

# The compilers' caches start empty, so that a first call's time is what a new user sees.
bench-gpu: build-for-gpu ## Run the GPU benchmarks, and print and save their tables
	caches=$$(mktemp -d) && trap 'rm -rf "$$caches"' EXIT && \
	TRITON_CACHE_DIR="$$caches/triton" TORCHINDUCTOR_CACHE_DIR="$$caches/inductor" \
	$(PYTHON) -m bench --device cuda $(or $(ARGS),convlstm_gpu crf)

tune-gpu: build-for-gpu ## Time candidate tiles, and print the best table for this card
	$(PYTHON) -m bench.tune_gpu $(ARGS)

build-for-gpu: has-gpu build-in-place

has-gpu:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no CUDA device")'

build-in-place:
	cmake -S . -B build/in-place -DCMAKE_BUILD_TYPE=Release \
	-DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')" \
	-Dpybind11_DIR="$$($(PYTHON) -m pybind11 --cmakedir)"
	cmake --build build/in-place --parallel 8
	cmake --install build/in-place --prefix .

# The environment holds one build at a time, which its `installed-*` file names. Each kind of build
# keeps its own folder and the build tools stay installed, so only changed files are compiled again.
$(VENV)/installed-%: EXTRAS = $*
$(VENV)/installed-%: BUILD = -Cbuild-dir=build/release
$(VENV)/installed-dev: BUILD = -Cbuild-dir=build/checked \
	-Ccmake.define.FASTCONVLSTM_WERROR=ON -Ccmake.define.FASTCONVLSTM_EMULATE_AVX512=ON
$(VENV)/installed-oldest: EXTRAS = test
$(VENV)/installed-oldest: BUILD = -Cbuild-dir=build/oldest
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
