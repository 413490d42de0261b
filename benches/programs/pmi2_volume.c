/* pmi2_volume KEYS BYTES: every rank puts KEYS values of BYTES, fences, and gets the next rank's.
 * Prints rank 0's median time for that, over five rounds. */
#include "bench.h"
#include <slurm/pmi2.h>

int main(int argc, char **argv)
{
	int spawned, size, rank, appnum, length;
	REQUIRE(argc == 3 && PMI2_Init(&spawned, &size, &rank, &appnum) == 0);
	int keys = atoi(argv[1]), bytes = atoi(argv[2]);
	char key[64], value[PMI2_MAX_VALLEN] = "", got[PMI2_MAX_VALLEN];
	double took[5];
	REQUIRE(bytes < PMI2_MAX_VALLEN);
	memset(value, 'v', bytes);
	REQUIRE(PMI2_KVS_Fence() == 0);
	for (int round = 0; round < 5; round++) {
		long long start = now_us();
		for (int k = 0; k < keys; k++) {
			sprintf(key, "%d-%d-%d", round, rank, k);
			REQUIRE(PMI2_KVS_Put(key, value) == 0);
		}
		REQUIRE(PMI2_KVS_Fence() == 0);
		for (int k = 0; k < keys; k++) {
			sprintf(key, "%d-%d-%d", round, (rank + 1) % size, k);
			REQUIRE(PMI2_KVS_Get(NULL, PMI2_ID_NULL, key, got, sizeof got, &length) == 0 && !strcmp(got, value));
		}
		REQUIRE(PMI2_KVS_Fence() == 0);
		took[round] = now_us() - start;
	}
	if (rank == 0) report("cycle", median(took, 5));
	return PMI2_Finalize();
}
