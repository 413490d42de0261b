# make                      build the plugin and the executable
# make install, uninstall   under PREFIX, staged in DESTDIR
# make demo                 spawn under MPICH and Open MPI on a throw-away cluster
# make test, e2e, lint      see docs/testing.md
#
# Files in mk/ add to all, install, uninstall, lint and test with double-colon rules.

PREFIX ?= /usr/local
# Where Slurm is installed, if not in /usr. The plugin loads only into the release it was built for.
SLURM_PREFIX ?=
# release or dev. The demo and the tests take dev unless one is given.
ifeq ($(origin PROFILE),undefined)
PROFILE := release
TEST_PROFILE := dev
endif
TEST_PROFILE ?= $(PROFILE)
CARGO ?= cargo

# A target directory for each Slurm, so that going back and forth rebuilds nothing.
TARGET_DIR ?= $(or $(CARGO_TARGET_DIR),target)$(if $(SLURM_PREFIX),/slurm$(subst /,-,$(abspath $(SLURM_PREFIX))))
BUILT = $(TARGET_DIR)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
CARGO_FLAGS = --locked --target-dir '$(TARGET_DIR)'
ROOT = $(DESTDIR)$(PREFIX)
# Other names of the executable, in libexec/brood.
LINKS = mpiexec mpirun swait hooked-task

# The demo and the tests keep their MPIs and tools, and a brood for each checkout and Slurm, here.
CACHE := $(shell bash -c '. scripts/common.sh; echo "$$cache"')
TEST_PREFIX ?= $(CACHE)/brood/$(firstword $(shell echo '$(CURDIR) $(SLURM_PREFIX)' | cksum))
TOOLS = $(CACHE)/python/bin
PYTEST = BROOD_TEST_PREFIX='$(TEST_PREFIX)' BROOD_TEST_CACHE='$(CACHE)' '$(TOOLS)/pytest'

export SLURM_PREFIX

.PHONY: all build install uninstall test-install demo test chaos e2e lint clean
.NOTPARALLEL:

all:: build

# `sudo make install` often has no cargo: it installs what `make` has built.
build:
	@if command -v $(CARGO) >/dev/null; then \
	  $(CARGO) build $(CARGO_FLAGS) --profile $(PROFILE); \
	elif [ -x '$(BUILT)/brood' ]; then \
	  echo 'brood: cargo is not on PATH; taking the earlier build in $(BUILT)' >&2; \
	else \
	  echo 'brood: cargo is missing: install Rust 1.88 or later with rustup' >&2; exit 1; \
	fi

install:: build
	umask 022 && mkdir -p '$(ROOT)/bin' '$(ROOT)/lib/slurm' '$(ROOT)/libexec/brood'
	install -m 755 '$(BUILT)/brood' '$(ROOT)/bin/brood'
	install -m 644 '$(BUILT)/libslurm_brood.so' '$(ROOT)/lib/slurm/mpi_brood.so'
	for name in $(LINKS); do ln -sf ../../bin/brood '$(ROOT)/libexec/brood/'$$name; done

uninstall::
	rm -f '$(ROOT)/bin/brood' '$(ROOT)/lib/slurm/mpi_brood.so' $(LINKS:%='$(ROOT)/libexec/brood/%')
	[ ! -d '$(ROOT)/libexec/brood' ] || rmdir --ignore-fail-on-non-empty '$(ROOT)/libexec/brood'

# Installs what the task needs: setup-build, setup-demo, setup-test or setup-lint.
setup-%:
	@scripts/setup $*

test-install:
	@$(MAKE) -s install PREFIX='$(TEST_PREFIX)' DESTDIR= PROFILE=$(TEST_PROFILE)

demo: setup-demo test-install
	@scripts/demo '$(TEST_PREFIX)'

test:: setup-test
	$(CARGO) test $(CARGO_FLAGS) -- --skip chaos::

test:: chaos e2e

# The longest part of `cargo test`. It only computes, so CI runs it while other tests wait.
chaos: setup-build
	$(CARGO) test $(CARGO_FLAGS) chaos::

# ARGS go to pytest: make e2e ARGS='-k spawn -x'
e2e: setup-test test-install
	$(PYTEST) $(ARGS)

lint:: setup-lint
	$(CARGO) fmt --check
	$(CARGO) clippy $(CARGO_FLAGS) --all-targets -- -D warnings
	scripts/lint

clean::
	rm -rf '$(TARGET_DIR)'

-include mk/*.mk
