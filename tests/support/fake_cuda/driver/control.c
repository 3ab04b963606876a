/* Settings and counters. */
#include "internal.h"

#include <ctype.h>
#include <stdio.h>

#define INITIAL(name, initial) .name = (initial),
struct settings settings = {SETTINGS(INITIAL)};
struct counters counters;

#define KNOB(name, initial) {#name, &settings.name, false},
static struct knob {
    const char *name;
    atomic_long *value;
    bool set_by_call;
} knobs[] = {SETTINGS(KNOB)};

static _Noreturn void refuse(const char *problem, const char *name)
{
    fprintf(stderr, "fake CUDA driver: %s: %s\n", problem, name);
    abort();
}

void read_environment(void)
{
    if (initialised)
        return;
    for (struct knob *knob = knobs; knob < knobs + COUNT_OF(knobs); knob++) {
        char variable[64], *end;
        snprintf(variable, sizeof variable, "FAKE_CUDA_%s", knob->name);
        for (char *letter = variable; *letter; letter++)
            *letter = (char)toupper(*letter);
        const char *text = getenv(variable);
        if (!text || knob->set_by_call)
            continue;
        *knob->value = strtol(text, &end, 10);
        if (end == text || *end)
            refuse("not a number", variable);
    }
}

void fake_cuda_set(const char *setting, long value)
{
    LOCK();
    for (struct knob *knob = knobs; knob < knobs + COUNT_OF(knobs); knob++)
        if (strcmp(knob->name, setting) == 0) {
            *knob->value = value;
            knob->set_by_call = true;
            queues_wake();
            return;
        }
    refuse("no such setting", setting);
}

long fake_cuda_count(const char *counter)
{
    LOCK();
    counters.device_bytes = (long)physical_used(-1);
#define ANSWER(name)                                                                               \
    if (strcmp(counter, #name) == 0)                                                               \
        return counters.name;
    COUNTERS(ANSWER)
    refuse("no such counter", counter);
}
