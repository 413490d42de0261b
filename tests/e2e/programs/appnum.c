/* appnum: prints the MPI_APPNUM of every rank on one line. */
#include "check.h"

int main(int argc, char **argv)
{
    int rank, size, found, *appnum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &appnum, &found);
    CHECK(found);
    int all[size];
    MPI_Gather(appnum, 1, MPI_INT, all, 1, MPI_INT, 0, MPI_COMM_WORLD);
    for (int i = 0; rank == 0 && i < size; i++) printf("%d%c", all[i], i + 1 < size ? ' ' : '\n');
    MPI_Finalize();
    return 0;
}
