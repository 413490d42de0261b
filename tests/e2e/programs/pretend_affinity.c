/* Preloaded into a launcher that hwloc shows a made-up host of $CPUS CPUs. A process that binds itself is left as it
 * is, and its CPUs are written to the file $AFFINITIES/PID. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int sched_getaffinity(pid_t pid, size_t size, cpu_set_t *set)
{
	(void)pid;
	CPU_ZERO_S(size, set);
	for (int cpu = 0; cpu < atoi(getenv("CPUS")); cpu++)
		CPU_SET_S(cpu, size, set);
	return 0;
}

int sched_setaffinity(pid_t pid, size_t size, const cpu_set_t *set)
{
	char path[4096];
	snprintf(path, sizeof path, "%s/%d", getenv("AFFINITIES"), pid ? pid : getpid());
	FILE *file = fopen(path, "w");
	if (!file)
		return -1;
	for (size_t cpu = 0; cpu < 8 * size; cpu++)
		if (CPU_ISSET_S(cpu, size, set))
			fprintf(file, "%zu ", cpu);
	return fclose(file);
}
