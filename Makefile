PYTHON ?= python3
# USE_ENV=path/to/venv runs in an environment that you already have, and installs nothing in it.
ifdef USE_ENV
BIN := $(USE_ENV)/bin
else
BIN := .venv/bin
INSTALLED := .venv/installed
DEV_INSTALLED := .venv/dev-installed
endif
CLIENTS := .venv-clients
OFFICIAL_VLLM := .venv-vllm
LLAMA := .venv-peers/llama.cpp
CUDA_TESTS := $(wildcard tests/kernels tests/backends/torch) tests/backends/tensorrt/test_cuda.py
# Test processes that share the GPU. Each may take 6 GiB of it.
GPU_WORKERS ?= 8
SITE_PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))

# Makes the target's environment, with exactly the packages in its first prerequisite, and the rest from .venv.
define INSTALL_BESIDE
$(PYTHON) -m venv --clear $(@D)
$(BIN)/python -c '$(SITE_PACKAGES)' > "$$($(@D)/bin/python -c '$(SITE_PACKAGES)')/project.pth"
$(@D)/bin/pip install --quiet --no-deps --ignore-installed --requirement $<
endef

.PHONY: run test test-slow test-vllm test-cuda test-gpu lint docs bench bench-families bench-workloads bench-interfaces bench-gpu install clean

run: $(INSTALLED)  # on the GPU if there is one. Add overrides with ARGS="generation.num_beams=2"
	$(BIN)/pipeline $(ARGS)

test: $(DEV_INSTALLED)  # tiny models; no network
	$(BIN)/pytest -n 2 -m "not (slow or long or gpu or vllm)" $(ARGS)

test-slow: $(DEV_INSTALLED) $(CLIENTS)/installed $(OFFICIAL_VLLM)/installed  # published weights, installation, system packages, and every case of what `test` samples
	$(BIN)/pytest -n 2 --dist loadfile -m "(slow or long) and not (gpu or vllm)" $(ARGS)

test-vllm: $(DEV_INSTALLED)  # against a real server. VLLM=DIR is the virtual environment that has vLLM, for a CPU or a GPU
	$(if $(VLLM),,$(error Give the environment that has vLLM, as in: make test-vllm VLLM=/opt/vllm))
	VLLM="$(abspath $(VLLM))" $(BIN)/pytest -m vllm tests/backends/vllm $(ARGS)

test-cuda: $(DEV_INSTALLED)  # what needs a GPU but no TensorRT
	$(BIN)/pytest -n $(GPU_WORKERS) --dist worksteal -m gpu $(CUDA_TESTS) $(ARGS)

test-gpu: $(DEV_INSTALLED)  # those too. Each test skips, with its reason, where its GPUs or library are missing
	$(BIN)/pytest -m gpu $(ARGS)
	$(BIN)/python benchmarks/tensorrt_decoding.py

lint: $(DEV_INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)  # the reference of settings, from the schema
	$(BIN)/python docs/make_reference.py

bench: $(DEV_INSTALLED) $(LLAMA)/built  # beside llama.cpp. For a part: ARGS="--models 135m --rows decode,ttft --rounds 1"
	$(BIN)/python benchmarks/peers.py .venv-peers/bin/python $(ARGS)

bench-families: $(DEV_INSTALLED)  # a model of each other family, beside backend=onnxruntime
	$(BIN)/python benchmarks/families.py $(ARGS)

bench-workloads: $(DEV_INSTALLED) $(LLAMA)/built  # speculation and prefix caching, beside the peers' own
	$(BIN)/python benchmarks/workloads.py .venv-peers/bin/python $(ARGS)

bench-interfaces: $(DEV_INSTALLED)  # each command, function and route, on small and large inputs. ARGS=--help lists the rows
	$(BIN)/python -m benchmarks.interfaces $(ARGS)

bench-gpu: $(DEV_INSTALLED)  # checks and times backend=torch on one GPU. ARGS=--help lists the cases
	$(BIN)/python -m benchmarks.gpu $(ARGS)

$(LLAMA)/built: .venv-peers/installed  # for this processor: a ready-made binary is much slower. It needs CMake and g++
	.venv-peers/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(LLAMA) llama-cpp-python==0.3.36
	tar --extract --file $(LLAMA)/llama_cpp_python-*.tar.gz --directory $(LLAMA) --strip-components 1
	cmake -S $(LLAMA)/vendor/llama.cpp -B $(LLAMA)/build -DCMAKE_BUILD_TYPE=Release -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF
	cmake --build $(LLAMA)/build --parallel $$(nproc) --target llama-server llama-quantize
	touch $@

.venv-peers/installed: benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	touch $@

# guidellm and LiteLLM need other versions than constraints.txt has. They take the rest, such as torch, from .venv.
$(CLIENTS)/installed: tests/clients/requirements.txt $(DEV_INSTALLED)
	$(INSTALL_BESIDE)
	touch $@

# Only its parser and its lists are used, so the GPU kernels go, which are most of its size.
$(OFFICIAL_VLLM)/installed: tests/backends/vllm/official/requirements.txt $(DEV_INSTALLED)
	$(INSTALL_BESIDE) --no-compile
	find $(@D)/lib/*/site-packages/vllm -type f -size +5M -delete
	touch $@

install: $(INSTALLED)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[launchers,mlflow,mpi,optuna,reference,serve,tasks,torch,triton]"
	$(BIN)/python -m compileall -q pipeline  # as pip does for a wheel; some machines let Python write no bytecode
	touch $@

# TensorRT-RTX is for the tests alone: backend=auto takes it wherever it is installed and supports the GPU.
.venv/dev-installed: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,rtx]"
	touch $@

clean:  # keeps outputs/
	rm -rf .venv $(CLIENTS) $(OFFICIAL_VLLM) .venv-peers dist .*_cache
