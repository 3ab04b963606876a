/* kvferry's own variables and configuration file, and the store that they name. */
#include <kvferry/exchange.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "doctor/checks.h"
#include "doctor/findings.h"

#define PREFIX "KVFERRY_"
#define STORE_TIMEOUT_MS 1500

bool list_has(const char *list, const char *word)
{
    for (const char *at = list; *(at += strspn(at, ", "));) {
        size_t length = strcspn(at, ", ");
        if (length == strlen(word) && strncasecmp(at, word, length) == 0)
            return true;
        at += length;
    }
    return false;
}

bool describe_backend(size_t index, struct kvf_backend_info *info)
{
    *info = (struct kvf_backend_info){.size = sizeof *info};
    return kvf_backend_describe(index, info) == KVF_OK;
}

static bool is_setting(const char *name)
{
    struct kvf_option_info setting = {.size = sizeof setting};
    for (size_t i = 0; kvf_setting_describe(i, &setting) == KVF_OK; i++) {
        if (strcmp(name, setting.name) == 0)
            return true;
    }
    return false;
}

static bool is_backend_option(const char *name)
{
    struct kvf_backend_info backend;
    for (size_t i = 0; describe_backend(i, &backend); i++) {
        size_t length = strlen(backend.name);
        if (strncasecmp(name, backend.name, length) != 0 || name[length] != '_')
            continue;
        if (backend.unavailable)
            return true;
        struct kvf_option_info option = {.size = sizeof option};
        for (size_t j = 0; kvf_backend_option(backend.name, j, &option) == KVF_OK; j++) {
            if (strcasecmp(name + length + 1, option.name) == 0)
                return true;
        }
    }
    return false;
}

/* Reports get pasted into public places. */
static bool is_confidential(const char *name, const char *value)
{
    return strstr(name, "SECRET") || strstr(name, "KEY") || strstr(name, "TOKEN") ||
           strstr(name, "PASS") || strchr(value, '@');
}

static void check_variable(const char *entry)
{
    bool is_ours = strncmp(entry, PREFIX, strlen(PREFIX)) == 0;
    const char *sign = strchr(entry, '=');
    if (!sign || (!is_ours && strncmp(entry, "NIXL_", strlen("NIXL_")) != 0))
        return;
    char name[128];
    snprintf(name, sizeof name, "%.*s", (int)(sign - entry), entry);
    const char *rest = name + strlen(PREFIX);
    if (is_ours && (strpbrk(rest, "abcdefghijklmnopqrstuvwxyz") ||
                    !(is_setting(name) || is_backend_option(rest)))) {
        report(WARNING, "%s is set, but kvferry has no such setting", name);
        advise("Check its spelling; `kvferry info` lists the backends' options");
    } else {
        report(FINE, "%s=%s", name, is_confidential(name, sign + 1) ? "(hidden)" : sign + 1);
    }
}

bool is_set(const char *name)
{
    char *value = NULL;
    bool has_value = kvf_setting(name, &value) == KVF_OK && value && *value;
    kvf_free(value);
    return has_value;
}

static void check_costly_settings(void)
{
    static const struct {
        const char *name, *effect; /* of no, or 0 */
    } costly[] = {
        {"KVFERRY_SAME_HOST", "sends transfers within this host through the network"},
        {"KVFERRY_CUDA_IPC", "sends GPU memory within this host through host memory"},
        {"KVFERRY_STALL_TIMEOUT_MS", "lets a request to a frozen peer wait for ever"},
    };
    for (size_t i = 0; i < sizeof costly / sizeof *costly; i++) {
        uint64_t value = 0;
        if (kvf_setting_number(costly[i].name, &value) == KVF_OK && !value) {
            report(WARNING, "%s %s", costly[i].name, costly[i].effect);
            advise("Unset it, unless that is meant");
        }
    }
    if (!is_set("KVFERRY_SECRET")) {
        report(NOTE, "no secret is set, so whoever gets an agent's metadata can use its memory");
        advise("On a shared network, give every agent the same KVFERRY_SECRET");
    }
}

/* A store that says it has no such agent has answered. Nothing is written to it. */
static void check_store(kvf_exchange *exchange)
{
    static const char nobody[] = "kvferry-doctor-nobody";
    const char *variable =
        is_set("NIXL_ETCD_ENDPOINTS") ? "NIXL_ETCD_ENDPOINTS" : "NIXL_TCPSTORE_ENDPOINT";
    if (!is_set(variable))
        return;
    kvf_status status = kvf_exchange_fetch(exchange, nobody, NULL, 0, NULL);
    if (status == KVF_OK)
        status = kvf_exchange_wait(exchange, nobody, -1);
    if (status == KVF_OK || status == KVF_ERR_NOT_FOUND) {
        findings_ignore(kvf_last_error());
        report(FINE, "the store in %s answers", variable);
    } else {
        report(FAILURE, "the store in %s does not answer: %s", variable, kvf_last_error());
        advise("Start it, correct its address, or open its port in the firewall");
    }
}

void check_settings(void)
{
    for (char **entry = environ; *entry; entry++)
        check_variable(*entry);

    kvf_agent *agent = NULL;
    kvf_exchange *exchange = NULL;
    struct kvf_agent_opts agent_opts = {.size = sizeof agent_opts, .flags = KVF_AGENT_NO_BACKENDS};
    struct kvf_exchange_opts opts = {.size = sizeof opts, .fetch_timeout_ms = STORE_TIMEOUT_MS};
    if (kvf_agent_create("kvferry-doctor", &agent_opts, &agent) == KVF_OK &&
        kvf_exchange_create(agent, &opts, &exchange) == KVF_OK) {
        report(FINE, "an agent starts with these settings");
        check_costly_settings();
        check_store(exchange);
    } else {
        report(FAILURE, "no agent can start: %s", kvf_last_error());
        advise("Correct that setting, or remove it");
    }
    kvf_exchange_destroy(exchange);
    if (agent)
        kvf_agent_destroy(agent);
}
