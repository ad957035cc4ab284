PYTHON ?= python3

.PHONY: demo test conformance bench clean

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
	.venv/bin/pytest -q $(ARGS)

conformance: .venv/test.ready
	.venv/bin/python -m conformance $(ARGS)

# Settings that pin OpenBLAS to an older CPU would slow NumPy, and flatter the ratios.
bench: .venv/bench.ready
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE .venv/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .venv-demo
