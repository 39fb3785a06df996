PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest --numprocesses=4 --dist=worksteal
# A version of torch, and either that of conda-forge's Python, or `pypi` for PyPI's torch under $(PYTHON).
OLDEST := 2.6.0-3.11
RELEASES := $(OLDEST) 2.7.1-3.12 2.8.0-3.12 2.9.1-3.13 2.10.0-3.14 2.11.0-pypi 2.12.1-3.11 2.13.0-3.12 \
	2.14.1-3.13 2.15.0-pypi 2.16.0-pypi
# Or each of the tests' many processes would compile our source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-slow test-all test-gpu test-kubernetes test-releases test-oldest soak lint bench

demo: $(VENV)/.run
	@$(BIN)/reconvene run --nproc-per-node=4 --max-restarts=3 --log-dir=$(BUILD)/demo \
		examples/elastic_lm.py --kill-at=100 $(if $(TEXT),--text "$(TEXT)")
	@$(BIN)/reconvene report $(BUILD)/demo --output=$(BUILD)/demo/timeline.html
	@echo "To see the kill and the recovery, open file://$(abspath $(BUILD))/demo/timeline.html"

# Every warning is an error, such as a broken link or a page that nothing leads to.
docs: $(VENV)/.docs
	$(BIN)/python -m sphinx --quiet --fail-on-warning --fresh-env --conf-dir=docs . $(BUILD)/docs
	cp $(BUILD)/docs/README.html $(BUILD)/docs/index.html

test: $(VENV)/.dev
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: ONLY := -m slow
test-slow test-all: $(VENV)/.dev $(VENV)/ucx/.ready $(VENV)/seaweedfs
	PATH="$(abspath $(VENV)/seaweedfs/bin):$$PATH" $(PYTEST) $(ONLY) $(ARGS)

# In the environment that has your CUDA build of torch, with reconvene and pytest's plugins. It installs nothing.
test-gpu:
	$(PYTHON) -m pytest --gpu --numprocesses=4 --dist=worksteal tests/gpu tests/recovery/test_nccl.py tests/recovery/test_leaving.py $(ARGS)
	$(PYTHON) -m benchmarks.gpu

test-kubernetes: $(VENV)/.dev $(VENV)/kubernetes
	.ci/install containerd=containerd runc=runc busybox=busybox-static iptables=iptables etcd=etcd-server \
		/usr/lib/cni/bridge=containernetworking-plugins ip=iproute2 openssl=openssl
	PATH="$(abspath $(VENV)/kubernetes/bin):$$PATH" $(BIN)/python -m pytest tests/kubernetes $(ARGS)

test-oldest: test-release-$(OLDEST)

test-releases:
	$(MAKE) --keep-going $(RELEASES:%=test-release-%)

# Only the files with marked tests, as the others need packages that these environments lack.
test-release-%: $(VENV)/releases/%/.ready
	$(<D)/bin/python -m pytest --numprocesses=4 --dist=worksteal -m releases \
		$$(grep -rl --include='test_*.py' mark.releases tests | sort) $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python -m pytest --capture=no tests/recovery/test_soak.py --hosts=16 --minutes=60 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.dev $(VENV)/ucx/.ready $(VENV)/torchft $(VENV)/horovod
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/kubernetes: | $(BIN)/python
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge \
		kubernetes-server=1.34.3 kubernetes-client=1.34.3 coredns

# An S3 server for the tests. Without micromamba they use the `weed` on the path, if there is one.
$(VENV)/seaweedfs: | $(BIN)/python
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge seaweedfs=4.18; fi

.PRECIOUS: $(VENV)/releases/%/.ready $(VENV)/releases/%-pypi/.ready
$(VENV)/releases/%/.ready: pyproject.toml
	test -x $(@D)/bin/python || micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge \
		'pytorch=$(word 1,$(subst -, ,$*))=cpu*' python=$(word 2,$(subst -, ,$*)) numpy pip
	$(@D)/bin/python -m pip install --quiet --editable . pytest pytest-timeout pytest-xdist
	touch $@

# Each of these brings several GB of CUDA.
$(VENV)/releases/%-pypi/.ready: pyproject.toml
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable . pytest pytest-timeout pytest-xdist torch==$* numpy
	touch $@

# Apart, because it brings another release of Dask.
$(VENV)/ucx/.ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable . distributed-ucxx-cu12==0.52.0
	touch $@

# Its own requirements would bring another torch.
$(VENV)/torchft: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target $@.draft --no-deps torchft==0.2.0
	$(BIN)/python -m pip install --quiet --target $@.draft 'opentelemetry-sdk==1.39.*' 'opentelemetry-exporter-otlp-proto-http==1.39.*'
	mv $@.draft $@

# The real one, as a peer. It needs cmake and a C++ compiler, and asks for a standard that torch has left.
$(VENV)/horovod: | $(VENV)/.dev
	rm -rf $@.build $@.draft
	$(BIN)/python -m pip install --quiet --target $@.build wheel cffi packaging pyyaml 'setuptools<80'
	PYTHONPATH=$(abspath $@.build) $(BIN)/python -m pip download --quiet --no-deps --no-build-isolation \
		--dest $@.build horovod==0.28.1
	tar -xzf $@.build/horovod-0.28.1.tar.gz -C $@.build
	cd $@.build/horovod-0.28.1 && sed -i 's/CXX_STANDARD 14/CXX_STANDARD 17/' CMakeLists.txt horovod/torch/CMakeLists.txt
	PYTHONPATH=$(abspath $@.build) HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_MPI=1 \
		HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 MAKEFLAGS=-j2 \
		$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --target $@.draft $@.build/horovod-0.28.1
	mv $@.draft $@
	rm -rf $@.build

$(VENV)/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[torch]'
	touch $@

$(VENV)/.docs: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[torch,docs]'
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[torch,docs,dev]'
	touch $@ $(VENV)/.run $(VENV)/.docs
