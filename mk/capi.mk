# The C API: libbrood.so, its header and its tests. See docs/c-api.md.
#
# make header     regenerate include/brood.h from src/capi
# make c-test     the C harness, under valgrind

SONAME := libbrood.so.1
BROOD_VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
API_SYMBOLS := src/capi/symbols.txt
CBINDGEN = '$(CACHE)/cbindgen/bin/cbindgen' --quiet --config cbindgen.toml src/capi/mod.rs

.PHONY: header c-test

all:: $(BUILT)/$(SONAME)

$(BUILT)/libslurm_brood.a: build ;

# Linked from the archive of the plugin's own object code, so the crate is compiled only once. The
# linker keeps only what the API reaches.
$(BUILT)/$(SONAME): $(BUILT)/libslurm_brood.a $(API_SYMBOLS) src/capi/libbrood.map
	$(CC) $(LDFLAGS) -shared -o '$@' -Wl,-soname,$(SONAME),--version-script=src/capi/libbrood.map \
	  -Wl,--gc-sections,--strip-debug,--as-needed,-Bsymbolic,-z,defs,-z,nodelete,-z,relro,-z,now \
	  $$(sed 's/^/-u /' $(API_SYMBOLS)) '$<' -lgcc_s -lpthread -ldl -lm

install:: $(BUILT)/$(SONAME)
	umask 022 && mkdir -p '$(ROOT)/include' '$(ROOT)/lib/pkgconfig'
	install -m 644 '$(BUILT)/$(SONAME)' '$(ROOT)/lib/$(SONAME)'
	ln -sf $(SONAME) '$(ROOT)/lib/libbrood.so'
	install -m 644 include/brood.h '$(ROOT)/include/brood.h'
	{ printf 'prefix=%s\nversion=%s\n' '$(PREFIX)' '$(BROOD_VERSION)'; cat src/capi/brood.pc.in; } \
	  >'$(ROOT)/lib/pkgconfig/brood.pc'
	chmod 644 '$(ROOT)/lib/pkgconfig/brood.pc'

uninstall::
	rm -f '$(ROOT)/lib/$(SONAME)' '$(ROOT)/lib/libbrood.so' '$(ROOT)/include/brood.h' \
	  '$(ROOT)/lib/pkgconfig/brood.pc'

header: setup-header
	$(CBINDGEN) --output include/brood.h

lint:: setup-header
	$(CBINDGEN) | diff -u include/brood.h - || { echo 'brood: brood.h is stale: run make header' >&2; exit 1; }

c-test: setup-capi test-install
	PATH='$(CACHE)/valgrind/bin':$$PATH c_tests/run '$(TEST_PREFIX)' '$(CACHE)/mpich5/bin/mpicc' mpicc.openmpi

test:: c-test
