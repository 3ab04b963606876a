/* The XDP program and its two maps. It is written as instructions, so the build needs no BPF
 * compiler.
 *
 * It redirects an unfragmented DATA, PING or ACK whose queue, address and port are in the map of
 * ports, and passes all else to the kernel. So a connection still opens through the firewall. The
 * kernel takes a socket out of the other map when it closes, so a dead agent's ports pass too. */
#include "backends/spray/wire/xdp/xdp.h"

#define MAX_PORT_ENTRIES 16384
#define KIND_AT 13 /* in a packet's prefix */

/* Its value is the u32 length of the longest UDP datagram that the socket takes. */
struct port_key {
    uint32_t queue;
    uint32_t port; /* a u16 in network order */
    uint32_t is_v6;
    uint32_t address[4];
};

/* A call changes the registers below 6. */
enum {
    RESULT = BPF_REG_0,
    ARG1 = BPF_REG_1,
    ARG2 = BPF_REG_2,
    ARG3 = BPF_REG_3,
    VALUE = BPF_REG_3,
    UDP = BPF_REG_4,
    END = BPF_REG_5,
    PACKET = BPF_REG_6,
    LENGTH = BPF_REG_7,
    STACK = BPF_REG_10,
};

enum label {
    IPV6,
    PORT,
    PASS,
    EXIT,
    LABELS
};

#define OP(code, to, from, offset, constant)                                                       \
    {(code), (to), (from), (int16_t)(offset), (int32_t)(constant)}
#define SET(to, constant) OP(BPF_ALU64 | BPF_MOV | BPF_K, to, 0, 0, constant)
#define COPY(to, from) OP(BPF_ALU64 | BPF_MOV | BPF_X, to, from, 0, 0)
#define POINT(to, base, offset) COPY(to, base), OP(BPF_ALU64 | BPF_ADD, to, 0, 0, offset)
#define LOAD(size, to, base, offset) OP(BPF_LDX | BPF_MEM | (size), to, base, offset, 0)
#define STORE(size, base, offset, from) OP(BPF_STX | BPF_MEM | (size), base, from, offset, 0)
#define MAP(to, fd) OP(BPF_LD | BPF_DW, to, BPF_PSEUDO_MAP_FD, 0, fd), OP(0, 0, 0, 0, 0)
#define CALL(helper) OP(BPF_JMP | BPF_CALL, 0, 0, 0, BPF_FUNC_##helper)
/* A jump names its label until resolve_labels() has run. */
#define IF(test, left, constant, label) OP(BPF_JMP | (test), left, 0, label, constant)
#define IF_ABOVE(left, right, label) OP(BPF_JMP | BPF_JGT | BPF_X, left, right, label, 0)
#define GO(label) IF(BPF_JA, 0, 0, label)
#define LABEL_CODE 0xFF
#define LABEL(label) OP(LABEL_CODE, 0, 0, label, 0)

#define KEY(field) ((int)offsetof(struct port_key, field) - (int)sizeof(struct port_key))
#define SET_KEY(field, constant) OP(BPF_ST | BPF_MEM | BPF_W, STACK, 0, KEY(field), constant)
#define LOAD_KEY(field, size, base, offset)                                                        \
    LOAD(size, VALUE, base, offset), STORE(BPF_W, STACK, KEY(field), VALUE)
#define PASS_IF(size, offset, test, constant)                                                      \
    LOAD(size, VALUE, PACKET, offset), IF(test, VALUE, constant, PASS)
#define FIND_UDP(offset)                                                                           \
    POINT(VALUE, PACKET, (offset) + sizeof(struct udphdr) + PREFIX_BYTES),                         \
        IF_ABOVE(VALUE, END, PASS), POINT(UDP, PACKET, offset)
#define V4(field) (IP_AT + offsetof(struct iphdr, field))
#define V6(field) (IP_AT + offsetof(struct ip6_hdr, field))

/* Removes the labels, and returns how many instructions are left. */
static size_t resolve_labels(struct bpf_insn *code, size_t count)
{
    size_t places[LABELS] = {0};
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (code[i].code == LABEL_CODE)
            places[code[i].off] = kept;
        else
            code[kept++] = code[i];
    }
    for (size_t i = 0; i < kept; i++) {
        unsigned operation = BPF_OP(code[i].code);
        if (BPF_CLASS(code[i].code) == BPF_JMP && operation != BPF_CALL && operation != BPF_EXIT)
            code[i].off = (int16_t)(places[code[i].off] - i - 1);
    }
    return kept;
}

