/* hangs NAME: three ranks that hang in one of the usual ways. A comment that starts with @ names its line. */
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline, noclone))
#define WORLD MPI_COMM_WORLD

static int rank, one = 1, sum;
static volatile int converged;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

NOINLINE static void wait_for_input(void)
{
    while (access("go", F_OK)) usleep(20000); /* @input */
}

static inline __attribute__((always_inline)) void iterate(void)
{
    while (!converged) {} /* @loop */
}

NOINLINE static void solve(void)
{
    iterate(); /* @iterate */
}

NOINLINE static void write_log(int signal)
{
    converged = signal + pthread_mutex_lock(&lock); /* @relock */
}

NOINLINE static void checkpoint(void)
{
    signal(SIGUSR1, write_log);
    pthread_mutex_lock(&lock);
    converged = raise(SIGUSR1); /* @raise */
}

NOINLINE static void combine(void *in, void *out, int *length, MPI_Datatype *type)
{
    for (;;) pause(); /* @combine */
}

NOINLINE static void *listen_for_work(void *unused)
{
    MPI_Recv(&sum, 1, MPI_INT, 0, 7, WORLD, MPI_STATUS_IGNORE); /* @listen */
    return unused;
}

int main(int argc, char **argv)
{
    int provided;
    pthread_t thread;
    MPI_Comm copy;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_dup(WORLD, &copy);
    const char *name = argv[1];

    if (!strcmp(name, "input") && rank == 1) wait_for_input(); /* @wait */
    if (!strcmp(name, "loop") && rank == 2) solve(); /* @solve */
    if (!strcmp(name, "handler") && rank == 0) checkpoint(); /* @checkpoint */
    if (!strcmp(name, "collectives") && rank == 2) MPI_Barrier(copy); /* @barrier */
    if (!strcmp(name, "receives") && rank == 0) MPI_Recv(&sum, 1, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE); /* @left */
    if (!strcmp(name, "receives") && rank == 1) MPI_Probe(0, 0, WORLD, MPI_STATUS_IGNORE); /* @right */
    if (!strcmp(name, "callback") && rank == 1) {
        MPI_Op operation;
        MPI_Op_create(combine, 1, &operation);
        MPI_Reduce_local(&one, &sum, 1, MPI_INT, operation); /* @local */
    }
    if (!strcmp(name, "thread") && rank == 2) {
        pthread_create(&thread, NULL, listen_for_work, NULL);
        pthread_join(thread, NULL); /* @join */
    }
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, WORLD); /* @sum */
    MPI_Finalize();
    return sum != 3;
}
