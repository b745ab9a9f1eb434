PYTHON ?= python3
GPU_PYTHON ?= 3.12
VENV := .venv
BIN := $(VENV)/bin
DEMO_MODEL := HuggingFaceTB/SmolLM2-360M-Instruct
LLAMA_CPP := build/servers/llama.cpp/source/vendor/llama.cpp
NATIVE := CMakeLists.txt pyproject.toml $(shell find csrc -type f)
CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# A file's tests stay in one process, since they share models, servers and builds.
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile
ARM_CXX := aarch64-linux-gnu-g++ -std=c++17 -O2 -Wall -Wextra -Werror -Wno-psabi -Icsrc -DPYUQFAST_LANES=4
FLOOR_TESTS := $(addprefix tests/,calibration cli kinds method prompts records serving test_ensemble.py engine/models/test_checkpoints.py engine/models/test_identity.py)

.PHONY: demo test test-manual test-other-dtype test-long test-guarantee lint pins format bench wheels gpu-packages gpu-check gpu-collect gpu-proofs test-arm test-emulated test-sanitized test-floors test-peers test-servers test-templates test-vocabularies test-llama-cpp test-families clean

demo: $(VENV)/.built  ## Answer an easy question and a hard one
	$(BIN)/pyuqfast ask --model $(DEMO_MODEL) --n-paths 8 --seed 0 \
	  "Tom has 3 apples and buys 4 more. How many apples does he have now?"
	$(BIN)/pyuqfast ask --model $(DEMO_MODEL) --n-paths 8 --seed 0 \
	  "A jacket costs 80 dollars after a 20% discount. What was its price before the discount?"

test: $(VENV)/.dev  ## Run the tests
	$(PYTEST) -m "not long and not manual" $(ARGS)

test-manual: $(VENV)/.dev  ## The README, the recipes, the examples and the lm-eval backend
	$(PYTEST) --dist worksteal -m manual $(ARGS)

test-other-dtype: $(VENV)/.dev  ## Real models, in the default dtype of the other kind of processor
	$(PYTEST) --default-dtype the-other -m "hub and not long" -k "not dpo and not gpt2_ensemble" $(ARGS)

test-long: $(VENV)/.dev  ## The slow tests: killed processes, broken kernels, more real models
	$(PYTEST) -m long $(ARGS)

test-guarantee: $(VENV)/.dev  ## The policies' guarantee, over 1,000 simulated draws of each kind
	PYUQFAST_DRAWS=1000 $(BIN)/pytest -s -k "draws or seldom" tests/calibration/test_guarantee.py tests/calibration/test_policy.py tests/calibration/test_parts.py tests/calibration/test_intervals.py tests/kinds/decisions/test_policy.py $(ARGS)

lint: $(VENV)/.dev  ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/python .ci/check_includes.py

pins: $(VENV)/.dev  ## Resolve what users install against the public index, for each platform
	.ci/check_pins $(BIN)/uv

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

bench: $(VENV)/.dev  ## The headline table; ARGS="--long", or "--model NAME --device cuda"
	$(BIN)/pytest benchmarks $(ARGS)

wheels: $(VENV)/.dev  ## Build the CPU and CUDA wheels, and run each outside the checkout
	.ci/check_wheels $(BIN)/python

gpu-packages:  ## With a network: put what gpu-check needs, for Python $(GPU_PYTHON), in build/gpu-packages; FREEZE=FILE leaves out what is there
	$(PYTHON) .ci/gpu_packages.py fetch $(GPU_PYTHON) $(FREEZE)

gpu-check:  ## On a GPU, offline, with the torch that $(PYTHON) has: tests, sanitizers, benchmarks; STAGE=NAME runs one
	.ci/gpu_check $(PYTHON) $(STAGE)

gpu-collect: $(VENV)/.dev  ## Without a GPU: gpu-check imports nothing that gpu-packages leaves behind
	.ci/gpu_check $(BIN)/python collect

gpu-proofs: $(VENV)/.dev  ## Without a GPU: every kernel's registers, and the cost of a decode step
	$(BIN)/python -m tests.engine.gpu.compile_ahead
	$(BIN)/python -m benchmarks.decode_step
	$(BIN)/python -m benchmarks.host_work

# The 16-lane and bfloat16 dot-product code, on a processor that has only AVX2.
test-emulated: $(VENV)/.dev
	PYUQFAST_CUDA=OFF $(BIN)/pip install -q --no-deps --upgrade --target build/emulated . \
	  -Ccmake.define.PYUQFAST_EMULATE_AVX512=ON
	.ci/python_with $(BIN)/python build/emulated -m pytest -m "isa and not cuda" -k "not torch-"

