/* Keeps the owners of registered buffers alive, so that no peer writes to freed memory.
 *
 * The extension's call that registers or deregisters also pins or unpins, because a signal handler
 * can raise between any two steps of Python code. */
#ifndef KVFERRY_PYTHON_PINS_H
#define KVFERRY_PYTHON_PINS_H

#include "agent.h"
#include "rows.h"

/* Returns a list with a key for each region. Files and objects need no pins, and get none. */
PyObject *pins_keys(kvf_mem_type type, const struct rows *rows);

/* Adds one pin to each region. `owners` is None, or a tuple with an owner or None for each.
 * `token` tells these pins from those of other registrations of the same regions. */
bool pins_add(struct agent *agent, PyObject *keys, PyObject *owners, PyObject *token);

/* Whether the first region has a pin with this token. */
bool pins_exist(const struct agent *agent, PyObject *keys, PyObject *token);

/* Takes one pin with this token from each region: one without an owner, if there is a choice.
 * Dropping an owner can run Python code. */
void pins_remove(struct agent *agent, PyObject *keys, PyObject *token);

/* Deregisters the pinned GPU buffers or, failing that, keeps them alive for good. It never raises.
 * Call it before closing, which does not wait for peers that have mapped GPU memory. */
void pins_deregister_gpu(struct agent *agent);

#endif
