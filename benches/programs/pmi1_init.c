/* Init, one fence and finalize over PMI-1; the driver takes the launcher's wall time. */
#include "pmi1_shim.h"

int main(void)
{
	int spawned, size, rank, appnum;
	REQUIRE(PMI2_Init(&spawned, &size, &rank, &appnum) == 0);
	REQUIRE(PMI2_KVS_Fence() == 0 && PMI2_Finalize() == 0);
	if (rank == 0) printf("ranks %d\n", size);
}