static int load_instructions(int ports_fd, int sockets_fd)
{
    struct bpf_insn code[] = {
        LOAD(BPF_W, PACKET, ARG1, offsetof(struct xdp_md, data)),
        LOAD(BPF_W, END, ARG1, offsetof(struct xdp_md, data_end)),
        LOAD_KEY(queue, BPF_W, ARG1, offsetof(struct xdp_md, rx_queue_index)),
        FIND_UDP(UDP4_AT),
        LOAD(BPF_H, VALUE, PACKET, offsetof(struct ether_header, ether_type)),
        IF(BPF_JEQ, VALUE, htons(ETHERTYPE_IPV6), IPV6),
        IF(BPF_JNE, VALUE, htons(ETHERTYPE_IP), PASS),

        PASS_IF(BPF_B, IP_AT, BPF_JNE, IPVERSION << 4 | sizeof(struct iphdr) / 4),
        PASS_IF(BPF_B, V4(protocol), BPF_JNE, IPPROTO_UDP),
        PASS_IF(BPF_H, V4(frag_off), BPF_JSET, htons(IP_MF | IP_OFFMASK)),
        SET_KEY(is_v6, false),
        LOAD_KEY(address[0], BPF_W, PACKET, V4(daddr)),
        SET_KEY(address[1], 0),
        SET_KEY(address[2], 0),
        SET_KEY(address[3], 0),
        GO(PORT),

        LABEL(IPV6),
        FIND_UDP(UDP6_AT),
        PASS_IF(BPF_B, V6(ip6_nxt), BPF_JNE, IPPROTO_UDP),
        SET_KEY(is_v6, true),
        LOAD_KEY(address[0], BPF_W, PACKET, V6(ip6_dst)),
        LOAD_KEY(address[1], BPF_W, PACKET, V6(ip6_dst) + 4),
        LOAD_KEY(address[2], BPF_W, PACKET, V6(ip6_dst) + 8),
        LOAD_KEY(address[3], BPF_W, PACKET, V6(ip6_dst) + 12),

        LABEL(PORT),
        LOAD(BPF_B, VALUE, UDP, sizeof(struct udphdr) + KIND_AT),
        IF(BPF_JGE, VALUE, PACKET_FIRST_CONTROL, PASS),
        LOAD_KEY(port, BPF_H, UDP, offsetof(struct udphdr, dest)),
        LOAD(BPF_H, LENGTH, UDP, offsetof(struct udphdr, len)),
        OP(BPF_ALU | BPF_END | BPF_TO_BE, LENGTH, 0, 0, 16),
        MAP(ARG1, ports_fd),
        POINT(ARG2, STACK, KEY(queue)),
        CALL(map_lookup_elem),
        IF(BPF_JEQ, RESULT, 0, PASS),
        LOAD(BPF_W, VALUE, RESULT, 0),
        IF_ABOVE(LENGTH, VALUE, PASS),

        MAP(ARG1, sockets_fd),
        LOAD(BPF_W, ARG2, STACK, KEY(queue)),
        SET(ARG3, XDP_PASS), /* if the queue has no socket */
        CALL(redirect_map),
        IF(BPF_JNE, RESULT, XDP_REDIRECT, EXIT),
        /* The time of arrival replaces the Ethernet addresses, since few drivers have metadata. */
        CALL(ktime_get_ns),
        STORE(BPF_DW, PACKET, 0, RESULT),
        SET(RESULT, XDP_REDIRECT),
        GO(EXIT),

        LABEL(PASS),
        SET(RESULT, XDP_PASS),
        LABEL(EXIT),
        OP(BPF_JMP | BPF_EXIT, 0, 0, 0, 0),
    };
    size_t count = resolve_labels(code, COUNT_OF(code));
    struct bpf_prog_load_opts options;
    OPTIONS_INIT(options);
    options.expected_attach_type = BPF_XDP;
    options.prog_flags = BPF_F_XDP_HAS_FRAGS;
    for (;; options.prog_flags = 0) { /* the flag came with Linux 5.18 */
        int fd = libxdp.bpf_prog_load(BPF_PROG_TYPE_XDP, PROGRAM_NAME, "Apache-2.0", code, count,
                                      &options);
        if (fd >= 0 || errno != EINVAL || !options.prog_flags)
            return fd;
    }
}

int xdp_program_load(struct xdp_program *program)
{
    struct bpf_map_create_opts options;
    OPTIONS_INIT(options);
    options.map_flags = BPF_F_NO_PREALLOC;
    program->ports_fd =
        libxdp.bpf_map_create(BPF_MAP_TYPE_HASH, "kvferry_ports", sizeof(struct port_key),
                              sizeof(uint32_t), MAX_PORT_ENTRIES, &options);
    if (program->ports_fd < 0)
        return -1;
    program->sockets_fd = libxdp.bpf_map_create(BPF_MAP_TYPE_XSKMAP, "kvferry_sockets",
                                                sizeof(uint32_t), sizeof(int), MAX_QUEUES, NULL);
    return program->sockets_fd < 0 ? -1 : load_instructions(program->ports_fd, program->sockets_fd);
}

static bool find_key(const struct xdp_program *program, unsigned queue_id, struct port_key *key)
{
    for (const void *last = NULL; !libxdp.bpf_map_get_next_key(program->ports_fd, last, key);
         last = key) {
        if (key->queue == queue_id)
            return true;
    }
    return false;
}

bool xdp_program_is_claimed(const struct xdp_program *program, unsigned queue_id)
{
    return find_key(program, queue_id, &(struct port_key){0});
}

void xdp_program_unclaim(const struct xdp_program *program, unsigned queue_id)
{
    struct port_key key;
    while (find_key(program, queue_id, &key) &&
           !libxdp.bpf_map_delete_elem(program->ports_fd, &key)) {
    }
}

kvf_status xdp_program_claim(const struct xdp_queue *queue)
{
    const struct xdp_program *program = queue->program;
    const struct udp *udp = queue->port->udp;
    const uint32_t longest = queue->max_packet + sizeof(struct udphdr);
    xdp_program_unclaim(program, queue->id); /* a killed agent leaves its ports behind */
    int error = libxdp.bpf_map_update_elem(program->sockets_fd, &queue->id, &queue->watch.fd, 0);
    for (size_t i = 0; !error && i < udp->listener_count; i++) {
        const union ip_address *address = &udp->listeners[i].address;
        struct port_key key = {.queue = queue->id,
                               .port = htons(address_port(address)),
                               .is_v6 = address->any.sa_family == AF_INET6};
        memcpy(key.address, address_bytes(address).data, address_bytes(address).length);
        if (listens_on(&udp->listeners[i], program))
            error = libxdp.bpf_map_update_elem(program->ports_fd, &key, &longest, 0);
    }
    return error ? FAIL_ERRNO(KVF_ERR_BACKEND, "cannot update the XDP program's maps") : KVF_OK;
}
