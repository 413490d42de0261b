/* Prints into how many parts Open MPI splits the world, by socket and by core. */
#include "check.h"

static void count(const char *name, int type)
{
    int rank, leads, parts;
    MPI_Comm part;
    MPI_Comm_split_type(MPI_COMM_WORLD, type, 0, MPI_INFO_NULL, &part);
    MPI_Comm_rank(part, &rank);
    leads = rank == 0;
    MPI_Allreduce(&leads, &parts, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%s %d\n", name, parts);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
#ifdef OPEN_MPI
    count("sockets", OMPI_COMM_TYPE_SOCKET);
    count("cores", OMPI_COMM_TYPE_CORE);
#else
    count("nodes", MPI_COMM_TYPE_SHARED);
#endif
    return MPI_Finalize();
}
