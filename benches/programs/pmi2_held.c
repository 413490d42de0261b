/* Spins until the file "enough" exists, and prints the longest time in ms for which it was stopped. That leaves out
 * the time for which it waited for a CPU. */
#include "bench.h"
#include <fcntl.h>
#include <slurm/pmi2.h>
#include <time.h>
#include <unistd.h>

static double clock_ms(clockid_t clock)
{
	struct timespec now;
	clock_gettime(clock, &now);
	return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static double queued_ms(int schedstat)
{
	char text[128] = "";
	double nanoseconds;
	REQUIRE(pread(schedstat, text, sizeof text - 1, 0) > 0 && sscanf(text, "%*f %lf", &nanoseconds) == 1);
	return nanoseconds / 1e6;
}

int main(void)
{
	int spawned, size, rank, appnum, schedstat = open("/proc/self/schedstat", O_RDONLY);
	double last = 0, longest = 0;
	REQUIRE(PMI2_Init(&spawned, &size, &rank, &appnum) == 0);
	puts("spinning");
	fflush(stdout);
	while (access("enough", F_OK)) {
		double queued = queued_ms(schedstat);
		double stopped = clock_ms(CLOCK_MONOTONIC) - clock_ms(CLOCK_THREAD_CPUTIME_ID) - queued;
		if (queued_ms(schedstat) != queued) continue;
		if (last && stopped - last > longest) longest = stopped - last;
		last = stopped;
	}
	printf("%.2f\n", longest);
	REQUIRE(PMI2_Finalize() == 0);
}
