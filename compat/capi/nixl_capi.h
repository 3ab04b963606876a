/* The binary interface of NIXL's C wrapper. Function names, numbers and the two open structs are
 * NIXL's. Programs compile against NIXL's own header, so this one is not installed.
 *
 *  - Any thread may use an agent, its requests and its prepared lists. Other handles are plain
 *    containers: threads may share one for as long as none changes it.
 *  - `options` may be NULL. The caller frees a `void **` or `char **` output with free(). A const
 *    output belongs to its container.
 */
#ifndef KVF_CAPI_NIXL_CAPI_H
#define KVF_CAPI_NIXL_CAPI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum capi_status {
    CAPI_OK = 0,
    CAPI_IN_PROGRESS = 1,
    CAPI_INVALID = -1,
    CAPI_FAILED = -2, /* NIXL's "backend error", which stands for all that has no code */
    CAPI_WRONG_STATE = -3,
    CAPI_NO_TELEMETRY = -5,
    CAPI_NOT_FOUND = -6,
} capi_status;

/* The next two enums have the values of kvf_mem_type and kvf_op. */
typedef enum capi_mem_type {
    CAPI_DRAM,
    CAPI_VRAM,
    CAPI_BLOCK,
    CAPI_OBJECT,
    CAPI_FILE,
    CAPI_UNKNOWN_MEMORY,
} capi_mem_type;

typedef enum capi_op {
    CAPI_READ,
    CAPI_WRITE,
} capi_op;

typedef enum capi_cost_method {
    CAPI_COST_FROM_BACKEND,
} capi_cost_method;

struct capi_config {
    bool progress_thread;
    bool listen;
    int listen_port;
    int thread_sync;
    unsigned workers;
    uint64_t progress_delay_us;
    uint64_t listen_delay_us;
    bool telemetry;
};

struct capi_telemetry {
    uint64_t start_us;
    uint64_t post_us;
    uint64_t transfer_us;
    uint64_t bytes;
    uint64_t descriptors;
};

struct capi_agent;
struct capi_answers;
struct capi_backend;
struct capi_descs;
struct capi_iterator;
struct capi_mem_types;
struct capi_names;
struct capi_notifs;
struct capi_options;
struct capi_params;
struct capi_prepared;
struct capi_request;
struct capi_view;

#pragma GCC visibility push(default)

bool nixl_capi_is_stub(void);

/* ---- Agents ---- */

capi_status nixl_capi_create_agent(const char *name, struct capi_agent **agent_out);
capi_status nixl_capi_create_configured_agent(const char *name, const struct capi_config *config,
                                              struct capi_agent **agent_out);
capi_status nixl_capi_destroy_agent(struct capi_agent *agent);
capi_status nixl_capi_register_mem(struct capi_agent *agent, const struct capi_descs *regions,
                                   const struct capi_options *options);
capi_status nixl_capi_deregister_mem(struct capi_agent *agent, const struct capi_descs *regions,
                                     const struct capi_options *options);
capi_status nixl_capi_agent_make_connection(struct capi_agent *agent, const char *peer,
                                            const struct capi_options *options);

/* ---- Backends ---- */

capi_status nixl_capi_get_available_plugins(struct capi_agent *agent,
                                            struct capi_names **names_out);
capi_status nixl_capi_get_plugin_params(struct capi_agent *agent, const char *name,
                                        struct capi_mem_types **types_out,
                                        struct capi_params **params_out);
capi_status nixl_capi_create_backend(struct capi_agent *agent, const char *name,
                                     const struct capi_params *params,
                                     struct capi_backend **backend_out);
capi_status nixl_capi_get_backend_params(struct capi_agent *agent,
                                         const struct capi_backend *backend,
                                         struct capi_mem_types **types_out,
                                         struct capi_params **params_out);
capi_status nixl_capi_destroy_backend(struct capi_backend *backend);

capi_status nixl_capi_string_list_size(const struct capi_names *names, size_t *count_out);
capi_status nixl_capi_string_list_get(const struct capi_names *names, size_t index,
                                      const char **name_out);
capi_status nixl_capi_destroy_string_list(struct capi_names *names);

capi_status nixl_capi_mem_list_size(const struct capi_mem_types *types, size_t *count_out);
capi_status nixl_capi_mem_list_is_empty(const struct capi_mem_types *types, bool *empty_out);
capi_status nixl_capi_mem_list_get(const struct capi_mem_types *types, size_t index,
                                   capi_mem_type *type_out);
capi_status nixl_capi_destroy_mem_list(struct capi_mem_types *types);
capi_status nixl_capi_mem_type_to_string(capi_mem_type type, const char **name_out);

/* ---- Backend parameters ---- */

capi_status nixl_capi_create_params(struct capi_params **params_out);
capi_status nixl_capi_destroy_params(struct capi_params *params);
capi_status nixl_capi_params_add(struct capi_params *params, const char *key, const char *value);
capi_status nixl_capi_params_is_empty(const struct capi_params *params, bool *empty_out);
capi_status nixl_capi_params_create_iterator(const struct capi_params *params,
                                             struct capi_iterator **iterator_out);
