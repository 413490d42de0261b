# make fuzz       each target in fuzz/ for FUZZ_SECONDS; FUZZ_TARGETS picks some. Not part of CI.

FUZZ_SECONDS ?= 60
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/fuzz_targets/*.rs)))
FUZZ = env PATH='$(CACHE)/cargo-fuzz/bin':"$$PATH" $(CARGO) fuzz

.PHONY: fuzz

# The parsers are safe Rust, so they need no sanitizer, and without one the stable toolchain will do.
fuzz: setup-fuzz
	$(FUZZ) build --sanitizer none
	set -e; for target in $(FUZZ_TARGETS); do \
	  mkdir -p fuzz/corpus/$$target; \
	  nice $(FUZZ) run --sanitizer none $$target \
	    fuzz/corpus/$$target fuzz/seeds/$$target -- \
	    -max_total_time=$(FUZZ_SECONDS) -timeout=10 -malloc_limit_mb=256 -print_final_stats=1; \
	done
