/* pmi2_spawn_loop ROUNDS: spawns two children ROUNDS times through Slurm's libpmi2, without waiting
 * for them to end. Each child prints its round, which it gets as a preput value, and its rank. */
#include "plain_check.h"
#include <slurm/pmi2.h>

int main(int argc, char **argv)
{
    int spawned, size, rank, appnum, length;
    char round[PMI2_MAX_VALLEN], job[256];
    CHECK(PMI2_Init(&spawned, &size, &rank, &appnum) == PMI2_SUCCESS);
    CHECK(!spawned == (argc == 2));
    if (spawned) {
        CHECK(PMI2_KVS_Get(NULL, PMI2_ID_NULL, "round", round, sizeof round, &length) == PMI2_SUCCESS);
        CHECK(PMI2_KVS_Fence() == PMI2_SUCCESS);
        printf("%s %d\n", round, rank);
    }
    for (int i = 0; !spawned && i < atoi(argv[1]); i++) {
        const char *self = argv[0];
        MPID_Info preput = {.key = "round", .value = round};
        int errors[2];
        snprintf(round, sizeof round, "%d", i);
        CHECK(PMI2_Job_Spawn(1, &self, (int[]){0}, (const char **[]){(const char *[]){NULL}}, (int[]){2},
                             (int[]){0}, (const MPID_Info *[]){NULL}, 1, (const MPID_Info *[]){&preput},
                             job, sizeof job, errors) == PMI2_SUCCESS);
    }
    CHECK(PMI2_Finalize() == PMI2_SUCCESS);
    return 0;
}
