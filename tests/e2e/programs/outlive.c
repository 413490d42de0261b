/* The last rank dies. The others no longer need it, and finish their own work one after another. */
#include "check.h"

int main(int argc, char **argv)
{
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Barrier(MPI_COMM_WORLD);
    usleep(200000);
    if (rank == size - 1) _exit(3);
    usleep(300000 + 1200000 * rank);
    puts("ok");
    fflush(stdout);
    return MPI_Finalize();
}
