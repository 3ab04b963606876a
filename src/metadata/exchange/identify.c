#include "metadata/exchange/identify.h"

#include "base/error.h"
#include "metadata/blob.h"

#include <stdlib.h>

kvf_status identify_blob(struct kvf_bytes encoded, const char *peer, uint64_t *instance_out)
{
    struct blob *blob = calloc(1, sizeof *blob);
    if (!blob)
        return FAIL_NO_MEMORY("metadata");
    kvf_status status = blob_parse(encoded, blob);
    if (!status && strcmp(blob->name, peer) != 0)
        status = KVF_FAIL(KVF_ERR_NOT_FOUND, "the agent found there is named '%s'", blob->name);
    if (!status)
        *instance_out = blob->instance;
    free(blob);
    return status;
}
