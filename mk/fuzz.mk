# make fuzz         each target in fuzz/ for FUZZ_SECONDS; FUZZ_TARGETS picks some. Not part of CI.
# make fuzz-seeds   each target once on its seeds. Part of `make test`.

FUZZ_SECONDS ?= 60
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/fuzz_targets/*.rs)))
FUZZ = env PATH='$(CACHE)/cargo-fuzz/bin':"$$PATH" $(CARGO) fuzz
FUZZ_FLAGS = --locked --manifest-path fuzz/Cargo.toml --target-dir '$(TARGET_DIR)/fuzz'

.PHONY: fuzz fuzz-seeds

# The parsers are safe Rust, so they need no sanitizer, and without one the stable toolchain will do.
fuzz: setup-fuzz
	$(FUZZ) build --sanitizer none
	set -e; for target in $(FUZZ_TARGETS); do \
	  mkdir -p fuzz/corpus/$$target; \
	  nice $(FUZZ) run --sanitizer none $$target \
	    fuzz/corpus/$$target fuzz/seeds/$$target -- \
	    -max_total_time=$(FUZZ_SECONDS) -timeout=10 -malloc_limit_mb=256 -print_final_stats=1; \
	done

fuzz-seeds: setup-test
	set -e; for target in $(FUZZ_TARGETS); do \
	  $(CARGO) run --quiet $(FUZZ_FLAGS) --bin $$target -- fuzz/seeds/$$target/* 2>'$(TARGET_DIR)/seeds.log' || \
	    { cat '$(TARGET_DIR)/seeds.log' >&2; exit 1; }; \
	done

test:: fuzz-seeds

lint:: setup-lint
	$(CARGO) fmt --check --manifest-path fuzz/Cargo.toml
	$(CARGO) clippy $(FUZZ_FLAGS) -- -D warnings
