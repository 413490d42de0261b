/* Times spawns of one child at a time, from the request until the child has initialised. The child
 * says so on a FIFO in the working directory. */
#pragma once
#include "bench.h"
#include <fcntl.h>
#include <sys/stat.h>

/* In the child. */
static void announce(const char *fifo)
{
	int fd = open(fifo, O_WRONLY);
	REQUIRE(fd >= 0 && write(fd, "", 1) == 1);
}

/* In the parent. `spawn` starts `program` with the arguments `child` and `fifo`. */
static void time_spawns(int count, void (*spawn)(char *program, char *fifo))
{
	char *program = realpath("/proc/self/exe", NULL), *fifo, byte;
	REQUIRE(program && asprintf(&fifo, "%s/ready-%d", getcwd(NULL, 0), getpid()) > 0);
	REQUIRE(mkfifo(fifo, 0600) == 0);
	int fd = open(fifo, O_RDWR | O_CLOEXEC);
	double took[count];
	for (int turn = 0; turn < count; turn++) {
		long long start = now_us();
		spawn(program, fifo);
		REQUIRE(read(fd, &byte, 1) == 1);
		took[turn] = now_us() - start;
		usleep(30000); /* So that this child's end does not count in the next one's time. */
	}
	unlink(fifo);
	report("spawn_ready", median(took, count));
}
