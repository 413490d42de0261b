# make bench           brood beside the other launchers on real daemons; see docs/performance.md
# make bench-engines   the queues at a million entries, and a simulation of 10,000 nodes
# make bench-machine   the hub against 10,000 stand-in nodes, and a node server in a world of 100,000 ranks

PARTS ?= 1 4 16 footprint fence growth large stacks ensemble

.PHONY: bench bench-engines bench-machine

bench: setup-bench
	@$(MAKE) -s install PREFIX='$(TEST_PREFIX)' DESTDIR= PROFILE=release
	@scripts/bench '$(TEST_PREFIX)' '$(TARGET_DIR)/bench' $(PARTS)

bench-engines: setup-build
	$(CARGO) bench $(CARGO_FLAGS) --bench queues --bench scale

bench-machine: setup-bench
	mkdir -p '$(TARGET_DIR)/bench'
	$(CC) -O2 -D_GNU_SOURCE -o '$(TARGET_DIR)/bench/pmix_init' benches/programs/pmix_init.c $$(pkg-config --cflags --libs pmix)
	$(CARGO) bench $(CARGO_FLAGS) --bench machine -- '$(abspath $(TARGET_DIR))/bench/pmix_init'
