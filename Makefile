PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
STUBS_OUT ?= .

# Tests start hundreds of processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

# The tests mostly wait, so more run at once than there are cores.
JOBS ?= 6
SEEDS ?= 0:100000

.PHONY: demo quick test soak bench lint stubs lock

demo: $(READY)
	$(BIN)/python examples/demo.py

# The crowd test is left out, since SHEEPGROUP_SEEDS makes it simulate 1,000 nodes.
quick: lint
	$(BIN)/pytest -q -n 2 --dist worksteal tests/unit
	SHEEPGROUP_SEEDS=0:200 $(BIN)/pytest -q -n 2 --dist worksteal tests/simulation -m soak \
		--ignore tests/simulation/test_group_crowd.py

test: $(READY)
	$(BIN)/pytest -n $(JOBS) --dist worksteal $(ARGS)

soak: $(READY)
	SHEEPGROUP_SEEDS=$(SEEDS) $(BIN)/pytest tests/simulation -m soak --timeout=0 -n auto $(ARGS)

bench: $(READY)
	$(BIN)/python -m bench $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: $(READY)
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m grpc_tools.protoc -Isheepgroup/rpc=proto \
		--python_out=$(STUBS_OUT) --grpc_python_out=$(STUBS_OUT) \
		--mypy_out=quiet:$(STUBS_OUT) --mypy_grpc_out=quiet:$(STUBS_OUT) \
		$(patsubst proto/%,sheepgroup/rpc/%,$(wildcard proto/*.proto))

lock:
	uv pip compile --quiet --universal --upgrade --python-version 3.15 --extra dev --no-header --no-annotate \
		pyproject.toml -o requirements.lock

$(READY): requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
