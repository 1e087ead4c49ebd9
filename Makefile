PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
LOWEST := .venv/lowest

.PHONY: demo hf test test-all test-lowest lint lock docs bench

demo: $(READY)
	$(BIN)/dkt demo

# The hf extra, which the tests of networks need. On Linux, torch from PyPI takes 5 GB.
hf: $(READY)
	$(BIN)/pip install --quiet --no-compile --constraint requirements.lock torch==2.14.1 \
		torchvision==0.29.1 transformers==5.27.1 huggingface-hub==2.8.0 timm==1.0.32 \
		sentencepiece==0.2.3

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-all: $(READY)
	$(BIN)/pytest -m ""

# Every floor of pyproject.toml at once, extras too. TESTS holds arguments for pytest.
test-lowest: $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct --no-deps \
		--all-extras pyproject.toml > $(LOWEST)/floors.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) -r $(LOWEST)/floors.txt --group dev -e .
	$(LOWEST)/bin/pytest $(TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: hf
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target .venv/peers --no-deps \
		dask-glm==0.4.0 dask-ml==2025.1.0 faiss-cpu==1.16.1 multipledispatch==1.0.0 \
		pyarrow==27.0.0 sparse==0.19.3
	for topic in features svm svm_fast networks small_jobs detection; do \
		PYTHONPATH=.venv/peers $(BIN)/python -m benchmarks.$$topic || exit; \
	done

docs: $(READY)
	$(BIN)/python -m typer dkt.cli.app utils docs --name dkt --title "Command reference" > docs/commands.md

lock: $(READY)
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml --group dev --output-file requirements.lock

$(READY): pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==0.13.15
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --no-deps -r requirements.lock -e .
	touch $@
