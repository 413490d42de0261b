/* A manager that replaces its dead workers. It has them square each number of its standard input, and prints the sum.
 * It needs Open MPI 5, whose calls return an error when a peer has died.
 *
 *     mpicc -o survivor survivor.c
 *     export OMPI_MCA_mpi_ft_enable=1 BROOD_ON_FAILURE=world
 *     seq 1000 | salloc -N2 -n4 srun --mpi=brood -N1 -n1 ./survivor
 *
 * Each worker is a world of its own, so its death ends nothing else. Kill one, and the sum is the same.
 */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

enum { WORKERS = 3, MOST_TRIES = 20 };
enum Tag { NUMBER, STOP };

struct Worker {
    MPI_Comm link; /* MPI_COMM_NULL while there is none */
    int is_busy;
    long long number;
};

static void work(MPI_Comm manager)
{
    for (;;) {
        long long number, square;
        MPI_Status status;
        MPI_Recv(&number, 1, MPI_LONG_LONG, 0, MPI_ANY_TAG, manager, &status);
        if (status.MPI_TAG == STOP) break;
        square = number * number;
        usleep(1000); /* Real work would take longer. */
        MPI_Send(&square, 1, MPI_LONG_LONG, 0, NUMBER, manager);
    }
    MPI_Comm_free(&manager);
}

/* Gives a worker its number. If it is dead, or dies as it starts, another takes its place. */
static void assign(struct Worker *worker, const char *program)
{
    for (int tries = 0; tries < MOST_TRIES; tries++) {
        if (worker->link == MPI_COMM_NULL) {
            MPI_Comm link;
            char *arguments[] = {"worker", NULL};
            if (MPI_Comm_spawn(program, arguments, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &link, MPI_ERRCODES_IGNORE))
                continue;
            worker->link = link;
        }
        if (MPI_Send(&worker->number, 1, MPI_LONG_LONG, 0, NUMBER, worker->link) == MPI_SUCCESS) return;
        MPI_Comm_free(&worker->link);
    }
    fprintf(stderr, "no worker lives long enough\n");
    MPI_Abort(MPI_COMM_WORLD, 1);
}

/* Only an answer that has arrived is counted, so each number counts once. */
static long long collect(struct Worker *worker, const char *program)
{
    long long square;
    while (MPI_Recv(&square, 1, MPI_LONG_LONG, 0, NUMBER, worker->link, MPI_STATUS_IGNORE) != MPI_SUCCESS) {
        MPI_Comm_free(&worker->link);
        assign(worker, program);
    }
    return square;
}

static void manage(const char *program)
{
    struct Worker workers[WORKERS];
    long long sum = 0;

    /* The workers' communicators inherit this. */
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    for (int i = 0; i < WORKERS; i++) workers[i] = (struct Worker){.link = MPI_COMM_NULL};
    do {
        for (int i = 0; i < WORKERS; i++) {
            workers[i].is_busy = scanf("%lld", &workers[i].number) == 1;
            if (workers[i].is_busy) assign(&workers[i], program);
        }
        for (int i = 0; i < WORKERS; i++)
            if (workers[i].is_busy) sum += collect(&workers[i], program);
    } while (workers[WORKERS - 1].is_busy);

    for (int i = 0; i < WORKERS; i++) {
        if (workers[i].link == MPI_COMM_NULL) continue;
        MPI_Send(NULL, 0, MPI_LONG_LONG, 0, STOP, workers[i].link);
        MPI_Comm_free(&workers[i].link);
    }
    printf("%lld\n", sum);
}

int main(int argc, char **argv)
{
    MPI_Comm manager;
    MPI_Init(&argc, &argv);
    MPI_Comm_get_parent(&manager);
    if (manager == MPI_COMM_NULL) manage(argv[0]);
    else work(manager);
    return MPI_Finalize();
}
