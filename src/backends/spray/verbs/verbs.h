/* The verbs wire, as the rest of the backend sees it. A path is a queue pair. Frames travel as
 * sends, and large blocks as RDMA writes whose immediate data is the packet's number. */
#ifndef KVF_BACKENDS_SPRAY_VERBS_H
#define KVF_BACKENDS_SPRAY_VERBS_H

#include "backends/spray/carrier.h"

/* A send is one packet on the link. A longer one holds a shared receive buffer while it is under
 * way, and for good if its queue pair is destroyed meanwhile. */
#define VERBS_PACKET (4 * KIB)
#define SAFE_VERBS_PACKET KIB
#define VERBS_SLOTS 2048 /* packets that a card can be sending, and likewise receiving */
#define VERBS_BUFFER_BYTES (2 * VERBS_SLOTS * VERBS_PACKET) /* for each worker and card */

/* cards.c. KVF_ERR_NOT_FOUND: this host has none. */
kvf_status cards_open(const struct spray_settings *settings, struct cards **cards_out,
                      enum wire *wire_out);
void cards_close(struct cards *cards);
uint32_t cards_packet_bytes(const struct cards *cards); /* their smallest MTU */
const char *cards_names(const struct cards *cards);
void cards_list(struct writer *lines);
void cards_report_events(const struct cards *cards); /* any worker may call it */

/* memory.c */
kvf_status cards_register(struct cards *cards, const struct kvf_memory *memory, void **handle_out,
                          struct kvf_bytes *key_out);
void cards_deregister(struct cards *cards, void *handle);

/* queues.c */
kvf_status verbs_port_open(struct spray_port *owner, struct verbs_port **port_out);
void verbs_port_close(struct verbs_port *port);
bool verbs_port_poll(struct verbs_port *port);
bool verbs_port_arm(struct verbs_port *port);

/* sending.c */
bool verbs_has_room(const struct spray_channel *channel);
void verbs_send_burst(struct spray_channel *channel, const struct spray_burst *burst);
void verbs_send_on(struct spray_channel *channel, unsigned path, uint8_t kind); /* without a body */

/* pairs.c */
kvf_status verbs_channel_open(struct spray_channel *channel);
void verbs_describe(const struct spray_channel *channel, struct writer *writer);
kvf_status verbs_connect(struct spray_channel *channel, struct reader *description);
void verbs_halt(struct spray_channel *channel); /* no write lands afterwards; safe at any time */
/* Stops the hardware, and ends the batches that it had. */
void verbs_channel_close(struct spray_channel *channel);

/* renewal.c */
void verbs_fence(void *owner, unsigned path);
enum drop_reason verbs_take_signal(struct spray_channel *channel, uint8_t kind,
                                   struct reader *body);
void verbs_keep_house(struct spray_channel *channel, uint64_t now_ns);
bool verbs_awaits_peer(const struct spray_channel *channel);

/* transfers.c */
void verbs_direct_post(void *state, struct kvf_direct_batch *batch);
void verbs_direct_flush(void *state, struct kvf_direct_batch *batch);
bool verbs_is_writing(const struct spray_channel *channel);
void verbs_placed(void *owner, struct spray_parcel *parcel);
void verbs_send_messages(struct spray_channel *channel);
bool verbs_take_message(struct spray_channel *channel, const void *message, size_t length);

#endif
