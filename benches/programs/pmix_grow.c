/* pmix_grow keys|names|worlds|fence COUNT: as pmi2_grow. */
#include "pmix_util.h"

#define TIMED(name, call) do { long long t = now_us(); \
	for (int i = 0; i < count; i++) { sprintf(key, "key-%d", i); REQUIRE((call) == PMIX_SUCCESS); } \
	if (!me.rank) report(name, now_us() - t); } while (0)

static pmix_key_t key;
static char text[VALUE_LEN + 1];

static pmix_status_t publish_name(void)
{
	pmix_info_t name = {.value = {.type = PMIX_STRING, .data.string = text}};
	strcpy(name.key, key);
	return PMIx_Publish(&name, 1);
}

static pmix_status_t look_up(void)
{
	pmix_pdata_t found = {0};
	strcpy(found.key, key);
	return PMIx_Lookup(&found, 1, NULL, 0);
}

/* Bytes that libpmix cannot compress. */
static pmix_status_t put_bulk(size_t length)
{
	char *bytes = malloc(length);
	for (size_t i = 0; i < length; i++) bytes[i] = random();
	return PMIx_Put(PMIX_GLOBAL, key, &(pmix_value_t){.type = PMIX_BYTE_OBJECT, .data.bo = {bytes, length}});
}

int main(int argc, char **argv)
{
	int count = argc == 3 ? atoi(argv[2]) : 0;
	REQUIRE(count > 0);
	start();
	value_for(text, me.rank, 0);
	if (!strcmp(argv[1], "names")) {
		TIMED("publish", publish_name());
		TIMED("lookup", look_up());
		TIMED("unpublish", PMIx_Unpublish((char *[]){key, NULL}, NULL, 0));
	} else if (!strcmp(argv[1], "worlds")) {
		pmix_app_t app = {.cmd = "sleep", .argv = (char *[]){"sleep", "600", NULL}, .maxprocs = 1};
		pmix_nspace_t world;
		TIMED("spawn", PMIx_Spawn(NULL, 0, &app, 1, world));
		pause_at("paused");
	} else {
		bool is_bulk = !strcmp(argv[1], "fence");
		pmix_proc_t other = peer((me.rank + 1) % size);
		pmix_value_t *value;
		srandom(me.rank);
		if (is_bulk) REQUIRE(strcpy(key, "bulk") && put_bulk(1000L * count) == PMIX_SUCCESS);
		else TIMED("put", PMIx_Put(PMIX_GLOBAL, key, &(pmix_value_t){.type = PMIX_STRING, .data.string = text}));
		long long t = now_us();
		REQUIRE(PMIx_Commit() == PMIX_SUCCESS && fence(true) == PMIX_SUCCESS);
		if (!me.rank) report("fence", now_us() - t);
		if (!is_bulk) TIMED("get", PMIx_Get(&other, key, NULL, 0, &value));
		REQUIRE(fence(false) == PMIX_SUCCESS);
		if (is_bulk && !me.rank) pause_at("paused");
		REQUIRE(fence(false) == PMIX_SUCCESS);
	}
	return PMIx_Finalize(NULL, 0);
}
