# make bench           brood beside the other launchers on real daemons; see docs/performance.md
# make bench-engines   the queues at a million entries, and a simulation of 10,000 nodes

PARTS ?= 1 4 16 footprint large

.PHONY: bench bench-engines

bench: setup-bench
	@$(MAKE) -s install PREFIX='$(TEST_PREFIX)' DESTDIR= PROFILE=release
	@scripts/bench '$(TEST_PREFIX)' '$(TARGET_DIR)/bench' $(PARTS)

bench-engines: setup-build
	$(CARGO) bench $(CARGO_FLAGS) --bench queues --bench scale
