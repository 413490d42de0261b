/* pmi2_grow keys|names|worlds|fence COUNT: does COUNT of one thing, and prints the time of each phase. For a fence,
 * COUNT is the kilobytes from each rank. It then pauses, as it does with worlds. */
#include "bench.h"
#include <slurm/pmi2.h>

#define TIMED(name, call) do { long long t = now_us(); \
	for (int i = 0; i < count; i++) { sprintf(key, "key-%d-%d", rank, i); REQUIRE((call) == PMI2_SUCCESS); } \
	if (!rank) report(name, now_us() - t); } while (0)

static int spawn_sleeper(void)
{
	const char *command = "sleep", *arguments[] = {"600"}, **lists[] = {arguments};
	int one = 1, none = 0, error;
	char job[256];
	return PMI2_Job_Spawn(1, &command, &one, lists, &one, &none, NULL, 0, NULL, job, sizeof job, &error);
}

int main(int argc, char **argv)
{
	int spawned, size, rank, app, length, count = argc == 3 ? atoi(argv[2]) : 0;
	char key[64], value[1024] = "", got[1024];
	REQUIRE(count > 0 && PMI2_Init(&spawned, &size, &rank, &app) == PMI2_SUCCESS);
	memset(value, 'x', strcmp(argv[1], "fence") ? 100 : 980);
	if (!strcmp(argv[1], "names")) {
		TIMED("publish", PMI2_Nameserv_publish(key, NULL, value));
		TIMED("lookup", PMI2_Nameserv_lookup(key, NULL, got, sizeof got));
		TIMED("unpublish", PMI2_Nameserv_unpublish(key, NULL));
	} else if (!strcmp(argv[1], "worlds")) {
		TIMED("spawn", spawn_sleeper());
		pause_at("paused");
	} else {
		TIMED("put", PMI2_KVS_Put(key, value));
		long long t = now_us();
		REQUIRE(PMI2_KVS_Fence() == PMI2_SUCCESS);
		if (!rank) report("fence", now_us() - t);
		if (!strcmp(argv[1], "keys")) TIMED("get", PMI2_KVS_Get(NULL, PMI2_ID_NULL, key, got, sizeof got, &length));
		REQUIRE(PMI2_KVS_Fence() == PMI2_SUCCESS);
		if (!strcmp(argv[1], "fence") && !rank) pause_at("paused");
		REQUIRE(PMI2_KVS_Fence() == PMI2_SUCCESS);
	}
	return PMI2_Finalize();
}
