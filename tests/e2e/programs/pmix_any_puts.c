/* pmix_any_puts SEED: in each round some ranks put byte strings, and after a collecting fence every
 * rank must get them all unchanged. Every rank works out from the seed what the others put. */
#include "pmix_check.h"

enum { ROUNDS = 3, KEYS = 3, LONGEST = 40 };

static int seed;

/* Fills `bytes` and gives their number, which is 0 for a rank that puts nothing in this round. */
static size_t value_of(int round, int rank, int key, char *bytes)
{
    /* Pieces of libpmix's own encoding, such as the part of a node that has put nothing. */
    static const char *pieces[] = {"\2\2\2\1", "\2\2\2\2", "\1", "\2", "\377"};
    srand(seed * 10000 + round * 100 + rank);
    if (rand() % 3) return 0;
    size_t length = 0;
    for (int skipped = 0; skipped <= key; skipped++) {
        length = 0;
        for (int count = 1 + rand() % (LONGEST / 5); count > 0; count--) {
            const char *piece = pieces[rand() % 5];
            size_t size = strlen(piece) + (rand() % 8 == 0);
            memcpy(bytes + length, piece, size);
            length += size;
        }
    }
    return length;
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    seed = atoi(argv[1]);
    OK(PMIx_Init(&me, NULL, 0));
    int size = get(peer(me.nspace, PMIX_RANK_WILDCARD), PMIX_JOB_SIZE, NULL);
    CHECK(size > 1);
    for (int round = 0; round < ROUNDS; round++) {
        char bytes[LONGEST];
        pmix_key_t name = "";
        for (int key = 0; key < KEYS; key++) {
            pmix_value_t value = {.type = PMIX_BYTE_OBJECT, .data.bo = {bytes, value_of(round, me.rank, key, bytes)}};
            sprintf(name, "key-%d-%d", round, key);
            if (value.data.bo.size) OK(PMIx_Put(PMIX_GLOBAL, name, &value));
        }
        OK(PMIx_Commit());
        OK(PMIx_Fence(NULL, 0, &FLAG(PMIX_COLLECT_DATA), 1));
        for (int rank = 0; rank < size; rank++) {
            for (int key = 0; key < KEYS; key++) {
                pmix_proc_t owner = peer(me.nspace, rank);
                pmix_value_t *got;
                size_t length = value_of(round, rank, key, bytes);
                if (!length) continue;
                sprintf(name, "key-%d-%d", round, key);
                OK(PMIx_Get(&owner, name, NULL, 0, &got));
                CHECK(got->data.bo.size == length && !memcmp(got->data.bo.bytes, bytes, length));
            }
        }
        OK(PMIx_Fence(NULL, 0, NULL, 0));
    }
    OK(PMIx_Finalize(NULL, 0));
    return 0;
}
