/* pmix_hello SIZE: each of SIZE ranks puts a value, and after a fence reads everyone's. */
#include "pmix_check.h"

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    OK(PMIx_Init(&me, NULL, 0));
    int size = atoi(argv[1]);
    GIVES(size, get(peer(me.nspace, PMIX_RANK_WILDCARD), PMIX_JOB_SIZE, NULL));
    put("number", 100 + me.rank);
    OK(PMIx_Fence(NULL, 0, NULL, 0));
    for (int rank = 0; rank < size; rank++) GIVES(100 + rank, get(peer(me.nspace, rank), "number", NULL));
    OK(PMIx_Fence(NULL, 0, NULL, 0));
    OK(PMIx_Finalize(NULL, 0));
    if (me.rank == 0) puts("ok");
    return 0;
}
