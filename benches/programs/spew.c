/* spew MIB: prints that much in lines of 100 bytes, through stdio as most programs do. */
#include "bench.h"

int main(int argc, char **argv)
{
	char line[100] = "";
	REQUIRE(argc == 2);
	memset(line, 'o', sizeof line - 1);
	for (long left = (atol(argv[1]) << 20) / sizeof line; left > 0; left--) REQUIRE(puts(line) >= 0);
}