# The eight-bit products on Arm, with and without its dot product. It needs Debian's
# g++-aarch64-linux-gnu and qemu-user, or their like.
test-arm: $(VENV)/.dev
	mkdir -p build/arm
	$(ARM_CXX) -c csrc/cpu/kernels.cpp -o build/arm/baseline.o -DPYUQFAST_ISA=baseline
	$(ARM_CXX) -c csrc/cpu/kernels.cpp -o build/arm/dotprod.o -DPYUQFAST_ISA=neon_dotprod -march=armv8.2-a+dotprod
	$(ARM_CXX) -static tests/engine/models/linear_driver.cpp csrc/cpu/dispatch.cpp csrc/cpu/threads.cpp \
	  build/arm/baseline.o build/arm/dotprod.o -o build/arm/linear
	PYUQFAST_DRIVER="qemu-aarch64 -cpu max build/arm/linear neon_dotprod" $(BIN)/pytest tests/engine/models/test_byte_products.py
	PYUQFAST_DRIVER="qemu-aarch64 -cpu cortex-a53 build/arm/linear baseline" $(BIN)/pytest tests/engine/models/test_byte_products.py

# The native code under AddressSanitizer and UBSan. Python itself leaks, so leaks are not sought.
test-sanitized: $(VENV)/.dev
	PYUQFAST_CUDA=OFF $(BIN)/pip install -q --no-deps --upgrade --target build/sanitized . \
	  -Ccmake.define.PYUQFAST_SANITIZE=ON -Cinstall.strip=false
	ASAN_OPTIONS=detect_leaks=0 \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  .ci/python_with $(BIN)/python build/sanitized -m pytest --capture=sys \
	  -m "isa and not cuda" -k "not torch-"

# The oldest versions that pyproject.toml allows of our own dependencies, with the pinned torch.
test-floors:
	$(PYTHON) -m venv --clear build/floors
	build/floors/bin/pip install -q -c constraints.txt torch
	$(PYTHON) .ci/floors.py eval math parquet peft serve > build/floors/floors.txt
	PYUQFAST_CUDA=OFF build/floors/bin/pip install -q -c constraints.txt -c build/floors/floors.txt \
	  ".[eval,math,parquet,peft,serve]" accelerate datasets httpx hypothesis jsonschema openai pandas pytest
	build/floors/bin/pytest --tb=short -m "not long and not manual and not hub and not isa" $(FLOOR_TESTS)
	$(PYTHON) .ci/floors.py images > build/floors/images.txt
	build/floors/bin/pip install -q -r build/floors/images.txt
	build/floors/bin/pytest --tb=short -m "not long" tests/test_images.py tests/engine/models/test_vision.py

# Against LM-Polygraph and minicons. They bring 150 packages, so they get their own environment.
test-peers:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -q -c constraints.txt torch
	.venv-peers/bin/pip install -q -c constraints.txt -e ".[polygraph]" pytest hypothesis
	.venv-peers/bin/pip install -q --no-deps minicons wonderwords  # which asks for transformers 4
	.venv-peers/bin/python -c "import lm_polygraph, minicons.scorer"
	.venv-peers/bin/pytest tests/integrations/test_peers.py

test-families: $(VENV)/.dev  ## A tiny model of every causal type in transformers
	$(BIN)/python -m tests.families $(ARGS)

# Against a real vLLM and a real llama.cpp. PYUQFAST_RECORD=1 renews what the other tests replay.
test-servers: $(VENV)/.dev build/servers/mmproj.gguf
	PYUQFAST_SERVERS=build/servers $(BIN)/pytest $(addprefix tests/engine/remote/test_real_,servers.py images.py) $(ARGS)

# Tool calls under the real chat templates that llama.cpp keeps.
test-templates: $(VENV)/.dev | $(LLAMA_CPP)
	PYUQFAST_TEMPLATES=$(LLAMA_CPP)/models/templates $(BIN)/pytest tests/kinds/fields/test_calls.py $(ARGS)

# Our GGUF tokenizers against llama.cpp's vocabulary files and their expected tokens.
test-vocabularies: $(VENV)/.dev build/servers/llama.cpp/bin/llama-tokenize
	PYUQFAST_LLAMA_CPP=$(LLAMA_CPP) $(BIN)/pytest tests/engine/models/test_vocabularies.py $(ARGS)

# Every family's tokens and log-probabilities, against llama.cpp's on the same file.
test-llama-cpp: $(VENV)/.dev build/servers/llama.cpp/bin/llama-tokenize
	PYUQFAST_SERVERS=build/servers $(BIN)/pytest tests/engine/models/test_llama_cpp.py $(ARGS)

$(LLAMA_CPP): | $(VENV)/.dev
	.ci/llama_cpp fetch build/servers/llama.cpp $(BIN)/python

build/servers/llama.cpp/bin/llama-tokenize: | $(VENV)/.dev
	.ci/llama_cpp build build/servers/llama.cpp $(BIN)/python

build/servers/model.gguf: | $(VENV)/.dev
	.ci/servers install build/servers $(BIN)/python

build/servers/mmproj.gguf: | build/servers/model.gguf
	.ci/servers install-seeing build/servers $(BIN)/python

clean:
	rm -rf $(VENV) .venv-peers build dist

# torch comes first, so that nothing else picks its version.
$(VENV)/.torch: constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt torch
	touch $@

$(VENV)/.built: $(VENV)/.torch $(NATIVE)
	$(BIN)/pip install -q -c constraints.txt -e . -Cbuild-dir=build/editable
	touch $@

$(VENV)/.dev: $(VENV)/.torch $(NATIVE)
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]" -Cbuild-dir=build/editable
	touch $@ $(VENV)/.built
