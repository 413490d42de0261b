/* checkpoint SECONDS: a parent and the two children that it spawns run until SIGTERM. Each rank then takes that
 * long to write saved.NAME, with how many SIGTERMs it has had, and all finalize. */
#include "check.h"
#include <signal.h>

static volatile sig_atomic_t terms;

static void count(int signal)
{
    (void)signal;
    terms++;
}

static void note(const char *what, int is_child, int rank)
{
    char name[64];
    snprintf(name, sizeof name, "%s.%s%d", what, is_child ? "child" : "parent", rank);
    FILE *file = fopen(name, "w");
    fprintf(file, "%d\n", terms);
    fclose(file);
}

int main(int argc, char **argv)
{
    MPI_Comm parent, others;
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_get_parent(&parent);
    int is_child = parent != MPI_COMM_NULL;
    others = parent;
    if (!is_child)
        MPI_Comm_spawn(argv[0], argv + 1, 2, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &others, MPI_ERRCODES_IGNORE);
    signal(SIGTERM, count);
    note("up", is_child, rank);
    while (!terms)
        usleep(20000);
    for (double end = MPI_Wtime() + atof(argv[1]); MPI_Wtime() < end; usleep(200000))
        fputs("saving\n", stderr);
    MPI_Barrier(others);
    note("saved", is_child, rank);
    MPI_Comm_disconnect(&others);
    return MPI_Finalize();
}
