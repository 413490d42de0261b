/* plugin PATH: mpi_brood.so loads outside Slurm, and offers the API beside its identity. */
#define LAST_ERROR "none"
#include "check.h"
#include <dlfcn.h>
#include <slurm/slurm_version.h>

static void *plugin;

static void *find(const char *name)
{
    void *address = dlsym(plugin, name);
    CHECK(address);
    return address;
}

#define VIA(function) ((__typeof__(&function))find(#function))

static void it_says_what_it_is(void)
{
    SAME(find("plugin_name"), "brood");
    SAME(find("plugin_type"), "mpi/brood");
    CHECK(*(uint32_t *)find("plugin_version") == SLURM_VERSION_NUMBER);
    CHECK(*(uint32_t *)find("plugin_id") == 0xb00d);
    SAME(VIA(brood_version)(), VERSION);
}

static void the_api_works_through_it(void)
{
    brood_spawn_req *req, *copy;
    const char *arg;
    void *data;
    size_t size;
    OK(VIA(brood_spawn_req_new)(&req));
    OK(VIA(brood_spawn_req_add_command)(req, ARGV("echo", "a b"), 2));
    OK(VIA(brood_spawn_req_pack)(req, &data, &size));
    OK(VIA(brood_spawn_req_unpack)(data, size, &copy));
    OK(VIA(brood_spawn_req_get_arg)(copy, 0, 1, &arg));
    SAME(arg, "a b");
    CHECK(VIA(brood_spawn_req_new)(NULL) == BROOD_ERR_INVALID);
    SAME(VIA(brood_last_error)(), "brood: `req` is NULL");
    free(data);
    VIA(brood_spawn_req_free)(req);
    VIA(brood_spawn_req_free)(copy);
}

int main(int argc, char **argv)
{
    CHECK(argc == 2 && (plugin = dlopen(argv[1], RTLD_NOW)));
    CHECK(!dlsym(plugin, "slurm_init"));
    RUN(it_says_what_it_is);
    RUN(the_api_works_through_it);
    return dlclose(plugin);
}
