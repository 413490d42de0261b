/* pmix_upcalls CASE...: runs the cases in turn, on four ranks, two to a node. Rank 0 prints each name when it is through. */
#include "pmix_check.h"

static pmix_proc_t own(pmix_rank_t rank) { return peer(me.nspace, rank); }
static void barrier(void) { OK(PMIx_Fence(NULL, 0, NULL, 0)); }

static void fence(void)
{
    put("all", 10 + me.rank);
    OK(PMIx_Fence(NULL, 0, &FLAG(PMIX_COLLECT_DATA), 1));
    /* An immediate get asks no other node, so the fence must have brought the value. */
    for (int rank = 0; rank < 4; rank++) GIVES(10 + rank, get(own(rank), "all", &FLAG(PMIX_IMMEDIATE)));

    if (me.rank == 3) usleep(200000), touch("last");
    barrier();
    CHECK(!access("last", F_OK));
}

/* The even ranks are through theirs before the odd ones begin. */
static void subset(void)
{
    pmix_proc_t pair[] = {own(me.rank % 2), own(me.rank % 2 + 2)};
    if (me.rank % 2) await_file("even");
    put("pair", 20 + me.rank);
    OK(PMIx_Fence(pair, 2, &FLAG(PMIX_COLLECT_DATA), 1));
    GIVES(20 + (int)(me.rank ^ 2), get(own(me.rank ^ 2), "pair", NULL));
    touch("even");
}

static void modex(void)
{
    put("direct", 30 + me.rank);
    barrier();
    for (int rank = 0; rank < 4; rank++) GIVES(30 + rank, get(own(rank), "direct", NULL));
}

static void misses(void)
{
    if (me.rank) return;
    pmix_nspace_t unborn;
    strcpy(strchr(strcpy(unborn, me.nspace), '@'), "@999");
    GIVES(PMIX_ERR_INVALID_NAMESPACE, get(peer("no-such-world", 0), "key", NULL));
    GIVES(PMIX_ERR_INVALID_NAMESPACE, get(peer(unborn, 0), "key", NULL));
    GIVES(PMIX_ERR_BAD_PARAM, get(own(99), "key", NULL));
    GIVES(PMIX_ERR_NOT_FOUND, get(own(PMIX_RANK_WILDCARD), "key", NULL));
    GIVES(PMIX_ERR_NOT_FOUND, get(own(PMIX_RANK_UNDEF), "key", NULL));
}

/* Nobody has committed anything, and rank 2 stays out of the fence. */
static void timeouts(void)
{
    pmix_proc_t pair[] = {own(1), own(2)};
    if (me.rank == 0) GIVES(PMIX_ERR_TIMEOUT, get(own(2), "never", &NUMBER(PMIX_TIMEOUT, 1)));
    if (me.rank == 1) GIVES(PMIX_ERR_TIMEOUT, PMIx_Fence(pair, 2, &NUMBER(PMIX_TIMEOUT, 1), 1));
    pmix_pdata_t name = {.key = "never"};
    pmix_info_t patient[] = {NUMBER(PMIX_WAIT, 0), NUMBER(PMIX_TIMEOUT, 1)};
    if (me.rank == 2) GIVES(PMIX_ERR_TIMEOUT, PMIx_Lookup(&name, 1, patient, 2));
}

static void default_timeout(void)
{
    if (me.rank == 0) GIVES(PMIX_ERR_TIMEOUT, get(own(2), "never", NULL));
}

static void names(void)
{
    pmix_info_t values[] = {TEXT("text", "a b;c=d"), NUMBER("number", -7),
                            {.key = "bytes", .value = {.type = PMIX_BYTE_OBJECT, .data.bo = {"a\0b", 3}}},
                            {.key = "real", .value = {.type = PMIX_DOUBLE, .data.dval = 0.5}}};
    pmix_pdata_t found[] = {{.key = "text"}, {.key = "number"}, {.key = "bytes"}, {.key = "real"}};
    if (me.rank == 3) {
        await_file("looking");
        usleep(100000);
        OK(PMIx_Publish(values, 4));
        GIVES(PMIX_ERR_DUPLICATE_KEY, PMIx_Publish(values, 1));
    } else if (me.rank == 0) {
        GIVES(PMIX_ERR_NOT_FOUND, PMIx_Lookup(found, 1, NULL, 0));
        touch("looking");
        OK(PMIx_Lookup(found, 4, &NUMBER(PMIX_WAIT, 0), 1));
        for (int i = 0; i < 4; i++) CHECK(found[i].value.type == values[i].value.type && found[i].proc.rank == 3);
        CHECK(!strcmp(found[0].value.data.string, "a b;c=d") && found[1].value.data.integer == -7);
        CHECK(found[2].value.data.bo.size == 3 && !memcmp(found[2].value.data.bo.bytes, "a\0b", 3));
        CHECK(found[3].value.data.dval == 0.5);
    }
    barrier();
    if (me.rank == 3) OK(PMIx_Unpublish((char *[]){"text", NULL}, NULL, 0));
    barrier();
    GIVES(PMIX_ERR_NOT_FOUND, PMIx_Lookup(&(pmix_pdata_t){.key = "text"}, 1, NULL, 0));
    OK(PMIx_Lookup(&(pmix_pdata_t){.key = "number"}, 1, NULL, 0));
}

