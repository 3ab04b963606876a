/* SPRAY's engine alone, which is many times quicker than spray_packets.c: two connections send
 * each other messages of several packets. */
#include "fuzz.h"

#include "spray/spray.h"
#include "sys/clock.h"

#define MESSAGES 4
#define ROUNDS 32
#define PACKET_BYTES 1232

struct end {
    struct spray_host *host;
    struct spray_conn *conn;
    size_t delivered;
};

static const char *const controllers[] = {"swift", "timely", "eqds"};

static void deliver(void *owner, uint8_t tag, const void *message, size_t length)
{
    (void)tag;
    require(length && length <= SPRAY_MAX_MESSAGE_BYTES);
    uint8_t *copy = malloc(length); /* so that the sanitizer checks every byte */
    require(copy);
    free(memcpy(copy, message, length));
    ((struct end *)owner)->delivered++;
}

static void open_end(struct end *end, const char *controller)
{

    const struct spray_config config = {.controller = spray_controller_named(controller),
                                        .events.deliver = deliver,
                                        .owner = end,
                                        .seed = 1,
                                        .paths = 4,
                                        .base_pmtu = PACKET_BYTES,
                                        .max_pmtu = 2 * PACKET_BYTES,
                                        .receive_buffer = MIB};
    *end = (struct end){.host = spray_host_open()};
    require(end->host);
    end->conn = spray_open(end->host, &config);
    require(end->conn);
    for (size_t i = 0; i < MESSAGES; i++) {
        size_t length = 1 + i * PACKET_BYTES;
        void *room = spray_message_begin(end->conn, length);
        require(room);
        memset(room, 1, length);
        spray_message_send(end->conn, length, i % 2, 0);
    }
}

static void carry(const struct end *from, const struct end *to, struct tamperer *tamperer,
                  uint64_t now_ns)
{
    static struct spray_burst burst;
    while (spray_host_grant(from->host, now_ns)) {
    }
    while (spray_next_burst(from->conn, now_ns, &burst)) {
        for (const struct spray_packet *one = burst.packets; one < burst.packets + burst.count;
             one++) {
            uint8_t whole[2 * PACKET_BYTES];
            require(one->header_length + one->length <= sizeof whole);
            char *end = (char *)whole;
            keep_bytes(&end, (struct kvf_bytes){one->header, one->header_length});
            keep_bytes(&end, (struct kvf_bytes){one->payload, one->length});
            struct writer heard =
                tamper(tamperer, (struct kvf_bytes){whole, one->header_length + one->length});
            spray_receive(to->conn, heard.data, heard.length, now_ns, now_ns);
            free(heard.data);
        }
    }
}

void fuzz_prepare(void)
{
    for (size_t choice = 0; choice < COUNT_OF(controllers); choice++)
        require(fuzz_succeeds((struct kvf_bytes){&(uint8_t){(uint8_t)choice}, 1}));
}

bool fuzz_succeeds(struct kvf_bytes input)
{
    struct reader reader = {.data = input.data, .left = input.length};
    unsigned choice = input.length ? *read_raw(&reader, 1) : 0;
    struct tamperer tamperer = tamperer_from((struct kvf_bytes){reader.data, reader.left});
    struct end ends[2];
    for (size_t i = 0; i < COUNT_OF(ends); i++)
        open_end(&ends[i], controllers[choice % COUNT_OF(controllers)]);
    uint64_t now_ns = SECOND;
    for (unsigned round = 0; round < ROUNDS; round++) {
        now_ns += 10 * MICROSECOND << round / 2;
        carry(&ends[round % 2], &ends[1 - round % 2], &tamperer, now_ns);
    }
    for (size_t i = 0; i < COUNT_OF(ends); i++) {
        spray_close(ends[i].conn);
        spray_host_close(ends[i].host);
    }
    return ends[0].delivered == MESSAGES && ends[1].delivered == MESSAGES;
}
