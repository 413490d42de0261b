/* What the tests share. A check that fails ends the program. */
#define _GNU_SOURCE
#include <brood.h>
#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define CHECK(claim)                                                                    \
    do {                                                                                \
        if (!(claim)) {                                                                 \
            fprintf(stderr, "FAIL %s:%d: %s\nlast error: %s\n", __FILE__, __LINE__, #claim, \
                    LAST_ERROR);                                                        \
            exit(1);                                                                    \
        }                                                                               \
    } while (0)
#ifndef LAST_ERROR
#define LAST_ERROR brood_last_error()
#endif

#define OK(call) CHECK((call) == BROOD_OK)
#define FAILS(call, code, words) \
    CHECK((call) == (code) && !strncmp(LAST_ERROR, "brood: ", 7) && strstr(LAST_ERROR, words))
#define SAME(a, b) CHECK(!strcmp(a, b))
#define ARGV(...) ((const char *const[]){__VA_ARGS__, NULL})
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define AWKWARD "", "two words", "it's \"quoted\"", "line\nbreak", "$HOME `id` ; #", "%t\\", "\xff\xc3\xa9", ":"

/* Long enough that only a hang reaches it. */
#define PATIENCE 120000

static inline int entries_in(const char *path)
{
    int count = 0;
    DIR *directory = opendir(path);
    CHECK(directory);
    while (readdir(directory)) count++;
    closedir(directory);
    return count;
}

/* Runs a test, which must leave no descriptor open. */
#define RUN(test)                                   \
    do {                                            \
        int before = entries_in("/proc/self/fd");   \
        test();                                     \
        CHECK(entries_in("/proc/self/fd") == before); \
        printf("ok %s\n", #test);                   \
        fflush(stdout);                             \
    } while (0)

enum { THREADS = 4 };

static inline void on_threads(void *(*work)(void *))
{
    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, work, (void *)i));
    for (int i = 0; i < THREADS; i++) CHECK(!pthread_join(threads[i], NULL));
}
