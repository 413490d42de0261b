/* pmi2_spawn_many BATCHES: spawns 100 children a batch, one after another. After each batch it prints
 * the median time of a spawn in ms, and holds still for the driver. */
#include "bench.h"
#include <slurm/pmi2.h>

int main(int argc, char **argv)
{
	int spawned, size, rank, appnum;
	REQUIRE(PMI2_Init(&spawned, &size, &rank, &appnum) == 0);
	const char *self = realpath("/proc/self/exe", NULL), *no_arguments[] = { NULL };
	for (int batch = 0; !spawned && batch < atoi(argv[argc - 1]); batch++) {
		double took[100];
		char job[256], text[32];
		for (int i = 0; i < 100; i++) {
			long long start = now_us();
			int error = -1;
			REQUIRE(PMI2_Job_Spawn(1, &self, (int[]){ 0 }, (const char **[]){ no_arguments }, (int[]){ 1 }, (int[]){ 0 },
					       (const MPID_Info *[]){ NULL }, 0, NULL, job, sizeof job, &error) == 0 && !error);
			took[i] = now_us() - start;
		}
		sprintf(text, "%.1f", median(took, 100) / 1000);
		pause_at(text);
	}
	return PMI2_Finalize();
}
