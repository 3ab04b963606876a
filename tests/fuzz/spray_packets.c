/* SPRAY's packets on UDP and on queue pairs, those of the handshake included. They are changed
 * after their checksum has been checked, as a peer that can compute one would send them. */
#include "conversation.h"
#include "fake_nics.h"

#include "backends/spray/wire/udp.h"

static struct tamperer packets;
static struct wire_events genuine, tapped;

static void tap(struct spray_port *port, const struct arrival *arrival)
{
    if (!arrival || !arrival->from) { /* the fake NICs change their packets themselves */
        genuine.receive(port, arrival);
        return;
    }
    struct writer heard = tamper(&packets, (struct kvf_bytes){arrival->packet, arrival->length});
    struct arrival changed = *arrival;
    changed.packet = heard.data;
    changed.length = heard.length;
    changed.at_ns = changed.now_ns; /* the kernel's stamp would differ from run to run */
    genuine.receive(port, &changed);
    free(heard.data);
}

__typeof__(udp_open) __real_udp_open, __wrap_udp_open;

kvf_status __wrap_udp_open(struct spray_port *port)
{
    genuine = tapped = *port->events;
    tapped.receive = tap;
    port->events = &tapped;
    return __real_udp_open(port);
}

static const char *const controllers[] = {"swift", "timely", "eqds"};
static const struct {
    const char *name;
    unsigned lost_writes;
} wires[] = {{"udp", 0}, {"auto", 0}, {"uc", 2}, {"rc", 1}};

void fuzz_prepare(void)
{
    setenv("KVFERRY_SAME_HOST", "0", 1);
    for (size_t choice = 0; choice < COUNT_OF(controllers) * COUNT_OF(wires); choice++) {
        require(fuzz_succeeds((struct kvf_bytes){&(uint8_t){(uint8_t)choice}, 1}));
        require((fake_nics_count_writes() > 0) == (choice >= COUNT_OF(controllers)));
    }
}

bool fuzz_succeeds(struct kvf_bytes input)
{
    struct reader reader = {.data = input.data, .left = input.length};
    unsigned choice = input.length ? *read_raw(&reader, 1) : 0;
    packets = tamperer_from((struct kvf_bytes){reader.data, reader.left});
    size_t wire = choice / COUNT_OF(controllers) % COUNT_OF(wires);
    fake_nics_reset((struct fake_nic_plan){
        .count = 1, .writes_to_lose = wires[wire].lost_writes, .sends = &packets});
    const struct kvf_param params[] = {{"cc", controllers[choice % COUNT_OF(controllers)]},
                                       {"wire", wires[wire].name},
                                       {"direct_threshold", "512"},
                                       {"paths", "2"},
                                       {"mtu", "1500"},
                                       {"ip_version", "4"}};
    bool is_udp = wire == 0;
    return converse("SPRAY", params, COUNT_OF(params), is_udp, false);
}
