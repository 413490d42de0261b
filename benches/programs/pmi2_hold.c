/* Puts one 200 B key a rank, fences, gets them all, and holds still for the driver. */
#include "bench.h"
#include <slurm/pmi2.h>

int main(void)
{
	int spawned, size, rank, appnum, length;
	char key[32], value[PMI2_MAX_VALLEN];
	REQUIRE(PMI2_Init(&spawned, &size, &rank, &appnum) == 0);
	sprintf(key, "addr-%d", rank);
	value_for(value, rank, 0);
	REQUIRE(PMI2_KVS_Put(key, value) == 0 && PMI2_KVS_Fence() == 0);
	for (int r = 0; r < size; r++) {
		sprintf(key, "addr-%d", r);
		REQUIRE(PMI2_KVS_Get(NULL, PMI2_ID_NULL, key, value, sizeof value, &length) == 0);
	}
	REQUIRE(PMI2_KVS_Fence() == 0);
	if (rank == 0) pause_at("holding");
	REQUIRE(PMI2_KVS_Fence() == 0 && PMI2_Finalize() == 0);
}
