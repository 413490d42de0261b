/* pmix_helper finalizes|dies: rank 0 runs a helper that connects in its name and ends. Then rank 1 comes late to
 * a fence, and both must have waited for each other. With "crash" as well, rank 0 ends without finalizing. */
#include "pmix_check.h"
#include <signal.h>

int main(int argc, char **argv)
{
    CHECK(argc >= 2);
    OK(PMIx_Init(&me, NULL, 0));
    if (getenv("HELPER")) {
        GIVES(2, get(peer(me.nspace, PMIX_RANK_WILDCARD), PMIX_JOB_SIZE, NULL));
        touch("helped");
        if (!strcmp(argv[1], "dies")) raise(SIGKILL);
        PMIx_Finalize(NULL, 0);
        return 0;
    }
    if (me.rank == 0) {
        char *command;
        CHECK(asprintf(&command, "HELPER=1 exec %s %s", argv[0], argv[1]) > 0);
        CHECK((system(command) == 0) == !strcmp(argv[1], "finalizes") && !access("helped", F_OK));
        if (argc > 2) return 3;
        /* A rank that outlives its connection is given up after one second. */
        usleep(1500000);
    }
    put("number", 100 + me.rank);
    OK(PMIx_Fence(NULL, 0, &FLAG(PMIX_COLLECT_DATA), 1));
    GIVES(101 - me.rank, get(peer(me.nspace, 1 - me.rank), "number", &FLAG(PMIX_IMMEDIATE)));
    OK(PMIx_Fence(NULL, 0, NULL, 0));
    OK(PMIx_Finalize(NULL, 0));
    if (me.rank == 0) puts("ok");
    return 0;
}
