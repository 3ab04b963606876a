#include "resources.h"

#include "support/testing.h"

#include <dirent.h>
#include <inttypes.h>

#define FEWEST_SAMPLES 10
#define MIN_JUDGED_MS 60000

static const struct {
    const char *name;
    uint64_t slack; /* for connections that come and go */
} kinds[RESOURCES] = {{"KiB resident", 8 * KIB}, {"descriptors", 8}, {"threads", 0}};

void resources_init(struct resources *resources, unsigned seconds)
{
    *resources = (struct resources){.duration_ms = (uint64_t)seconds * 1000};
}

static uint64_t count_entries(pid_t pid, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    DIR *folder = opendir(path);
    uint64_t count = 0;
    if (!folder)
        return 0;
    for (struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

static uint64_t resident_kib(pid_t pid)
{
    char line[256];
    snprintf(line, sizeof line, "/proc/%d/status", pid);
    FILE *status = fopen(line, "re");
    uint64_t kib = 0;
    if (!status)
        return 0;
    while (fgets(line, sizeof line, status)) {
        if (strncmp(line, "VmRSS:", 6) == 0)
            kib = strtoull(line + 6, NULL, 10);
    }
    fclose(status);
    return kib;
}

void resources_sample(struct resources *resources, pid_t pid, uint64_t elapsed_ms)
{
    const size_t most = COUNT_OF(resources->samples[0]);
    size_t at = resources->count;
    if (resources->duration_ms < MIN_JUDGED_MS || at == most ||
        elapsed_ms < resources->duration_ms * at / most)
        return;
    resources->samples[RESIDENT_KIB][at] = resident_kib(pid);
    resources->samples[DESCRIPTORS][at] = count_entries(pid, "fd");
    resources->samples[THREADS][at] = count_entries(pid, "task");
    resources->count++;
}

static int compare(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

bool resources_stayed_flat(struct resources *resources, unsigned member)
{
    const size_t per_quarter = resources->count / QUARTERS;
    bool flat = true;
    for (size_t kind = 0; per_quarter >= FEWEST_SAMPLES && kind < RESOURCES; kind++) {
        uint64_t medians[QUARTERS];
        printf("  member%u, %s in each quarter:", member, kinds[kind].name);
        for (size_t quarter = 0; quarter < QUARTERS; quarter++) {
            uint64_t *samples = resources->samples[kind] + quarter * per_quarter;
            qsort(samples, per_quarter, sizeof *samples, compare);
            medians[quarter] = samples[per_quarter / 2];
            printf(" %" PRIu64, medians[quarter]);
        }
        bool grew = medians[QUARTERS - 1] > medians[1] + kinds[kind].slack;
        printf("%s\n", grew ? "  FAULT: a leak" : "");
        flat &= !grew;
    }
    return flat;
}
