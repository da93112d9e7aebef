STACK ?= classic
ENV := .envs/$(STACK)
BOOTSTRAP := .envs/bootstrap
TOOLBOXES := $(CURDIR)/.envs/toolboxes
PYTHON ?= python3
MARKS ?= not slow
# Packages in ~/.local would shadow the pinned ones.
export PYTHONNOUSERSITE := 1
# A CPU build is made anew once there is a driver, or CONDA_OVERRIDE_CUDA stands for one.
DRIVER = $(if $(filter undefined,$(origin CONDA_OVERRIDE_CUDA)),$(shell nvidia-smi -L 2>/dev/null | grep ^GPU),$(CONDA_OVERRIDE_CUDA))
LACKS_CUDA := $(and $(wildcard $(ENV)/conda-meta/pytorch-*-cpu*),$(DRIVER),anew)

.PHONY: help env demo test test-slow test-stack test-simulated gpu-check lint format bench bench-step bench-faults simulator anew

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-15s %s\n", $$1, $$2}' Makefile

env: $(ENV)/.ready ## Build the stack into .envs/ (STACK=classic, modern, or lite from pip alone)

demo: env ## Train on two ranks through three faults, map a scene, and write the report
	$(ENV)/bin/mmext demo

test: env ## Run all but the slow tests (MARKS= adds them; ARGS='-k cache' goes to pytest)
	@# Under PYTHONDONTWRITEBYTECODE, each of the tests' many processes would compile mmext anew.
	@$(ENV)/bin/python -m compileall -q mmext tests
	$(ENV)/bin/python -m pytest -n 2 --dist worksteal -m '$(MARKS)' $(ARGS)

test-slow: ## Run the rest: real launchers, restarts and large models
	$(MAKE) test MARKS=slow

test-stack: ## Run what depends on the stack; tests/conftest.py picks it
	$(MAKE) test MARKS= ARGS="--stack-only $(ARGS)"

test-simulated: simulator ## Run the GPU tests on two simulated GPUs, with the lite stack's mm* packages
	PYTHONPATH=$(CURDIR)/.envs/lite/pure RUNS=1 tests/simulated_gpu/run $(MAKE) gpu-check ARGS="-n 2 $(ARGS)"

simulator:
	$(MAKE) env STACK=modern
	$(MAKE) env STACK=lite
	@rm -rf .envs/lite/pure && mkdir .envs/lite/pure
	@ln -rst .envs/lite/pure .envs/lite/lib/python3.*/site-packages/mm[cds]* .envs/lite/lib/python3.*/site-packages/mmengine*

gpu-check: ## Run what the docs claim of a GPU, and time three detectors (PYTHON= picks the environment)
	@bash -c '. tools/python.sh && MMEXT_TEST_GPU=1 "$$PYTHON" -m pytest tests/gpu "$$@"' - $(ARGS)
	@bash -c '. tools/python.sh && "$$PYTHON" -m benchmarks.step gpu'

lint: env ## Check style and types
	$(ENV)/bin/ruff check .
	$(ENV)/bin/ruff format --check .
	$(ENV)/bin/mypy mmext

format: env ## Apply the style
	$(ENV)/bin/ruff format .
	$(ENV)/bin/ruff check --fix .

bench: .envs/bench/.ready ## Run a benchmark (NAME=samplers; ARGS names its parts)
	.envs/bench/bin/python -m benchmarks.$(NAME) $(ARGS)

bench-step: simulator ## Count a step's launches and waits on a simulated GPU, and time its host
	PYTHONPATH=$(CURDIR)/.envs/lite/pure tests/simulated_gpu/run python -m benchmarks.step counts host
	OMP_NUM_THREADS=1 .envs/modern/bin/python -m benchmarks.step host

bench-faults: simulator .envs/toolboxes/.ready ## Take 15 real configs through every fault, on the CPU and simulated GPUs
	OMP_NUM_THREADS=1 PYTHONPATH=$(TOOLBOXES) .envs/modern/bin/python -m benchmarks.faults zoo
	PYTHONPATH=$(CURDIR)/.envs/lite/pure:$(TOOLBOXES) tests/simulated_gpu/run python -m benchmarks.faults zoo

.envs/toolboxes/.ready: envs/toolboxes.txt | simulator
	.envs/modern/bin/python -m pip install --quiet --no-deps --upgrade --target $(TOOLBOXES) -r $<
	rm -rf $(TOOLBOXES)/tests  # model-index ships a package of that name.
	touch $@

# The modern stack, and torchgeo, async-geotiff and SAHI as peers.
.envs/bench/.ready:
	$(MAKE) env STACK=modern
	.envs/modern/bin/python -m venv --system-site-packages .envs/bench
	.envs/bench/bin/pip install --quiet torchgeo==0.8.1 async-geotiff==0.5.1 obstore==0.12.1 torch==2.10.0 requests
	@# Its own list asks for a second OpenCV.
	.envs/bench/bin/pip install --quiet --no-deps sahi==0.12.8 click fire termcolor
	touch $@

.envs/lite/.ready: envs/lite.txt setup.cfg
	rm -rf .envs/lite
	$(PYTHON) -m venv .envs/lite
	.envs/lite/bin/pip install --quiet --editable '.[lite,raster,seg]' -r envs/lite.txt
	rm -rf .envs/lite/lib/python3.*/site-packages/tests  # mmseg ships a package of that name.
	touch $@

$(BOOTSTRAP)/.ready:
	$(PYTHON) -m pip install --quiet --upgrade --target $(BOOTSTRAP) py-rattler==0.30.0 'pyyaml==6.*'
	touch $@

.envs/%/.ready: envs/%.yml $(wildcard envs/$(STACK)*) tools/build_env.py $(LACKS_CUDA) | $(BOOTSTRAP)/.ready
	PYTHONPATH=$(BOOTSTRAP) $(PYTHON) tools/build_env.py envs/$(STACK).yml $(ENV)
ifeq ($(STACK),modern)
	$(ENV)/bin/python -m pip uninstall --quiet --yes mmengine mmengine-lite
	$(ENV)/bin/python -m pip install --quiet --no-deps -r envs/modern-pip.txt
endif
	$(ENV)/bin/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	rm -rf $(ENV)/lib/python3.??/site-packages/tests  # mmseg ships a package of that name.
	@# Halves the import time of every rank. Some packages ship files that are not meant to compile.
	@$(ENV)/bin/python -m compileall -qq -j0 $(ENV)/lib/python3.??/site-packages 2>/dev/null || true
	touch $@
