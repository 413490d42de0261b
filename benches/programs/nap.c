/* Holds a slot for a second, and prints when it began and ended, in microseconds. */
#include "bench.h"

int main(void)
{
	long long start = now_us();
	sleep(1);
	printf("%lld %lld\n", start, now_us());
}
