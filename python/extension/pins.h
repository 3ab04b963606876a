/* What becomes of the buffers in an agent's `pinned` when it closes. */
#ifndef KVFERRY_PYTHON_PINS_H
#define KVFERRY_PYTHON_PINS_H

#include "agent.h"

/* Call it before closing, which does not wait for peers that have mapped GPU memory. Deregisters
 * the pinned GPU buffers or, failing that, keeps them alive for good. It never raises. */
void pins_recall(struct agent *agent);

#endif
