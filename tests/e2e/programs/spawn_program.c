/* spawn_program PROGRAM [ARGUMENT...]: spawns one copy of any program, with errors fatal. */
#include "check.h"

int main(int argc, char **argv)
{
    MPI_Comm inter;
    MPI_Init(&argc, &argv);
    CHECK(argc >= 2);
    MPI_Comm_spawn(argv[1], argv + 2, 1, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &inter, MPI_ERRCODES_IGNORE);
    MPI_Comm_disconnect(&inter);
    MPI_Finalize();
    return 0;
}
