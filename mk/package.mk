# make deb, rpm             a package for this Slurm release, in PACKAGE_DIR
# make wheel                one for pip, without the plugin, for any Slurm release from 20.11

PACKAGE_DIR ?= $(TARGET_DIR)/packages
SHARE = $(ROOT)/share

.PHONY: deb rpm wheel

install:: build
	umask 022 && '$(BUILT)/brood' manual '$(SHARE)'
	umask 022 && mkdir -p '$(SHARE)/doc/brood/examples/hooks'
	install -m 644 docs/* LICENSE-* '$(SHARE)/doc/brood'
	install -m 644 examples/*.* '$(SHARE)/doc/brood/examples'
	install -m 644 examples/hooks/*.lua '$(SHARE)/doc/brood/examples/hooks'

uninstall::
	rm -f '$(SHARE)/man/man1/brood.1' '$(SHARE)'/man/man1/brood-*.1
	rm -f '$(SHARE)/bash-completion/completions/brood' '$(SHARE)/zsh/site-functions/_brood'
	rm -f '$(SHARE)/fish/vendor_completions.d/brood.fish'
	rm -rf '$(SHARE)/doc/brood'

deb rpm:
	@stage=$$(mktemp -d) && trap 'rm -rf "$$stage"' EXIT && \
	  $(MAKE) --no-print-directory install PREFIX=/usr DESTDIR="$$stage/root" PROFILE=$(PROFILE) && \
	  packaging/build $@ "$$stage" '$(PACKAGE_DIR)'

# Zig links it against an older C library than this machine's: that of Red Hat 8.
wheel: setup-wheel
	@stage=$$(mktemp -d) && trap 'rm -rf "$$stage"' EXIT && PATH='$(CACHE)/wheel/bin':$$PATH && \
	  maturin build --quiet --locked --zig --compatibility manylinux_2_28 \
	    --profile $(PROFILE) --strip --target-dir '$(TARGET_DIR)/wheel' --out "$$stage" && \
	  python packaging/add_libpmix.py '$(CACHE)/wheel-pmix' "$$stage"/*.whl '$(PACKAGE_DIR)'

lint::
	$(CARGO) clippy $(CARGO_FLAGS) --no-default-features -- -D warnings

# The tests of installing build with the dependencies that are compiled already.
e2e test-slurm: export BROOD_TEST_TARGET_DIR = $(abspath $(TARGET_DIR))
e2e test-slurm: export BROOD_TEST_PROFILE = $(TEST_PROFILE)
