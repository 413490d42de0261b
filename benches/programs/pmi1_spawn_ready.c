/* pmi1_spawn_ready COUNT: one rank times its spawns; see spawn_clock.h. */
#include "pmi1_shim.h"
#include "spawn_clock.h"

static void spawn(char *program, char *fifo)
{
	REQUIRE(!pmi1_call("mcmd=spawn\nnprocs=1\nexecname=%s\ntotspawns=1\nspawnssofar=1\n"
			   "argcnt=2\narg1=child\narg2=%s\npreput_num=0\ninfo_num=0\nendcmd\n", program, fifo));
}

int main(int argc, char **argv)
{
	int spawned, size, rank, appnum;
	REQUIRE(argc > 1 && PMI2_Init(&spawned, &size, &rank, &appnum) == 0);
	if (argc == 3) announce(argv[2]);
	else time_spawns(atoi(argv[1]), spawn);
	return PMI2_Finalize();
}
