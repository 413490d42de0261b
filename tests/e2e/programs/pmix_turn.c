/* pmix_turn NUMBER: each rank puts the number, the last one late, and gets it from every other by direct modex. */
#include "pmix_check.h"

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    int size = atoi(getenv("PMI_SIZE")), number = atoi(argv[1]);
    if (atoi(getenv("PMIX_RANK")) == size - 1) usleep(200000);
    OK(PMIx_Init(&me, NULL, 0));
    put("number", number);
    for (int rank = 0; rank < size; rank++) GIVES(number, get(peer(me.nspace, rank), "number", NULL));
    OK(PMIx_Fence(NULL, 0, NULL, 0));
    OK(PMIx_Finalize(NULL, 0));
    puts("ok");
    return 0;
}
