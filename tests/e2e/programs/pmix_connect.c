/* pmix_connect stay|part: a parent connects to its child on n2, and they trade values around a fence and a group
 * of both worlds. The child then crashes, after a disconnect if they part. The parent ends once ./go exists. */
#include "pmix_check.h"

int main(int argc, char **argv)
{
    int child = argc == 3;
    pmix_nspace_t other = "";
    pmix_value_t *parent;
    OK(PMIx_Init(&me, NULL, 0));
    put("early", 1 + child);
    if (child) {
        OK(PMIx_Get(&me, PMIX_PARENT_ID, NULL, 0, &parent));
        strcpy(other, parent->data.proc->nspace);
    } else {
        pmix_app_t app = {.cmd = argv[0], .argv = (char *[]){argv[0], argv[1], "child", NULL}, .maxprocs = 1};
        OK(PMIx_Spawn(&TEXT(PMIX_HOST, "n2"), 1, &app, 1, other));
    }
    pmix_proc_t both[2];
    both[child] = peer(me.nspace, PMIX_RANK_WILDCARD);
    both[!child] = peer(other, PMIX_RANK_WILDCARD);
    OK(PMIx_Connect(both, 2, NULL, 0));
    GIVES(2 - child, get(peer(other, 0), "early", NULL));
    put("late", 3 + child);
    OK(PMIx_Fence(both, 2, &FLAG(PMIX_COLLECT_DATA), 1));
    GIVES(4 - child, get(peer(other, 0), "late", NULL));
    pmix_nspace_t group = "both";
    pmix_info_t *results;
    size_t count;
    put("last", 5 + child);
    OK(PMIx_Group_construct(group, both, 2, &FLAG(PMIX_GROUP_ASSIGN_CONTEXT_ID), 1, &results, &count));
    OK(PMIx_Group_destruct(group, NULL, 0));
    GIVES(6 - child, get(peer(other, 0), "last", NULL));
    if (!strcmp(argv[1], "part")) OK(PMIx_Disconnect(both, 2, NULL, 0));
    if (child) return touch("crashing"), 9;
    await_file("go");
    OK(PMIx_Finalize(NULL, 0));
    puts("survived");
    return 0;
}
