/* Our declarations are checked against NVIDIA's header, so they serve the stand-in too. */
#ifndef KVF_TESTS_STANDIN_CUFILE_EXPORTS_H
#define KVF_TESTS_STANDIN_CUFILE_EXPORTS_H

#include "backends/gds/cufile.h"

#define DECLARE(result, ours, symbol, parameters) KVF_API result symbol parameters;
GDS_CALLS(DECLARE)

#endif
