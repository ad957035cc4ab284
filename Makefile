PYTHON ?= python3
PYTHONS ?= python3.11 python3.12 python3.13

.PHONY: demo test test-gpu fuzz stress wheel test-install conformance bench bench-gpu clean

# The demo has an environment of its own, so that it never installs PyTorch.
.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet -e '.[examples]'
	touch $@

.venv/%.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet -e '.[$*]'
	touch $@

demo: .venv-demo/ready
	@.venv-demo/bin/python examples/digits.py $(ARGS)

test: .venv/test.ready
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

fuzz: .venv/test.ready
	.venv/bin/python -m fuzz $(ARGS)

# The tests of size and endurance, at the full sizes that `make test` scales down.
stress: .venv/test.ready
	.venv/bin/pytest -q --full-size tests/test_scale.py $(ARGS)

wheel: .venv/test.ready
	.venv/bin/pip wheel --quiet --no-deps --wheel-dir dist .

# Installs the wheel, and then the last commit, into a fresh environment of each of PYTHONS.
test-install: wheel
	.ci/install $(PYTHONS)

conformance: .venv/test.ready
	.venv/bin/python -m conformance $(ARGS)

# Settings that pin OpenBLAS to an older CPU would slow NumPy, and flatter the ratios.
bench: .venv/bench.ready
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE .venv/bin/python -m benchmarks $(ARGS)

# These two need an NVIDIA GPU, and a build of PyTorch that can use it.
test-gpu: .venv/test.ready
	EINLOOM_TEST_GPU=1 .venv/bin/pytest -q tests/test_cuda*.py
	.venv/bin/python -m conformance --device cuda $(ARGS)

bench-gpu: .venv/bench.ready
	.venv/bin/python -m benchmarks --device cuda $(ARGS)

clean:
	rm -rf .venv .venv-demo dist
