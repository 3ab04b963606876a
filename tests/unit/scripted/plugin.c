/* A plugin file that offers whatever the test program has put in offered_backend. */
#include "scripted/transport.h"

const struct kvf_backend_ops *kvf_plugin_v1(void)
{
    if (!offered_backend)
        kvf_set_error("it has nothing to offer");
    return offered_backend;
}
