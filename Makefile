# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
# The folder of public data sets, for `builtin`, `reader` and `test-slow`: see docs/evaluation.md.
DATA ?= data

.PHONY: bench bench-gpu demo test test-slow lint install builtin reader clean

demo: $(READY)
	$(BIN)/statecache demo

test: $(READY) .venv/triton
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

test-slow: $(READY)
	$(BIN)/pip install --quiet sentence-transformers
	DATA=$(DATA) $(BIN)/pytest -m slow
	scripts/try-install.sh git

bench: $(READY)
	$(BIN)/python scripts/bench $(OPTIONS)

bench-gpu: $(READY) .venv/triton
	$(BIN)/python scripts/bench_gpu.py

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

install: $(READY)

# A step allocates the same large tensors again and again, which glibc would give back each time.
builtin reader: export MALLOC_MMAP_MAX_ = 0
builtin reader: export MALLOC_TRIM_THRESHOLD_ = 8000000000
builtin: $(READY)
	$(BIN)/statecache train configs/builtin.toml --data $(DATA) -o runs/builtin --threads 2
	$(BIN)/statecache train configs/train/weighers.toml --data $(DATA) -o runs/weighed \
		--model runs/builtin --set steps=20
	$(BIN)/statecache encode $(DATA)/squad/train.jsonl.gz --text-field context --store runs/text \
		--model runs/weighed --embedder none --codec int8 --max-state-size 0 --rebuild
	$(BIN)/statecache calibrate --store runs/text -o runs/weighed/calibration.safetensors
	cd runs/weighed && cp config.json model.safetensors weigher.safetensors statecache.toml \
		calibration.safetensors tokenizer.json $(CURDIR)/src/statecache/assets/builtin

reader: $(READY)
	$(BIN)/python scripts/fetch_manuals.py $(DATA)
	$(BIN)/statecache train configs/reader/recipe.toml --data $(DATA) -o runs/reader --threads 2
	cd runs/reader && cp reader.json reader.safetensors statecache.toml \
		$(CURDIR)/src/statecache/assets/reader

clean:
	rm -rf .venv build dist

# Without a GPU, torch is pinned before anything can ask for a newer one.
.venv/created:
	$(PYTHON) -m venv .venv
	nvidia-smi >/dev/null 2>&1 || $(BIN)/pip install --quiet torch==2.13.0
	touch $@

# mamba-ssm's Triton kernels alone, which the tests interpret without a GPU. Triton is for Linux.
.venv/triton: | $(READY)
ifeq ($(shell uname),Linux)
	$(BIN)/pip install --quiet --no-compile triton einops
	MAMBA_FORCE_BUILD=TRUE MAMBA_SKIP_CUDA_BUILD=TRUE \
		$(BIN)/pip install --quiet --no-compile --no-deps --no-build-isolation mamba-ssm==2.3.2.post1
endif
	touch $@

$(READY): pyproject.toml CMakeLists.txt $(shell find src -name '*.cpp' -o -name '*.h') | .venv/created
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
