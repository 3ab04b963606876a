/* One process holds a cache of pages. Another reads some of them, and checks every byte.
 *
 *     cc transfer.c -lkvferry -o transfer && ./transfer
 */
#include <kvferry/kvferry.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE_BYTES 4096
#define PAGE_COUNT 64
#define TIMEOUT_MS 30000

/* After the fork, each process has its own. */
static unsigned char cache[PAGE_COUNT][PAGE_BYTES];

/* What the reader must be told. It can travel by any means; here that is a socket pair. */
struct offer {
    uint64_t cache_address;
    size_t metadata_length;
};

static void expect(int condition, const char *complaint)
{
    if (!condition) {
        fprintf(stderr, "transfer: %s\n", complaint);
        exit(EXIT_FAILURE);
    }
}

static void check(kvf_status status)
{
    expect(status != KVF_IN_PROGRESS, "timed out");
    expect(status == KVF_OK, kvf_last_error());
}

static unsigned char content(int64_t page, int64_t offset)
{
    return (unsigned char)(1 + (page + offset) % 251);
}

static kvf_agent *start_agent(const char *name)
{
    kvf_agent *agent;
    struct kvf_desc region = {.address = (uintptr_t)cache, .length = sizeof cache};
    check(kvf_agent_create(name, NULL, &agent));
    check(kvf_memory_register(agent, KVF_MEM_DRAM, &region, 1, NULL));
    return agent;
}

static void hold_pages(int reader)
{
    for (int page = 0; page < PAGE_COUNT; page++) {
        for (int offset = 0; offset < PAGE_BYTES; offset++)
            cache[page][offset] = content(page, offset);
    }
    kvf_agent *agent = start_agent("holder");

    void *metadata;
    struct offer offer = {.cache_address = (uintptr_t)cache};
    check(kvf_metadata_export(agent, NULL, &metadata, &offer.metadata_length));
    expect(write(reader, &offer, sizeof offer) == sizeof offer &&
               write(reader, metadata, offer.metadata_length) == (ssize_t)offer.metadata_length,
           "cannot send the offer");
    kvf_free(metadata);

    /* The library serves the read by itself. The notification says that it is over. */
    struct kvf_notification *notification;
    check(kvf_notification_receive(agent, TIMEOUT_MS, &notification));
    printf("%s says: %.*s\n", notification->sender, (int)notification->length,
           (const char *)notification->message);
    kvf_free(notification);
    kvf_agent_destroy(agent);
}

/* Makes the holder a peer, and returns the address of its cache. */
static uint64_t accept_offer(kvf_agent *agent, int holder)
{
    struct offer offer;
    expect(recv(holder, &offer, sizeof offer, MSG_WAITALL) == sizeof offer, "no offer came");
    size_t length = offer.metadata_length;
    void *metadata = malloc(length);
    expect(metadata && recv(holder, metadata, length, MSG_WAITALL) == (ssize_t)length,
           "no metadata came");
    check(kvf_peer_add(agent, metadata, length, NULL));
    free(metadata);
    return offer.cache_address;
}

static kvf_list *prepare_pages(kvf_agent *agent, const char *peer, uint64_t address)
{
    kvf_list *list;
    struct kvf_strided_desc pages = {
        .address = address, .length = PAGE_BYTES, .stride = PAGE_BYTES, .count = PAGE_COUNT};
    check(kvf_list_prepare_strided(agent, peer, KVF_MEM_DRAM, &pages, 1, &list));
    return list;
}

static void read_pages(int holder)
{
    kvf_agent *agent = start_agent("reader");
    kvf_list *theirs = prepare_pages(agent, "holder", accept_offer(agent, holder));
    kvf_list *ours = prepare_pages(agent, NULL, (uintptr_t)cache);

    /* The lists are prepared once. Each request then picks its pages by index. */
    const int64_t from[] = {41, 7, 63, 18};
    const int64_t into[] = {0, 1, 2, 30};
    size_t count = sizeof from / sizeof *from;
    kvf_xfer *xfer;
    check(kvf_xfer_pick(KVF_READ, ours, into, theirs, from, count, NULL, &xfer));
    check(kvf_xfer_set_notification(xfer, "done", strlen("done")));
    kvf_status status = kvf_xfer_post(xfer);
    check(status == KVF_IN_PROGRESS ? kvf_xfer_wait(xfer, TIMEOUT_MS) : status);

    for (size_t i = 0; i < count; i++) {
        for (int offset = 0; offset < PAGE_BYTES; offset++)
            expect(cache[into[i]][offset] == content(from[i], offset), "a byte is wrong");
    }
    struct kvf_xfer_info info = {.size = sizeof info};
    check(kvf_xfer_describe(xfer, &info));
    printf("read %zu pages by the route %s\n", count, kvf_route_name(info.route));

    check(kvf_xfer_destroy(xfer));
    kvf_list_destroy(ours);
    kvf_list_destroy(theirs);
    kvf_agent_destroy(agent);
}

int main(void)
{
    int sockets[2];
    expect(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0, "cannot create a socket pair");
    pid_t holder = fork();
    expect(holder >= 0, "cannot fork");
    if (holder == 0) {
        close(sockets[0]);
        hold_pages(sockets[1]);
        return 0;
    }

    close(sockets[1]);
    read_pages(sockets[0]);
    int status;
    expect(waitpid(holder, &status, 0) == holder && status == 0, "the holder failed");
    return 0;
}
