PYTHON ?= python3
MODEL ?= smolvlm
FRONTEND ?= standalone
HOST ?= 127.0.0.1
PORT ?= 8000

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
# FlashInfer only helps on an NVIDIA GPU.
EXTRAS := heic,kokoro,metrics,bench$(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),$(shell echo ,cuda))
# Mooncake links these libraries even for TCP, and its tests need `unshare` and `ip`.
lacking = $(shell PATH="$$PATH:/usr/sbin:/sbin"; $(1) >/dev/null 2>&1 || echo $(2))
MISSING = $(strip \
	$(call lacking,ldconfig -p | grep libibverbs.so.1,libibverbs1) \
	$(call lacking,ldconfig -p | grep libnuma.so.1,libnuma1) \
	$(call lacking,ldconfig -p | grep libcurl.so.4,libcurl4) \
	$(call lacking,command -v unshare,util-linux) \
	$(call lacking,command -v ip,iproute2))
APT = $(if $(filter 0,$(shell id -u)),,sudo )apt-get -qq
FIND_CHROMIUM = command -v chromium-headless-shell || command -v chromium || command -v google-chrome
TWO_AT_A_TIME = OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder --durations 15
# Tests start hundreds of processes, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

TORCH := torch==2.13.0
# These two go in without their dependencies. openpi-client pins numpy 1, and runs on numpy 2 as
# well. ai-dynamo asks for aisimulate, which builds only with access to NVIDIA's own index. The
# frontend does not use it, so an extra lists what the frontend does need.
OPENPI := openpi-client==0.1.2
DYNAMO := ai-dynamo==1.6.1

.PHONY: serve setup setup-standalone setup-dynamo setup-triton setup-mooncake test test-install soak quick lint format

serve: setup-$(FRONTEND)
	$(BIN)/mstar serve $(MODEL) --frontend $(FRONTEND) --host $(HOST) --port $(PORT) $(ARGS)

setup: .venv/dev.done setup-dynamo setup-triton setup-mooncake $(BIN)/promtool $(BIN)/etcd \
	$(BIN)/chromium $(BIN)/helm
setup-standalone: .venv/base.done
setup-dynamo: .venv/dynamo.done
setup-triton: .venv/triton.done
setup-mooncake: .venv/mooncake.done
	$(if $(MISSING),$(APT) update && $(APT) install --yes --no-install-recommends $(MISSING))

# mypy keeps one core busy for a minute, so the rest of the set-up runs beside it.
test: .venv/all.done
	$(MAKE) setup && $(BIN)/python -m tests.support.prefetch & $(MAKE) lint; linted=$$?; \
		wait $$! && exit $$linted
	$(TWO_AT_A_TIME) -m "not alone and not gpu"
	$(BIN)/pytest -m "alone or gpu"

# Follows the docs' install commands in two new environments, of several GB each, and
# runs AIPerf and five client frameworks, each from one of its own.
test-install: .venv/dev.done
	$(BIN)/pytest tests/install/clean.py tests/install/load_tester.py tests/install/stock_clients.py tests/install/quantizers.py

# ARGS go to the traffic and the loads, as in ARGS="--seed 1 --requests 2000".
soak: .venv/dev.done setup-dynamo setup-triton
	$(BIN)/python -m tests.soak $(ARGS)
	MSTAR_TEST_ALL_KILLS=1 $(BIN)/pytest tests/cli/test_kills.py

# The linters run beside the tests, whose two processes often wait.
quick: .venv/dev.done
	$(TWO_AT_A_TIME) -m "not (slow or alone or gpu)" & $(MAKE) lint; linted=$$?; \
		wait $$! && exit $$linted

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev.done
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base.done: pyproject.toml | $(BIN)/python
	@echo "Installing mstar into .venv"
	$(PIP) $(TORCH)
	$(PIP) -e '.[$(EXTRAS)]'
	touch $@

# What four of these rules install, in half their time: dependencies are resolved once, and
# only the modules that get imported are ever compiled.
.venv/all.done: pyproject.toml | $(BIN)/python
	$(PIP) --no-compile $(TORCH)
	$(PIP) --no-compile -e '.[$(EXTRAS),dev,dynamo-frontend,mooncake]'
	$(PIP) --no-compile --no-deps $(OPENPI) $(DYNAMO)
	touch .venv/base.done .venv/dev.done .venv/dynamo.done .venv/mooncake.done $@

.venv/dev.done: .venv/base.done
	$(PIP) -e '.[dev]'
	$(PIP) --no-deps $(OPENPI)
	touch $@

.venv/dynamo.done: .venv/base.done
	$(PIP) -e '.[dynamo-frontend]'
	$(PIP) --no-deps $(DYNAMO)
	touch $@

.venv/mooncake.done: .venv/base.done
	$(PIP) -e '.[mooncake]'
	touch $@

.venv/triton.done: .venv/base.done
	$(BIN)/python -m mstar.integrations.triton.install
	touch $@

# The playground's tests need a browser. The shell is the smaller of Debian's two builds.
$(BIN)/chromium: | .venv/base.done
	$(FIND_CHROMIUM) || { $(APT) update && \
		$(APT) install --yes --no-install-recommends chromium-headless-shell >/dev/null; }
	ln -sf "$$($(FIND_CHROMIUM))" $@

# Debian has no Helm.
$(BIN)/helm: | .venv/base.done
	@command -v helm || command -v micromamba || { echo "Install helm or micromamba" >&2; exit 1; }
	command -v helm || micromamba create -qy -p $(CURDIR)/.venv/helm -c conda-forge kubernetes-helm
	ln -sf "$$(command -v helm || echo $(CURDIR)/.venv/helm/bin/helm)" $@

# These are unpacked rather than installed, since their packages would also start a server.
$(BIN)/promtool: PACKAGES = promtool prometheus
$(BIN)/etcd: PACKAGES = etcd-server
$(BIN)/promtool $(BIN)/etcd: | .venv/base.done
	if command -v $(@F); then ln -s "$$(command -v $(@F))" $@; else \
		$(APT) update && cd "$$(mktemp -d)" && \
		for package in $(PACKAGES); do apt-get -qq download $$package && break; done && \
		dpkg-deb -x *.deb . && install usr/bin/$(@F) $(CURDIR)/$@ && rm -r "$$PWD"; fi
