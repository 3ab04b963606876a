/* Which UCX was loaded, the devices that it drives, and the RDMA cards that it does not. */
#include "backends/ucx/ucx.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <uct/api/uct.h>

static char library_description[PATH_MAX + 64];

static void describe_library(void)
{
    /* The string lies in libucp for certain. A function's address might be that of a stub. */
    const char *version = ucp_get_version_string();
    Dl_info library;
    char path[PATH_MAX];
    bool found = dladdr(version, &library) && realpath(library.dli_fname, path);
    snprintf(library_description, sizeof library_description, "%s (%s)", version,
             found ? path : "path unknown");
}

const char *ucx_describe_library(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, describe_library);
    return library_description;
}

bool ucx_is_at_least(unsigned minor)
{
    unsigned version[3];
    ucp_get_version(&version[0], &version[1], &version[2]);
    return version[0] > 1 || version[1] >= minor;
}

static void list_domain(uct_component_h component, const char *name, struct writer *lines)
{
    uct_md_config_t *config;
    uct_md_h domain;
    if (uct_md_config_read(component, NULL, NULL, &config) != UCS_OK)
        return;
    ucs_status_t result = uct_md_open(component, name, config, &domain);
    uct_config_release(config);
    if (result != UCS_OK)
        return;

    uct_tl_resource_desc_t *resources;
    unsigned count;
    if (uct_md_query_tl_resources(domain, &resources, &count) == UCS_OK) {
        for (unsigned i = 0; i < count; i++) {
            char line[UCT_DEVICE_NAME_MAX + UCT_TL_NAME_MAX + 4];
            snprintf(line, sizeof line, "%s %s\n", resources[i].dev_name, resources[i].tl_name);
            write_raw(lines, line, strlen(line));
        }
        uct_release_tl_resource_list(resources);
    }
    uct_md_close(domain);
}

struct survey {
    const char *domain; /* the only one to open, or NULL for all */
    bool has_verbs, found_domain;
    struct writer lines;
};

static void survey_component(uct_component_h component, struct survey *survey)
{
    uct_component_attr_t about = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME |
                                                UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT};
    if (uct_component_query(component, &about) != UCS_OK)
        return;
    survey->has_verbs |= strcmp(about.name, "ib") == 0;
    if (!about.md_resource_count)
        return;
    about.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
    about.md_resources = calloc(about.md_resource_count, sizeof *about.md_resources);
    survey->lines.failed |= !about.md_resources;
    if (about.md_resources && uct_component_query(component, &about) == UCS_OK) {
        for (unsigned i = 0; i < about.md_resource_count; i++) {
            const char *name = about.md_resources[i].md_name;
            if (survey->domain && strcmp(name, survey->domain) != 0)
                continue;
            survey->found_domain = true;
            list_domain(component, name, &survey->lines);
        }
    }
    free(about.md_resources);
}

static ucs_status_t take_survey(struct survey *survey)
{
    uct_component_h *components;
    unsigned count;
    ucs_status_t result = uct_query_components(&components, &count);
    if (result != UCS_OK)
        return result;
    for (unsigned i = 0; i < count; i++)
        survey_component(components[i], survey);
    uct_release_component_list(components);
    return UCS_OK;
}

static bool has_active_port(const char *card)
{
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, RDMA_CARDS "/%s/ports/*/state", card);
    glob_t states = {0};
    bool active = false;
    bool listed = glob(pattern, 0, NULL, &states) == 0;
    for (size_t i = 0; listed && !active && i < states.gl_pathc; i++) {
        FILE *file = fopen(states.gl_pathv[i], "re");
        if (!file)
            continue;
        char state[32];
        active = fgets(state, sizeof state, file) && strstr(state, "ACTIVE");
        fclose(file);
    }
    globfree(&states);
    return active;
}

/* UCX names a card's memory domain after the card. */
static const char *why_undriven(const char *card)
{
    struct survey survey = {.domain = card};
    bool surveyed = take_survey(&survey) == UCS_OK && !survey.lines.failed;
    free(survey.lines.data);
    if (!surveyed || survey.lines.length)
        return NULL;
    if (!survey.has_verbs)
        return "it has no verbs module, or cannot load it. Install kvferry's release wheel, or "
               "choose a UCX with verbs in KVFERRY_UCX";
    if (!survey.found_domain)
        return "its libibverbs has no provider for the card, or /dev/infiniband is not accessible";
    return "it finds no transport on the card. Check `ulimit -l`; iWARP is not supported";
}

static void check_cards(void)
{
    glob_t cards = {0};
    bool listed = glob(RDMA_CARDS "/*", 0, NULL, &cards) == 0;
    for (size_t i = 0; listed && i < cards.gl_pathc; i++) {
        const char *card = cards.gl_pathv[i] + strlen(RDMA_CARDS "/");
        const char *why = has_active_port(card) ? why_undriven(card) : NULL;
        if (why)
            kvf_log(KVF_LOG_WARN, "UCX %s cannot drive the RDMA card %s: %s",
                    ucx_describe_library(), card, why);
    }
    globfree(&cards);
}

void ucx_warn_of_undriven_cards(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, check_cards);
}

kvf_status ucx_list_devices(char **text_out)
{
    ucx_warn_of_undriven_cards();
    struct survey survey = {.domain = NULL};
    ucs_status_t result = take_survey(&survey);
    if (result != UCS_OK)
        return FAIL_UCX(result, "list its components");
    return writer_take_text(&survey.lines, text_out);
}

static bool any_path_matches(const char *pattern)
{
    glob_t paths = {0};
    bool found = glob(pattern, 0, NULL, &paths) == 0;
    globfree(&paths);
    return found;
}

bool host_has_rdma_device(void)
{
    return any_path_matches(RDMA_CARDS "/*");
}

bool host_has_efa(void)
{
    return any_path_matches("/sys/bus/pci/drivers/efa/*:*");
}