capi_status nixl_capi_params_destroy_iterator(struct capi_iterator *iterator);
/* Past the end it sets only *more_out. */
capi_status nixl_capi_params_iterator_next(struct capi_iterator *iterator, const char **key_out,
                                           const char **value_out, bool *more_out);

/* ---- Options of a call ---- */

capi_status nixl_capi_create_opt_args(struct capi_options **options_out);
capi_status nixl_capi_destroy_opt_args(struct capi_options *options);
capi_status nixl_capi_opt_args_add_backend(struct capi_options *options,
                                           const struct capi_backend *backend);
capi_status nixl_capi_opt_args_set_notif_msg(struct capi_options *options, const void *data,
                                             size_t length);
capi_status nixl_capi_opt_args_get_notif_msg(const struct capi_options *options, void **data_out,
                                             size_t *length_out);
capi_status nixl_capi_opt_args_set_custom_param(struct capi_options *options, const void *data,
                                                size_t length);
capi_status nixl_capi_opt_args_get_custom_param(const struct capi_options *options, void **data_out,
                                                size_t *length_out);
capi_status nixl_capi_opt_args_set_has_notif(struct capi_options *options, bool notify);
capi_status nixl_capi_opt_args_get_has_notif(const struct capi_options *options, bool *notify_out);
capi_status nixl_capi_opt_args_set_skip_desc_merge(struct capi_options *options, bool skip);
capi_status nixl_capi_opt_args_get_skip_desc_merge(const struct capi_options *options,
                                                   bool *skip_out);
capi_status nixl_capi_opt_args_set_ip_addr(struct capi_options *options, const char *host);
capi_status nixl_capi_opt_args_set_port(struct capi_options *options, uint16_t port);

/* ---- Descriptor lists ---- */

capi_status nixl_capi_create_xfer_dlist(capi_mem_type type, struct capi_descs **list_out);
capi_status nixl_capi_destroy_xfer_dlist(struct capi_descs *list);
capi_status nixl_capi_xfer_dlist_add_desc(struct capi_descs *list, uintptr_t address, size_t length,
                                          uint64_t device);
capi_status nixl_capi_xfer_dlist_rem_desc(struct capi_descs *list, int index);
capi_status nixl_capi_xfer_dlist_resize(struct capi_descs *list, size_t count);
capi_status nixl_capi_xfer_dlist_clear(struct capi_descs *list);
capi_status nixl_capi_xfer_dlist_trim(struct capi_descs *list);
capi_status nixl_capi_xfer_dlist_get_type(const struct capi_descs *list, capi_mem_type *type_out);
capi_status nixl_capi_xfer_dlist_desc_count(const struct capi_descs *list, size_t *count_out);
capi_status nixl_capi_xfer_dlist_len(const struct capi_descs *list, size_t *count_out);
capi_status nixl_capi_xfer_dlist_is_empty(const struct capi_descs *list, bool *empty_out);
capi_status nixl_capi_xfer_dlist_print(const struct capi_descs *list);

capi_status nixl_capi_create_reg_dlist(capi_mem_type type, struct capi_descs **list_out);
capi_status nixl_capi_destroy_reg_dlist(struct capi_descs *list);
capi_status nixl_capi_reg_dlist_add_desc(struct capi_descs *list, uintptr_t address, size_t length,
                                         uint64_t device, const void *meta, size_t meta_length);
capi_status nixl_capi_reg_dlist_rem_desc(struct capi_descs *list, int index);
capi_status nixl_capi_reg_dlist_resize(struct capi_descs *list, size_t count);
capi_status nixl_capi_reg_dlist_clear(struct capi_descs *list);
capi_status nixl_capi_reg_dlist_trim(struct capi_descs *list);
capi_status nixl_capi_reg_dlist_get_type(const struct capi_descs *list, capi_mem_type *type_out);
capi_status nixl_capi_reg_dlist_desc_count(const struct capi_descs *list, size_t *count_out);
capi_status nixl_capi_reg_dlist_is_empty(const struct capi_descs *list, bool *empty_out);
capi_status nixl_capi_reg_dlist_print(const struct capi_descs *list);

capi_status nixl_capi_create_remote_dlist(capi_mem_type type, struct capi_descs **list_out);
capi_status nixl_capi_destroy_remote_dlist(struct capi_descs *list);
capi_status nixl_capi_remote_dlist_add_desc(struct capi_descs *list, uintptr_t address,
                                            size_t length, uint64_t device, const char *peer);

/* ---- Metadata ---- */

capi_status nixl_capi_get_local_md(struct capi_agent *agent, void **blob_out, size_t *length_out);
capi_status nixl_capi_get_local_partial_md(struct capi_agent *agent,
                                           const struct capi_descs *regions, void **blob_out,
                                           size_t *length_out, const struct capi_options *options);
capi_status nixl_capi_load_remote_md(struct capi_agent *agent, const void *blob, size_t length,
                                     char **peer_out);
capi_status nixl_capi_invalidate_remote_md(struct capi_agent *agent, const char *peer);
capi_status nixl_capi_check_remote_md(struct capi_agent *agent, const char *peer,
                                      const struct capi_descs *descs);

