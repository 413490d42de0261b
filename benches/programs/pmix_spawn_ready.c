/* pmix_spawn_ready COUNT: one rank times its spawns; see spawn_clock.h. */
#include "pmix_util.h"
#include "spawn_clock.h"

static void spawn(char *program, char *fifo)
{
	char *words[] = { program, "child", fifo, NULL };
	pmix_app_t child = { .cmd = program, .argv = words, .cwd = "/", .maxprocs = 1 };
	pmix_nspace_t name;
	REQUIRE(PMIx_Spawn(NULL, 0, &child, 1, name) == PMIX_SUCCESS);
}

int main(int argc, char **argv)
{
	REQUIRE(argc > 1);
	start();
	if (argc == 3) announce(argv[2]);
	else time_spawns(atoi(argv[1]), spawn);
	return PMIx_Finalize(NULL, 0);
}
