/* A manager spawns a worker for each free slot of the allocation, and together they compute pi.
 *
 *     mpicc -o spawn spawn.c
 *     salloc -N2 -n4 srun --mpi=brood -N1 -n1 ./spawn
 */
#include <mpi.h>
#include <stdio.h>

enum { INTERVALS = 1000000 };

static void manage(const char *program)
{
    char host[MPI_MAX_PROCESSOR_NAME];
    int length, known, *slots;
    double pi = 0;
    MPI_Comm workers;

    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_UNIVERSE_SIZE, &slots, &known);
    int count = known && *slots > 1 ? *slots - 1 : 1;
    MPI_Get_processor_name(host, &length);
    printf("manager on %s: spawning %d workers\n", host, count);
    MPI_Comm_spawn(program, MPI_ARGV_NULL, count, MPI_INFO_NULL, 0, MPI_COMM_SELF, &workers,
                   MPI_ERRCODES_IGNORE);

    for (int worker = 0; worker < count; worker++) {
        double part;
        MPI_Recv(host, sizeof host, MPI_CHAR, worker, 0, workers, MPI_STATUS_IGNORE);
        MPI_Recv(&part, 1, MPI_DOUBLE, worker, 0, workers, MPI_STATUS_IGNORE);
        printf("worker %d on %s: %.6f\n", worker, host, part);
        pi += part;
    }
    printf("pi is about %.6f\n", pi);
    MPI_Comm_disconnect(&workers);
}

/* Integrates 4 / (1 + x^2) over this worker's share of [0, 1]. */
static void work(MPI_Comm manager)
{
    char host[MPI_MAX_PROCESSOR_NAME];
    int length, rank, size;
    double part = 0;

    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (long i = (long)INTERVALS * rank / size; i < (long)INTERVALS * (rank + 1) / size; i++) {
        double x = (i + 0.5) / INTERVALS;
        part += 4 / (1 + x * x) / INTERVALS;
    }
    MPI_Get_processor_name(host, &length);
    MPI_Send(host, length + 1, MPI_CHAR, 0, 0, manager);
    MPI_Send(&part, 1, MPI_DOUBLE, 0, 0, manager);
    MPI_Comm_disconnect(&manager);
}

int main(int argc, char **argv)
{
    MPI_Comm parent;
    MPI_Init(&argc, &argv);
    MPI_Comm_get_parent(&parent);
    if (parent == MPI_COMM_NULL)
        manage(argv[0]);
    else
        work(parent);
    MPI_Finalize();
    return 0;
}
