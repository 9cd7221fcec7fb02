# The front door. CMake and pyproject.toml do the work.
#
#   make run      set up .venv, build, and run `gemmsmith bench $(ARGS)`
#   make test     run the C++ tests and pytest, with the GPU tests where there is a GPU
#   make test-gpu run the GPU tests on each backend, and fail if there is no GPU
#   make test-servers  run vLLM's and SGLang's own layers through the plug-ins and the drop-in
#   make simulate run the GPU kernels on the CPU, in a simulator. ARGS=--wide runs every plan
#   make lint     clang-format, clang-tidy, ruff and mypy
#   make format   rewrite the sources in the project's style
#   make release  run the GPU tests, then build the wheel and the source distribution into dist/ and check them

PYTHON ?= python3
SANITIZE ?= OFF
ARGS ?=

# nproc obeys OMP_NUM_THREADS, which is often 1.
CORES := $(shell OMP_NUM_THREADS= nproc)
VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH)
export VIRTUAL_ENV := $(VENV)

BUILD_NEEDS := $(shell sed -n 's/^requires = \[\(.*\)\]/\1/p' pyproject.toml | sed 's/", /" /g')
# Each version of these formats or warns a little differently.
CLANG_TOOLS := clang-format==14.0.6 clang-tidy==22.1.8
# The oracles use Gluon, whose interface changes from one version to the next.
TRITON := 'triton==3.9.*'
TOOLKIT := $(VENV)/toolkit/nvidia/cu13
# One optimised build serves the editable install, the wheel and the C library.
IN_PLACE := --quiet --no-deps --no-build-isolation --config-settings=build-dir=build/python \
	--config-settings=cmake.define.GEMMSMITH_C_WITH_PYTHON=ON
GPU_TESTS = .venv/bin/python -m pytest -m gpu --require-gpu $(ARGS)
SIMULATE = PYTHONPATH=.venv/triton TRITON_CACHE_DIR=build/simulator/triton OMP_NUM_THREADS=1 \
	.venv/bin/python -m pytest -q $(ARGS)
