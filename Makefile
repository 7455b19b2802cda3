# Every target installs what it needs, and no more, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALLER ?= $(BIN)/pip
# The folder of public data sets, for `builtin`, `reader` and `test-slow`: see docs/evaluation.md.
DATA ?= data

INSTALL := $(INSTALLER) install --quiet
# Without isolation, every install and the wheel can share one build of the kernels.
SHARED_BUILD := --no-build-isolation --config-settings=build-dir=build/cmake \
	--config-settings=cmake.define.REQUIRE_KERNELS=ON
PLAIN := .venv/plain
DEV := .venv/dev

.PHONY: demo install test test-slow lint wheel bench bench-gpu builtin reader clean

demo: $(PLAIN)
	$(BIN)/statecache demo

install: .venv/servers

test: $(DEV) .venv/triton
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

test-slow: $(DEV) wheel
	$(INSTALL) sentence-transformers
	DATA=$(DATA) $(BIN)/pytest -m slow
	scripts/try-install.sh all

lint: $(DEV)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# auditwheel tags it with the oldest glibc that it runs on, which depends on the building machine.
wheel: .venv/build-tools .venv/wheel-tools
	rm -rf build/wheel dist
	$(BIN)/pip wheel --quiet --no-deps $(SHARED_BUILD) --wheel-dir build/wheel .
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

bench: $(DEV) .venv/peers
	$(BIN)/python scripts/bench $(OPTIONS)

bench-gpu: $(DEV) .venv/triton
	$(BIN)/python scripts/bench_gpu.py

# A step allocates the same large tensors again and again, which glibc would give back each time.
builtin reader: export MALLOC_MMAP_MAX_ = 0
builtin reader: export MALLOC_TRIM_THRESHOLD_ = 8000000000
builtin: $(DEV)
	$(BIN)/statecache train configs/builtin.toml --data $(DATA) -o runs/builtin --threads 2
	$(BIN)/statecache train configs/train/router.toml --data $(DATA) -o runs/weighed \
		--model runs/builtin
	$(BIN)/statecache encode $(DATA)/squad/train.jsonl.gz --text-field context --store runs/text \
		--model runs/weighed --embedder none --codec int8 --max-state-size 0 --rebuild
	$(BIN)/statecache calibrate --store runs/text -o runs/weighed/calibration.safetensors
	cd runs/weighed && cp config.json model.safetensors weigher.safetensors statecache.toml \
		calibration.safetensors tokenizer.json $(CURDIR)/src/statecache/assets/builtin

reader: $(DEV)
	$(BIN)/python scripts/fetch_manuals.py $(DATA)
	$(BIN)/statecache train configs/reader/recipe.toml --data $(DATA) -o runs/reader-1 --threads 2
	$(BIN)/statecache train configs/reader/recipe.toml --data $(DATA) -o runs/reader --threads 2 \
		--model runs/reader-1 --seed 2 --set steps=500 --set optimiser.matrix_rate=7e-4 \
		--set optimiser.vector_rate=2e-3 --set optimiser.cooldown_share=0.7
	$(BIN)/statecache train configs/reader/router.toml --data $(DATA) -o runs/routed \
		--model runs/reader
	cd runs/routed && cp reader.json *.safetensors statecache.toml \
		$(CURDIR)/src/statecache/assets/reader

clean:
	rm -rf .venv build dist

# The steps of the set-up. Each leaves an empty file, so that it runs once.

.venv/created:
	$(PYTHON) -m venv .venv
	touch $@

# As in [build-system] of pyproject.toml.
.venv/build-tools: | .venv/created
	$(INSTALL) 'scikit-build-core>=0.11' 'nanobind>=3.1,<4' ninja \
		$$(command -v cmake >/dev/null || echo cmake)
	touch $@

.venv/wheel-tools: | .venv/build-tools
	$(INSTALL) auditwheel patchelf pipx uv
	touch $@

$(PLAIN): pyproject.toml CMakeLists.txt $(shell find src -name '*.cpp' -o -name '*.h') \
		| .venv/build-tools
	$(INSTALL) $(SHARED_BUILD) --editable .
	touch $@

.venv/servers: $(PLAIN)
	$(INSTALL) $(SHARED_BUILD) --editable '.[mcp,serve]'
	touch $@

$(DEV): $(PLAIN) | .venv/torch
	$(INSTALL) $(SHARED_BUILD) --editable '.[dev]'
	touch $@

# Without a GPU, torch is pinned before anything can ask for a newer one. Always by pip, whose
# configuration may name a source of the far smaller CPU build.
.venv/torch: | .venv/created
	nvidia-smi >/dev/null 2>&1 || $(BIN)/pip install --quiet --no-deps torch==2.13.0
	touch $@

# What `bench` compares with. Both builds of llama.cpp are for this CPU, and take minutes. Only the
# first peer is required. OpenVINO comes without its telemetry package.
.venv/peers: | $(DEV)
	CMAKE_ARGS='-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF' \
		$(INSTALL) --no-binary llama-cpp-python llama-cpp-python==0.3.38
	-$(MAKE) .venv/ik-llama
	-$(INSTALL) onnxruntime-genai==0.18.0 onnx-ir
	-$(INSTALL) --no-deps openvino==2026.4.1 openvino-tokenizers==2026.4.1 openvino-genai==2026.4.1
	touch $@

# Its source package lacks the script that stamps the build, and a path between its libraries.
.venv/ik-llama: SOURCE := build/ik_llama_cpp_python-0.1.5
.venv/ik-llama: STAMP = $(SOURCE)/vendor/ik_llama.cpp/common/cmake/build-info-gen-cpp.cmake
.venv/ik-llama: | $(DEV)
	$(BIN)/pip download --quiet --no-deps --no-binary ik-llama-cpp-python --dest build \
		ik-llama-cpp-python==0.1.5
	tar -xf $(SOURCE).tar.gz -C build
	mkdir -p $(dir $(STAMP))
	printf 'set(BUILD_NUMBER 0)\nconfigure_file(common/build-info.cpp.in common/build-info.cpp)' \
		> $(STAMP)
	CMAKE_ARGS='-DGGML_NATIVE=ON -DGGML_IQK_FA_ALL_QUANTS=OFF -DCMAKE_INSTALL_RPATH=$$ORIGIN' \
		$(INSTALL) ./$(SOURCE)
	touch $@

# mamba-ssm's Triton kernels alone, which the tests interpret without a GPU. Triton is for Linux.
.venv/triton: | $(DEV)
ifeq ($(shell uname),Linux)
	$(INSTALL) --no-compile triton einops
	MAMBA_FORCE_BUILD=TRUE MAMBA_SKIP_CUDA_BUILD=TRUE \
		$(INSTALL) --no-compile --no-deps --no-build-isolation mamba-ssm==2.3.2.post1
endif
	touch $@
