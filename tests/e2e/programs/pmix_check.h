/* What the plain PMIx cases share. It uses none of libpmix's macros, which differ between versions. */
#pragma once
#include "plain_check.h"
#include <pmix.h>

#define GIVES(want, call) do { pmix_status_t got_ = (call); if (got_ != (want)) { \
    fprintf(stderr, "FAIL %s:%d: %s gave %d (%s)\n", __FILE__, __LINE__, #call, got_, PMIx_Error_string(got_)); exit(1); } } while (0)
#define OK(call) GIVES(PMIX_SUCCESS, call)

#define FLAG(name) ((pmix_info_t){.key = name, .value = {.type = PMIX_BOOL, .data.flag = true}})
#define NUMBER(name, n) ((pmix_info_t){.key = name, .value = {.type = PMIX_INT, .data.integer = n}})
#define TEXT(name, s) ((pmix_info_t){.key = name, .value = {.type = PMIX_STRING, .data.string = s}})

static pmix_proc_t me;

static inline pmix_proc_t peer(const char *world, pmix_rank_t rank)
{
    pmix_proc_t proc = {.rank = rank};
    strcpy(proc.nspace, world);
    return proc;
}

static inline void put(const char *name, int number)
{
    pmix_key_t key = "";
    OK(PMIx_Put(PMIX_GLOBAL, strcpy(key, name), &(pmix_value_t){.type = PMIX_INT, .data.integer = number}));
    OK(PMIx_Commit());
}

/* The number that a process has put, or else the error, which is negative. */
static inline int get(pmix_proc_t proc, const char *name, pmix_info_t *directive)
{
    pmix_key_t key = "";
    pmix_value_t *value;
    pmix_status_t status = PMIx_Get(&proc, strcpy(key, name), directive, directive != NULL, &value);
    return status == PMIX_SUCCESS ? value->data.integer : status;
}

static inline void touch(const char *name)
{
    FILE *file = fopen(name, "a");
    CHECK(file && !fclose(file));
}

static inline void await_file(const char *name)
{
    while (access(name, F_OK)) usleep(20000);
}
