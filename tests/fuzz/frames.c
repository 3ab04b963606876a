/* Frames, in both directions, over TCP or shared memory and with or without a secret.
 * Or else TCP's own bytes: its handshakes, and the lengths between the frames. */
#include "conversation.h"

#include <sys/socket.h>

enum {
    OVER_SHARED_MEMORY = 1U << 0,
    WITH_SECRET = 1U << 1,
    BELOW_THE_FRAMES = 1U << 2,
    LONG_BLOCKS = 1U << 3, /* which TCP receives in place */
};

static struct tamperer frames, stream;

void __real_kvf_link_receive(kvf_link *conn, const void *frame, size_t length);
void __wrap_kvf_link_receive(kvf_link *conn, const void *frame, size_t length);
ssize_t __real_recv(int fd, void *to, size_t room, int flags);
ssize_t __wrap_recv(int fd, void *to, size_t room, int flags);

void __wrap_kvf_link_receive(kvf_link *conn, const void *frame, size_t length)
{
    struct writer heard = tamper(&frames, (struct kvf_bytes){frame, length});
    if (heard.length)
        __real_kvf_link_receive(conn, heard.data, heard.length);
    free(heard.data);
}

ssize_t __wrap_recv(int fd, void *to, size_t room, int flags)
{
    ssize_t received = __real_recv(fd, to, room, flags);
    if (received <= 0)
        return received;
    struct writer heard = tamper(&stream, (struct kvf_bytes){to, (size_t)received});
    size_t length = min_u64(heard.length, room);
    memcpy(to, heard.data, length);
    free(heard.data);
    return (ssize_t)length;
}

void fuzz_prepare(void)
{
    for (int choice = 0; choice < 2 * LONG_BLOCKS; choice++)
        require(fuzz_succeeds((struct kvf_bytes){&(uint8_t){(uint8_t)choice}, 1}));
}

bool fuzz_succeeds(struct kvf_bytes input)
{
    struct reader reader = {.data = input.data, .left = input.length};
    unsigned choice = input.length ? *read_raw(&reader, 1) : 0;
    frames = stream = tamperer_from((struct kvf_bytes){"", 0});
    *(choice & BELOW_THE_FRAMES ? &stream : &frames) =
        tamperer_from((struct kvf_bytes){reader.data, reader.left});
    setenv("KVFERRY_SAME_HOST", choice & OVER_SHARED_MEMORY ? "1" : "0", 1);
    setenv("KVFERRY_SECRET", choice & WITH_SECRET ? "a secret that both of them know" : "", 1);
    const struct kvf_param params[] = {{"streams", "2"}, {"ip_version", "4"}};
    return converse("TCP", params, COUNT_OF(params), true, choice & LONG_BLOCKS);
}