NATIVE_SOURCES := CMakeLists.txt $(shell find cmake include kernels src)
CPP_FILES = $(shell find bench examples include kernels src tests tools -name build -prune -o -type f \
	\( -name '*.c' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' -o -name '*.h' -o -name '*.hpp' \) -print)

.PHONY: run test test-cpp test-python test-gpu test-servers servers simulate simulate-kernels simulate-rest triton configure-simulator build-simulator lint format release tools packages install linters toolkit configure-tests build-tests wheel clean

run: install
	.venv/bin/gemmsmith bench $(ARGS)

test: test-cpp test-python

test-cpp: build-tests
	GEMMSMITH_NVRTC=$(TOOLKIT)/lib .venv/bin/ctest --test-dir build/tests --parallel $(CORES) --output-on-failure --no-tests=error

# The GPU's own backend first. The portable one can then be held to the instructions of each older generation.
test-gpu: install
	GEMMSMITH_BACKEND= $(GPU_TESTS)
	GEMMSMITH_BACKEND=portable-sm80 GEMMSMITH_SHARED_MEMORY_KB=99 $(GPU_TESTS)
	GEMMSMITH_BACKEND=portable-sm89 $(GPU_TESTS)

test-python: install
	.venv/bin/python -m pytest $(ARGS)

# A server looks for `deep_gemm` only once, so each file has its own process.
test-servers: install servers
	set -e; for server in vllm sglang; do for file in tests/servers/test_$${server}_*.py; do \
		PYTHONPATH=.venv/servers/$$server .venv/bin/python -m pytest $$file $(ARGS); done; done

# The simulator has one thread, so two processes share the tests.
simulate: install triton build-simulator
	$(MAKE) --no-print-directory --jobs=2 --output-sync simulate-kernels simulate-rest

simulate-kernels:
	$(SIMULATE) tests/simulator/test_kernels.py

simulate-rest:
	$(SIMULATE) tests/simulator --ignore tests/simulator/test_kernels.py

lint: linters toolkit install configure-tests configure-simulator
	.venv/bin/clang-format --dry-run --Werror $(CPP_FILES)
	.venv/bin/ruff format --check .
	.venv/bin/ruff check .
	.venv/bin/mypy
	.venv/bin/python tools/tidy.py build/tests build/python build/simulator --toolkit $(TOOLKIT)

format: linters
	.venv/bin/clang-format -i $(CPP_FILES)
	.venv/bin/ruff check --select I --fix .
	.venv/bin/ruff format .

wheel: install
	rm -rf build/wheel
	.venv/bin/python -m pip wheel $(IN_PLACE) --wheel-dir build/wheel .

release: tools
	$(MAKE) test-gpu ARGS=
	.venv/bin/python tools/release.py $(ARGS)

clean:
	rm -rf build python/gemmsmith/*.so .venv/gemmsmith.done

tools: .venv/tools.done
packages: .venv/packages.done
install: .venv/gemmsmith.done
linters: .venv/linters.done
toolkit: .venv/toolkit.done
triton: .venv/triton.done
servers: .venv/servers/vllm.done .venv/servers/sglang.done

configure-tests: .venv/toolkit.done
	.venv/bin/cmake -S . -B build/tests -G Ninja --log-level=WARNING -DGEMMSMITH_TESTS=ON \
		-DGEMMSMITH_SANITIZE=$(SANITIZE) -DGEMMSMITH_PRECOMPILE=ON -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE=-O1 \
		-DGEMMSMITH_CUDA_HEADERS="$(TOOLKIT)/include" -DCMAKE_PROJECT_gemmsmith_INCLUDE="$(CURDIR)/tools/googletest.cmake"

build-tests: configure-tests
	.venv/bin/cmake --build build/tests --parallel $(CORES)

configure-simulator: .venv/tools.done
	.venv/bin/cmake -S tests/simulator -B build/simulator -G Ninja --log-level=WARNING

build-simulator: configure-simulator
	.venv/bin/cmake --build build/simulator --parallel $(CORES)

.venv/tools.done:
	@command -v $(CXX) >/dev/null || { echo "No C++ compiler. On Debian or Ubuntu: apt install g++" >&2; exit 1; }
	$(PYTHON) -m venv .venv || { echo "Python 3.10 or later is needed. On Debian: apt install python3-venv" >&2; exit 1; }
	.venv/bin/python -m pip install --quiet uv 'cmake>=3.24' ninja
	@touch $@

# uv is several times faster, but only pip knows of a mirror or a proxy that is set up for pip.
.venv/packages.done: .venv/tools.done pyproject.toml
	.venv/bin/uv pip install --quiet -r pyproject.toml --extra test --extra examples $(BUILD_NEEDS) \
		|| .venv/bin/python -m pip install --editable '.[test,examples]' $(BUILD_NEEDS)
	@touch $@

.venv/linters.done: .venv/tools.done Makefile
	.venv/bin/python -m pip install --quiet mypy ruff $(CLANG_TOOLS)
	@touch $@

# Only for the C++ tests and for checking CUDA code: the library itself needs no toolkit.
.venv/toolkit.done: .venv/tools.done Makefile
	.venv/bin/python -m pip install --quiet --no-compile --no-warn-conflicts --upgrade --target .venv/toolkit \
		'cuda-toolkit[nvcc,nvvm,crt,cudart,cccl,curand,nvrtc,cublas]==13.0.*'
	@touch $@

.venv/triton.done: .venv/packages.done Makefile
	rm -rf .venv/triton
	.venv/bin/uv pip install --quiet --no-deps --target .venv/triton $(TRITON) \
		|| .venv/bin/python -m pip install --quiet --no-deps --no-compile --target .venv/triton $(TRITON)
	@touch $@

.venv/servers/%.done: tests/servers/%.txt .venv/tools.done
	rm -rf .venv/servers/$*
	.venv/bin/python -m pip install --quiet --no-deps --no-compile --no-warn-conflicts --target .venv/servers/$* -r $<
	@touch $@

.venv/gemmsmith.done: .venv/packages.done $(NATIVE_SOURCES)
	CMAKE_BUILD_PARALLEL_LEVEL=$(CORES) .venv/bin/python -m pip install $(IN_PLACE) --editable .
	@touch $@
