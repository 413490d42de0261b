/* Puts one 200 B key a rank, fences, gets them all, and holds still for the driver. */
#include "pmix_util.h"

int main(void)
{
	char text[VALUE_LEN + 1];
	start();
	value_for(text, me.rank, 0);
	publish("addr", text);
	REQUIRE(fence(true) == PMIX_SUCCESS);
	for (int r = 0; r < size; r++) get_and_check(r, "addr", 0);
	REQUIRE(fence(false) == PMIX_SUCCESS);
	if (me.rank == 0) pause_at("holding");
	REQUIRE(fence(false) == PMIX_SUCCESS && PMIx_Finalize(NULL, 0) == PMIX_SUCCESS);
}
