/* pmix_events notify: rank 0 raises an event with a value, which every other rank waits for.
 * pmix_events dies|absent: rank 1 is killed, or never connects. The others are told, and nothing waits for it. */
#include "pmix_check.h"
#include <signal.h>
#include <stdatomic.h>

enum { OWN_EVENT = -5000 };
static atomic_int heard = -1;

static void hear(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t *infos, size_t count,
                 pmix_info_t *results, size_t result_count, pmix_event_notification_cbfunc_fn_t done, void *data)
{
    for (size_t i = 0; i < count; i++) {
        if (!strcmp(infos[i].key, "number") && source->rank == 0) heard = infos[i].value.data.integer;
        if (!strcmp(infos[i].key, PMIX_EVENT_AFFECTED_PROC)) heard = infos[i].value.data.proc->rank;
    }
    done(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, data);
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    if (!strcmp(argv[1], "absent") && !strcmp(getenv("PMIX_RANK"), "1")) return 3;
    OK(PMIx_Init(&me, NULL, 0));
    pmix_status_t codes[] = {OWN_EVENT, PMIX_ERR_PROC_TERM_WO_SYNC};
    CHECK(PMIx_Register_event_handler(codes, 2, NULL, 0, hear, NULL, NULL) >= 0);
    if (strcmp(argv[1], "absent")) {
        OK(PMIx_Fence(NULL, 0, NULL, 0));
        if (!strcmp(argv[1], "dies") && me.rank == 1) raise(SIGKILL);
        if (!strcmp(argv[1], "notify") && me.rank == 0)
            OK(PMIx_Notify_event(OWN_EVENT, &me, PMIX_RANGE_NAMESPACE, &NUMBER("number", 42), 1, NULL, NULL));
        else
            while (heard < 0) usleep(10000);
    }
    if (!strcmp(argv[1], "notify")) {
        CHECK(me.rank == 0 || heard == 42);
        OK(PMIx_Fence(NULL, 0, NULL, 0));
    } else {
        pmix_proc_t pair[] = {me, peer(me.nspace, 1)};
        pmix_proc_t living[] = {peer(me.nspace, 0), peer(me.nspace, 2), peer(me.nspace, 3)};
        CHECK(!strcmp(argv[1], "absent") || heard == 1);
        CHECK(PMIx_Fence(NULL, 0, NULL, 0) != PMIX_SUCCESS);
        CHECK(PMIx_Fence(pair, 2, NULL, 0) != PMIX_SUCCESS);
        CHECK(PMIx_Connect(pair, 2, NULL, 0) != PMIX_SUCCESS);
        CHECK(get(pair[1], "number", NULL) < 0);
        OK(PMIx_Fence(living, 3, NULL, 0));
    }
    OK(PMIx_Finalize(NULL, 0));
    puts("ok");
    return 0;
}
