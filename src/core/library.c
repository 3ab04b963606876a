#include <kvferry/kvferry.h>

#include <stdlib.h>

const char *kvf_version(void)
{
    return KVFERRY_VERSION;
}

void kvf_free(void *output)
{
    free(output);
}
