/* rank AWKWARD...: checks its arguments, and leaves what PMI-2 told it as the link rank.N. */
#define LAST_ERROR "none"
#include "check.h"
#include <slurm/pmi2.h>

int main(int argc, char **argv)
{
    const char *const awkward[] = {AWKWARD};
    int spawned, size, rank, appnum, length;
    char job[256], value[PMI2_MAX_VALLEN], name[32], text[2048];
    CHECK(argc == 1 + COUNT(awkward));
    for (int i = 1; i < argc; i++) SAME(argv[i], awkward[i - 1]);
    CHECK(!PMI2_Init(&spawned, &size, &rank, &appnum) && !PMI2_Job_GetId(job, sizeof job));
    CHECK(!PMI2_KVS_Get(job, PMI2_ID_NULL, "greeting", value, sizeof value, &length));
    CHECK(!PMI2_KVS_Fence());
    sprintf(name, "rank.%d", rank);
    sprintf(text, "%s size=%d app=%d %s %s %s", job, size, appnum, value, getenv("COLOUR"), getenv("SLURMD_NODENAME"));
    CHECK(!symlink(text, name));
    return PMI2_Finalize();
}
