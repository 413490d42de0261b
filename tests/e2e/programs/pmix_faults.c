/* pmix_faults CASE: what libpmix by itself gets wrong. Each rank prints the status that it has got. */
#include "pmix_check.h"

/* The last rank stays out until all others have given up. */
static pmix_status_t late(void)
{
    char name[32];
    pmix_status_t status = PMIX_ERR_TIMEOUT;
    if (me.rank != 3) status = PMIx_Fence(NULL, 0, &NUMBER(PMIX_TIMEOUT, 1), 1);
    sprintf(name, "gave-up-%d", me.rank);
    touch(name);
    for (int rank = 0; rank < 3; rank++) sprintf(name, "gave-up-%d", rank), await_file(name);
    return status;
}

/* Its arguments are 40 MB, which is more than libpmix 6 takes in one message by default. */
static pmix_status_t huge(void)
{
    static char word[100000], *argv[401] = {"/bin/true"};
    memset(word, 'x', sizeof word - 1);
    for (int i = 1; i < 400; i++) argv[i] = word;
    pmix_nspace_t child;
    return PMIx_Spawn(NULL, 0, &(pmix_app_t){.cmd = "/bin/true", .argv = argv, .maxprocs = 1}, 1, child);
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    OK(PMIx_Init(&me, NULL, 0));
    pmix_status_t status = !strcmp(argv[1], "late") ? late() : !strcmp(argv[1], "huge") ? huge() : PMIx_Fence(NULL, 0, NULL, 0);
    puts(status == PMIX_SUCCESS ? "success" : status == PMIX_ERR_TIMEOUT ? "timeout" : "failure");
    OK(PMIx_Finalize(NULL, 0));
    return 0;
}
