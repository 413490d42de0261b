/* Makes ./started once every rank is up, and waits to be killed. */
#include "check.h"

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(!fclose(fopen("started", "a")));
    for (;;) pause();
}
