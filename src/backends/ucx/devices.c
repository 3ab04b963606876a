#include "backends/ucx/ucx.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <uct/api/uct.h>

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

static void list_component(uct_component_h component, struct writer *lines)
{
    uct_component_attr_t about = {.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT};
    if (uct_component_query(component, &about) != UCS_OK || !about.md_resource_count)
        return;
    about.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
    about.md_resources = calloc(about.md_resource_count, sizeof *about.md_resources);
    lines->failed |= !about.md_resources;
    if (about.md_resources && uct_component_query(component, &about) == UCS_OK) {
        for (unsigned i = 0; i < about.md_resource_count; i++)
            list_domain(component, about.md_resources[i].md_name, lines);
    }
    free(about.md_resources);
}

kvf_status ucx_list_devices(char **text_out)
{
    uct_component_h *components;
    unsigned count;
    ucs_status_t result = uct_query_components(&components, &count);
    if (result != UCS_OK)
        return FAIL_UCX(result, "list its components");
    struct writer lines = {0};
    for (unsigned i = 0; i < count; i++)
        list_component(components[i], &lines);
    uct_release_component_list(components);
    return writer_take_text(&lines, text_out);
}

bool host_has_rdma_device(void)
{
    DIR *directory = opendir("/sys/class/infiniband");
    if (!directory)
        return false;
    const struct dirent *entry;
    while ((entry = readdir(directory)) && entry->d_name[0] == '.') {
    }
    closedir(directory);
    return entry != NULL;
}
