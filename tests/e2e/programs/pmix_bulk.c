/* Each rank puts a megabyte that is its own, and checks every rank's after a fence. */
#include "pmix_check.h"

enum { LENGTH = 1 << 20 };

static char *bytes_of(int rank)
{
    char *bytes = malloc(LENGTH);
    srandom(rank + 1);
    for (int i = 0; i < LENGTH; i++) bytes[i] = random();
    return bytes;
}

int main(void)
{
    pmix_key_t key = "bulk";
    OK(PMIx_Init(&me, NULL, 0));
    OK(PMIx_Put(PMIX_GLOBAL, key, &(pmix_value_t){.type = PMIX_BYTE_OBJECT, .data.bo = {bytes_of(me.rank), LENGTH}}));
    OK(PMIx_Commit());
    OK(PMIx_Fence(NULL, 0, &FLAG(PMIX_COLLECT_DATA), 1));
    for (int rank = 0; rank < atoi(getenv("PMI_SIZE")); rank++) {
        pmix_proc_t other = peer(me.nspace, rank);
        pmix_value_t *value;
        OK(PMIx_Get(&other, key, &FLAG(PMIX_IMMEDIATE), 1, &value));
        CHECK(value->data.bo.size == LENGTH && !memcmp(value->data.bo.bytes, bytes_of(rank), LENGTH));
    }
    OK(PMIx_Fence(NULL, 0, NULL, 0));
    OK(PMIx_Finalize(NULL, 0));
    puts("ok");
    return 0;
}