/* The next calls use the listener that the options name, or else the store. */
capi_status nixl_capi_send_local_md(struct capi_agent *agent, const struct capi_options *options);
capi_status nixl_capi_send_local_partial_md(struct capi_agent *agent,
                                            const struct capi_descs *regions,
                                            const struct capi_options *options);
capi_status nixl_capi_fetch_remote_md(struct capi_agent *agent, const char *peer,
                                      const struct capi_options *options);
capi_status nixl_capi_invalidate_local_md(struct capi_agent *agent,
                                          const struct capi_options *options);

/* ---- Requests ---- */

/* The empty name prepares the local side. */
capi_status nixl_capi_prep_xfer_dlist(struct capi_agent *agent, const char *peer,
                                      const struct capi_descs *descs,
                                      struct capi_prepared **prepared_out,
                                      const struct capi_options *options);
capi_status nixl_capi_release_xfer_dlist_handle(struct capi_agent *agent,
                                                struct capi_prepared *prepared);
capi_status nixl_capi_make_xfer_req(struct capi_agent *agent, capi_op op,
                                    const struct capi_prepared *local, const int *local_indices,
                                    size_t local_count, const struct capi_prepared *remote,
                                    const int *remote_indices, size_t remote_count,
                                    struct capi_request **request_out,
                                    const struct capi_options *options);
capi_status nixl_capi_create_xfer_req(struct capi_agent *agent, capi_op op,
                                      const struct capi_descs *local,
                                      const struct capi_descs *remote, const char *peer,
                                      struct capi_request **request_out,
                                      const struct capi_options *options);
/* Options replace or remove the notification, for later posts too. NULL keeps it. */
capi_status nixl_capi_post_xfer_req(struct capi_agent *agent, struct capi_request *request,
                                    const struct capi_options *options);
capi_status nixl_capi_get_xfer_status(struct capi_agent *agent, struct capi_request *request);
capi_status nixl_capi_get_xfer_telemetry(struct capi_agent *agent, struct capi_request *request,
                                         struct capi_telemetry *telemetry);
capi_status nixl_capi_estimate_xfer_cost(struct capi_agent *agent, struct capi_request *request,
                                         const struct capi_options *options,
                                         int64_t *duration_us_out, int64_t *margin_us_out,
                                         capi_cost_method *method_out);
capi_status nixl_capi_query_xfer_backend(struct capi_agent *agent, struct capi_request *request,
                                         struct capi_backend **backend_out);
/* A request is released, which cancels it, and then destroyed. */
capi_status nixl_capi_release_xfer_req(struct capi_agent *agent, struct capi_request *request);
capi_status nixl_capi_destroy_xfer_req(struct capi_request *request);

/* ---- Notifications ---- */

capi_status nixl_capi_gen_notif(struct capi_agent *agent, const char *peer, const void *message,
                                size_t length, const struct capi_options *options);
/* Adds to what the map holds. */
capi_status nixl_capi_get_notifs(struct capi_agent *agent, struct capi_notifs *map,
                                 const struct capi_options *options);
capi_status nixl_capi_create_notif_map(struct capi_notifs **map_out);
capi_status nixl_capi_destroy_notif_map(struct capi_notifs *map);
capi_status nixl_capi_notif_map_clear(struct capi_notifs *map);
capi_status nixl_capi_notif_map_size(const struct capi_notifs *map, size_t *count_out);
capi_status nixl_capi_notif_map_get_agent_at(const struct capi_notifs *map, size_t index,
                                             const char **name_out);
capi_status nixl_capi_notif_map_get_notifs_size(const struct capi_notifs *map, const char *name,
                                                size_t *count_out);
capi_status nixl_capi_notif_map_get_notif(const struct capi_notifs *map, const char *name,
                                          size_t index, const void **message_out,
                                          size_t *length_out);

/* ---- Memory queries and views, which no backend offers ---- */

capi_status nixl_capi_query_mem(struct capi_agent *agent, const struct capi_descs *regions,
                                struct capi_answers *answers, const struct capi_options *options);
capi_status nixl_capi_create_query_resp_list(struct capi_answers **answers_out);
capi_status nixl_capi_destroy_query_resp_list(struct capi_answers *answers);
capi_status nixl_capi_query_resp_list_size(const struct capi_answers *answers, size_t *count_out);
capi_status nixl_capi_query_resp_list_has_value(const struct capi_answers *answers, size_t index,
                                                bool *found_out);
capi_status nixl_capi_query_resp_list_get_params(const struct capi_answers *answers, size_t index,
                                                 struct capi_params **params_out);

capi_status nixl_capi_prep_mem_view_local(struct capi_agent *agent, const struct capi_descs *descs,
                                          struct capi_view **view_out,
                                          const struct capi_options *options);
capi_status nixl_capi_prep_mem_view_remote(struct capi_agent *agent, const struct capi_descs *descs,
                                           struct capi_view **view_out,
                                           const struct capi_options *options);
capi_status nixl_capi_release_mem_view(struct capi_agent *agent, struct capi_view *view);

#pragma GCC visibility pop

#endif
