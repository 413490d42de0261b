/* Helpers shared by the benchmarks. Collective times compare CLOCK_MONOTONIC across ranks,
 * which is valid only while all "nodes" share one kernel. */
#pragma once
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define VALUE_LEN 200
#define MAX_ITERS 10
#define LOOP_FENCES 10 /* barrier_loop: mean of this many data-less fences in a row, on rank 0's clock alone */
#define REQUIRE(c) do { if (!(c)) { fprintf(stderr, "FAIL %s:%d: %s\n", __FILE__, __LINE__, #c); exit(1); } } while (0)

static inline long long now_us(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000000LL + t.tv_nsec / 1000;
}

/* 200 hex digits that depend on rank and round, and compress no better than a real address. */
static inline void value_for(char out[VALUE_LEN + 1], int rank, int round)
{
	unsigned long long x = (rank + 1) * 0x9e3779b97f4a7c15ULL + round * 0xd1b54a32d192ed03ULL;
	for (int i = 0; i < VALUE_LEN; i++) {
		if (i % 8 == 0) x = x * 6364136223846793005ULL + 1442695040888963407ULL;
		out[i] = "0123456789abcdef"[(x >> (32 + 4 * (i % 8))) & 15];
	}
	out[VALUE_LEN] = 0;
}

static inline int by_value(const void *a, const void *b)
{
	double x = *(const double *)a, y = *(const double *)b;
	return (x > y) - (x < y);
}

static inline void report(const char *name, double us) { printf("%s %.3f\n", name, us / 1000); }

static inline double median(double *v, int n)
{
	qsort(v, n, sizeof *v, by_value);
	return (v[(n - 1) / 2] + v[n / 2]) / 2;
}

/* One rank's time stamps for one round. */
enum { FENCE_IN, FENCE_OUT, BARRIER_IN, BARRIER_OUT, GET_OUT, STAMPS };

/* Folds every rank's stamps into the latest and earliest of each. */
struct extremes { long long last[MAX_ITERS][STAMPS], first[MAX_ITERS][STAMPS]; };

static inline void fold(struct extremes *e, int round, int stamp, long long t)
{
	if (t > e->last[round][stamp]) e->last[round][stamp] = t;
	if (!e->first[round][stamp] || t < e->first[round][stamp]) e->first[round][stamp] = t;
}

/* fence, barrier: last rank in to last rank out, so launch skew is not counted.
 * get_all: first rank starts to last rank done. cycle: one whole round. Round 0 is reported apart. */
static inline void report_rounds(struct extremes *e, int iters)
{
	double fence[MAX_ITERS], barrier[MAX_ITERS], get[MAX_ITERS], cycle[MAX_ITERS];
	for (int i = 0; i < iters; i++) {
		fence[i] = e->last[i][FENCE_OUT] - e->last[i][FENCE_IN];
		barrier[i] = e->last[i][BARRIER_OUT] - e->last[i][BARRIER_IN];
		get[i] = e->last[i][GET_OUT] - e->first[i][BARRIER_OUT];
		cycle[i] = e->last[i][GET_OUT] - e->last[i][FENCE_IN];
	}
	report("fence_first", fence[0]);
	report("barrier_first", barrier[0]);
	report("get_all_first", get[0]);
	report("cycle_first", cycle[0]);
	report("fence", median(fence + 1, iters - 1));
	report("barrier", median(barrier + 1, iters - 1));
	report("get_all", median(get + 1, iters - 1));
	report("cycle", median(cycle + 1, iters - 1));
}

/* Says `word`, and waits for a line on standard input, so that the driver can look at the job. */
static inline void pause_at(const char *word)
{
	puts(word);
	fflush(stdout);
	for (int c = 0; c != '\n' && c != EOF;) c = getchar();
}