static void group(void)
{
    pmix_proc_t members[] = {own(me.rank % 2), own(me.rank % 2 + 2)};
    pmix_nspace_t name = "";
    pmix_info_t *results;
    size_t count, context = 0;
    strcpy(name, me.rank % 2 ? "odd" : "even");
    OK(PMIx_Group_construct(name, members, 2, &FLAG(PMIX_GROUP_ASSIGN_CONTEXT_ID), 1, &results, &count));
    while (count--)
        if (!strcmp(results[count].key, PMIX_GROUP_CONTEXT_ID)) context = results[count].value.data.size;
    printf("context %s %zu\n", name, context);
    OK(PMIx_Group_destruct(name, NULL, 0));
}

static void logs(void)
{
    if (me.rank != 3) return;
    OK(PMIx_Log(&TEXT(PMIX_LOG_STDERR, "logged to stderr"), 1, NULL, 0));
    OK(PMIx_Log(&TEXT(PMIX_LOG_STDOUT, "logged to stdout"), 1, NULL, 0));
}

static void unsupported(void)
{
    pmix_info_t *results;
    size_t count;
    if (me.rank) return;
    GIVES(PMIX_ERR_NOT_SUPPORTED, PMIx_Allocation_request(PMIX_ALLOC_EXTEND, &NUMBER(PMIX_ALLOC_TIME, 1), 1, &results, &count));
    GIVES(PMIX_ERR_NOT_SUPPORTED, PMIx_Job_control(&me, 1, &FLAG(PMIX_JOB_CTRL_PAUSE), 1, &results, &count));
}

static void aborts(void)
{
    if (me.rank == 3) PMIx_Abort(7, "the mesh is torn", NULL, 0);
    pause();
}

static void on_loss(size_t id, pmix_status_t status, const pmix_proc_t *source, pmix_info_t *infos, size_t count,
                    pmix_info_t *results, size_t result_count, pmix_event_notification_cbfunc_fn_t done, void *data)
{
    char name[64];
    for (size_t i = 0; i < count; i++)
        if (!strcmp(infos[i].key, PMIX_EVENT_AFFECTED_PROC)) {
            snprintf(name, sizeof name, "%u-lost-%u", me.rank, infos[i].value.data.proc->rank);
            touch(name);
        }
    done(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, data);
}

static void loss(void)
{
    CHECK(PMIx_Register_event_handler(&(pmix_status_t){PMIX_ERR_PROC_TERM_WO_SYNC}, 1, NULL, 0, on_loss, NULL, NULL) >= 0);
    barrier();
    if (me.rank == 3) _exit(5);
    for (;;) pause();
}

/* Rank 0 asks for what rank 2 commits only once ./go exists, while rank 1 waits for rank 3 in a fence. */
static void stall(void)
{
    pmix_proc_t pair[] = {own(1), own(3)};
    if (me.rank >= 2) await_file("go");
    if (me.rank == 0) touch("asking");
    if (me.rank == 0) GIVES(42, get(own(2), "late", NULL));
    if (me.rank == 2) put("late", 42);
    if (me.rank % 2) OK(PMIx_Fence(pair, 2, &NUMBER(PMIX_TIMEOUT, 3), 1));
}

/* The last rank holds up the fence that follows every case. */
static void straggle(void)
{
    if (me.rank == 3) await_file("go");
    if (me.rank == 0) touch("started");
}

#define CASE(name) {#name, name}
static const struct { const char *name; void (*run)(void); } CASES[] = {
    CASE(fence), CASE(subset), CASE(modex), CASE(misses), CASE(timeouts), CASE(default_timeout), CASE(names),
    CASE(group), CASE(logs), CASE(unsupported), CASE(aborts), CASE(loss), CASE(stall), CASE(straggle)};

int main(int argc, char **argv)
{
    setlinebuf(stdout);
    OK(PMIx_Init(&me, NULL, 0));
    barrier();
    while (*++argv) {
        size_t i = 0;
        while (strcmp(CASES[i].name, *argv)) CHECK(++i < sizeof CASES / sizeof *CASES);
        CASES[i].run();
        barrier();
        if (me.rank == 0) puts(*argv);
    }
    OK(PMIx_Finalize(NULL, 0));
    return 0;
}
