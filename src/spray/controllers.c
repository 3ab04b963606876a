#include "spray/controller.h"

#include "base/util.h"

#include <string.h>

const struct spray_controller *spray_controller_named(const char *name)
{
    static const struct spray_controller *const all[] = {&swift_controller, &timely_controller,
                                                         &eqds_controller};
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        if (strcmp(all[i]->name, name) == 0)
            return all[i];
    }
    return NULL;
}
