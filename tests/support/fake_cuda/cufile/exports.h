/* Our declarations are checked against NVIDIA's header, so they serve the fake driver too. */
#ifndef KVF_TESTS_FAKE_CUFILE_EXPORTS_H
#define KVF_TESTS_FAKE_CUFILE_EXPORTS_H

#include "backends/file/cufile.h"

#define DECLARE(result, ours, symbol, parameters) KVF_API result symbol parameters;
GDS_CALLS(DECLARE)

#endif
