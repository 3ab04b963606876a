/* nixl_xfer_handle and nixl_prepped_dlist_handle: each owns one number of a low-level agent. They
 * are written in C because every request makes, releases and drops one. */
#ifndef KVFERRY_PYTHON_NIXL_HANDLE_H
#define KVFERRY_PYTHON_NIXL_HANDLE_H

#include "limited_api.h"

bool handle_types_add(PyObject *module);

#endif
