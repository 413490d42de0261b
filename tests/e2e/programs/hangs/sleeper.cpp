#include <unistd.h>

namespace ocean {
__attribute__((noinline)) void rest(int seconds)
{
    for (;;) sleep(seconds); // @rest
}
}

int main(int count, char **)
{
    ocean::rest(600 * count); // @main
}
