/* Prints what a rank can learn of itself, as NAME=value after its rank. With "spawn" first, it then starts two copies
 * of itself, with "required" one under a directive that no server knows. */
#include "pmix_check.h"

static void show(const char *label, const char *name, pmix_rank_t rank)
{
    pmix_key_t key = "";
    pmix_proc_t proc = peer(me.nspace, rank);
    pmix_value_t *value;
    if (PMIx_Get(&proc, strcpy(key, name), &FLAG(PMIX_OPTIONAL), 1, &value) != PMIX_SUCCESS) return;
    printf("\t%s=", label);
    if (value->type == PMIX_STRING) printf("%s", value->data.string);
    else if (value->type == PMIX_BOOL) printf("%d", value->data.flag);
    else printf("%u", value->type == PMIX_UINT16 ? value->data.uint16 : value->data.uint32);
}

int main(int argc, char **argv)
{
    OK(PMIx_Init(&me, NULL, 0));
    printf("rank=%u", me.rank);
    show("app", PMIX_APPNUM, me.rank);
    show("app_rank", PMIX_APP_RANK, me.rank);
    show("global_rank", PMIX_GLOBAL_RANK, me.rank);
    show("node_rank", PMIX_NODE_RANK, me.rank);
    show("package_rank", PMIX_PACKAGE_RANK, me.rank);
    show("cpuset", PMIX_CPUSET, me.rank);
    show("locality", PMIX_LOCALITY_STRING, me.rank);
    show("argv", PMIX_APP_ARGV, PMIX_RANK_WILDCARD);
    show("directory", PMIX_WDIR, PMIX_RANK_WILDCARD);
    show("oversubscribed", "pmix.ndosub", PMIX_RANK_WILDCARD);
    printf("\n");
    fflush(stdout);

    pmix_app_t app = {.cmd = argv[0], .argv = (char *[]){argv[0], "child", NULL}, .maxprocs = 2};
    pmix_nspace_t world;
    pmix_info_t unknown = FLAG("example.unknown");
    if (argc > 1 && !strcmp(argv[1], "required")) {
        unknown.flags = PMIX_INFO_REQD;
        GIVES(PMIX_ERR_NOT_SUPPORTED, PMIx_Spawn(&unknown, 1, &app, 1, world));
        GIVES(PMIX_ERR_NOT_SUPPORTED, PMIx_Fence(NULL, 0, &unknown, 1));
    } else if (argc > 1 && !strcmp(argv[1], "spawn")) {
        OK(PMIx_Spawn(&unknown, 1, &app, 1, world));
    }
    OK(PMIx_Fence(NULL, 0, NULL, 0));
    OK(PMIx_Finalize(NULL, 0));
    return 0;
}
