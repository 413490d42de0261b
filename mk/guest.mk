# make test-guest   the tests that need cgroups, on Debian's kernel under emulation. See docs/testing.md.

.PHONY: test-guest

# ARGS go to pytest: make test-guest ARGS='-k v2'
test-guest: setup-guest test-install
	$(PYTEST) -n0 tests/guest $(ARGS)
