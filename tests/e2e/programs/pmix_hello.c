/* pmix_hello SIZE: each of SIZE ranks puts a value, and after a fence reads everyone's. */
#include <pmix.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(c) do { if (!(c)) { fprintf(stderr, "FAIL %s:%d: %s\n", __FILE__, __LINE__, #c); exit(1); } } while (0)

int main(int argc, char **argv)
{
    pmix_proc_t me, peer;
    pmix_value_t *got;
    CHECK(argc == 2 && PMIx_Init(&me, NULL, 0) == PMIX_SUCCESS);
    peer = me;
    peer.rank = PMIX_RANK_WILDCARD;
    CHECK(PMIx_Get(&peer, PMIX_JOB_SIZE, NULL, 0, &got) == PMIX_SUCCESS);
    pmix_rank_t size = got->data.uint32;
    CHECK(size == (pmix_rank_t)atoi(argv[1]));

    pmix_value_t mine = {.type = PMIX_UINT32, .data.uint32 = 100 + me.rank};
    pmix_key_t key = "number";
    CHECK(PMIx_Put(PMIX_GLOBAL, key, &mine) == PMIX_SUCCESS && PMIx_Commit() == PMIX_SUCCESS);
    CHECK(PMIx_Fence(NULL, 0, NULL, 0) == PMIX_SUCCESS);
    for (peer.rank = 0; peer.rank < size; peer.rank++)
        CHECK(PMIx_Get(&peer, key, NULL, 0, &got) == PMIX_SUCCESS && got->data.uint32 == 100 + peer.rank);
    CHECK(PMIx_Fence(NULL, 0, NULL, 0) == PMIX_SUCCESS && PMIx_Finalize(NULL, 0) == PMIX_SUCCESS);
    if (me.rank == 0) puts("ok");
    return 0;
}
