/* The listener's frames, as NIXL has them: a length, "NIXLCOMM:", a command, and its payload.
 *
 *   LOAD blob    add this peer
 *   SEND         answered by a LOAD. Ours has a payload, which NIXL ignores and never sends
 *   INVL name    remove this peer
 *
 * NIXL confirms nothing, so there are two more:
 *
 *   SYNC         answered by a DONE, which tells how the last LOAD or INVL went
 *   DONE         a negated kvf_status in one byte, then the error's text. It also answers a SEND
 *                that failed
 *
 * With KVFERRY_SECRET, these come before any other:
 *
 *   HELO         answered by a DARE, or by a DONE from a listener that has no secret
 *   DARE nonce   answered by an AUTH with the client's nonce and then its proof
 *   AUTH         answered by an AUTH with the listener's proof alone, or by a DONE
 */
#ifndef KVF_EXCHANGE_FRAME_H
#define KVF_EXCHANGE_FRAME_H

#include "base/codec.h"
#include "sys/secret.h"

#define FRAME_MAGIC "NIXLCOMM:"
#define FRAME_MAGIC_BYTES (sizeof FRAME_MAGIC - 1)
#define FRAME_COMMAND_BYTES 4

#define OUR_SEND_TEXT "kvferry"
#define OUR_SEND ((struct kvf_bytes){OUR_SEND_TEXT, sizeof OUR_SEND_TEXT - 1})

#define CLIENT_ROLE "kvferry client"
#define LISTENER_ROLE "kvferry listener"

/* The payload of a client's AUTH. */
struct credentials {
    struct token nonce, proof;
};

struct frame_head {
    uint8_t length[8]; /* of all that follows it */
    char magic[FRAME_MAGIC_BYTES];
    char command[FRAME_COMMAND_BYTES];
};

static inline struct frame_head frame_head(const char *command, size_t payload_bytes)
{
    struct frame_head head;
    store_u64(head.length, FRAME_MAGIC_BYTES + FRAME_COMMAND_BYTES + payload_bytes);
    memcpy(head.magic, FRAME_MAGIC, FRAME_MAGIC_BYTES);
    memcpy(head.command, command, FRAME_COMMAND_BYTES);
    return head;
}

/* Absurdly large when the length is too small. */
static inline uint64_t frame_payload_bytes(const struct frame_head *head)
{
    return load_u64(head->length) - FRAME_MAGIC_BYTES - FRAME_COMMAND_BYTES;
}

static inline bool frame_is(const struct frame_head *head, const char *command,
                            uint64_t max_payload_bytes)
{
    return memcmp(head->magic, FRAME_MAGIC, FRAME_MAGIC_BYTES) == 0 &&
           memcmp(head->command, command, FRAME_COMMAND_BYTES) == 0 &&
           frame_payload_bytes(head) <= max_payload_bytes;
}

#endif
