#include <librpma.h>

/* The original's header and library both lack this call. */
int main(void) { return rpma_conn_completion_wait(NULL) == RPMA_E_INVAL ? 0 : 1; }
