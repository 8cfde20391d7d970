# Each target does its own set-up in .venv, and needs only GCC 12 or later and Python 3.11 or later.
#   make demo         trains a small sparse Transformer; ARGS="--text FILE" picks the text
#   make test         runs the C++ and Python tests on every kernel tier of this machine; ARGS go to pytest
#   make benchmark    times the kernels; ARGS="--help" lists the options
#   make lint         runs the formatters' checks and the linters
#   make test-sanitized   runs the C++ tests on the CPU under AddressSanitizer and UBSan; needs CMake, and no Python
# Slow checks, which docs/packaging.md describes with what else they need:
#   make test-long        runs 20 times as many property cases, and CPU tests past 2^31 elements; SEED=n picks others
#   make test-installs    installs the wheel, the sdist and the last commit, and uses each
#   make test-aarch64     builds the CPU code for aarch64 and runs its C++ tests under qemu
# The variable CMAKE_ARGS passes options to CMake.

PYTHON ?= python3
BUILD := build/dev
BIN := $(CURDIR)/.venv/bin
PIP := "$(BIN)/python" -m pip --disable-pip-version-check
export PATH := $(BIN):$(PATH)

# Prints the requirements that a Python expression picks from pyproject.toml, there named `p`.
requirements = "$(BIN)/python" -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb')); print(*$(1), sep='\n')"
# Without isolation the paths of the build tools stay the same, which keeps rebuilds incremental.
INSTALL := $(PIP) install --verbose --no-build-isolation --no-deps --editable . --config-settings build-dir=$(BUILD)
SOURCES = git ls-files -z --cached --others --exclude-standard

.PHONY: demo test benchmark lint test-long test-installs test-aarch64 install install-with-tests

demo: install
	"$(BIN)/python" examples/train_lm.py $(ARGS)

test: install-with-tests
	"$(BIN)/ctest" --test-dir $(BUILD) --output-on-failure --no-tests=error
	"$(BIN)/python" -m pytest $(ARGS)

benchmark: install
	"$(BIN)/python" -m benchmarks $(ARGS)

lint: .venv/lint.txt install-with-tests
	$(SOURCES) '*.h' '*.cpp' '*.cuh' '*.cu' | xargs -0 "$(BIN)/clang-format" --dry-run --Werror
	"$(BIN)/ruff" format --check
	"$(BIN)/ruff" check
	"$(BIN)/python" .ci/layers
	nice -n 19 "$(BIN)/mypy"
	nice -n 19 .ci/clang-tidy $(BUILD)

# Two processes, as the second needs all the memory.
test-long: install
	PROPERTY_EFFORT=20 PROPERTY_SEED=$(or $(SEED),1) "$(BIN)/python" -m pytest tests/python/properties $(ARGS)
	LARGE_CPU_TESTS=1 "$(BIN)/python" -m pytest tests/python/test_limits.py $(ARGS)

test-installs:
	$(PYTHON) tests/installs.py $(ARGS)

# Builds the CPU code in the folder $(1) with the options $(2), and runs its C++ tests.
define test-cpp
	cmake -S . -B $(1) $(2) $(CMAKE_ARGS) -DBRICKWORK_CUDA=OFF
	cmake --build $(1) --parallel $(or $(CMAKE_BUILD_PARALLEL_LEVEL),$(shell nproc))
	ctest --test-dir $(1) --output-on-failure --no-tests=error
endef

.PHONY: test-sanitized
test-sanitized:
	$(call test-cpp,build/sanitized,-DBRICKWORK_SANITIZE=ON)

test-aarch64:
	$(call test-cpp,build/aarch64,--toolchain cmake/aarch64-linux-gnu.cmake -DBRICKWORK_WERROR=ON)

install: .venv/requirements.txt
	$(INSTALL)

install-with-tests: .venv/requirements.txt
	$(INSTALL) --config-settings cmake.define.BRICKWORK_TESTS=ON --config-settings build.targets=all

.venv/pyvenv.cfg:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'Python 3.11 or later is needed: set PYTHON')"
	$(PYTHON) -m venv .venv

.venv/requirements.txt: pyproject.toml | .venv/pyvenv.cfg
	$(call requirements,p['build-system']['requires'] + p['project']['dependencies'] + p['dependency-groups']['dev']) > $@
	$(PIP) install --requirement $@

.venv/lint.txt: pyproject.toml | .venv/pyvenv.cfg
	$(call requirements,p['dependency-groups']['lint']) > $@
	$(PIP) install --requirement $@

.DELETE_ON_ERROR:
