/* The wires, best first. UDP stays last. Neighbouring rows with the same operations are modes of
 * one wire, and two hosts in different modes take the later. */
#include "backends/spray/wire.h"

#define WIRES(ROW)                                                                                 \
    ROW("uc", verbs_wire)                                                                          \
    ROW("rc", verbs_wire)                                                                          \
    ROW("xdp", xdp_wire)                                                                           \
    ROW("libfabric", libfabric_wire)                                                               \
    ROW("udp", udp_wire)

#define DECLARE(name, ops) extern const struct spray_wire_ops ops;
#define ENTRY(name, ops) {name, &(ops)},
#define CHOICE(name, ops) "|" name

WIRES(DECLARE)
const struct spray_wire spray_wires[] = {WIRES(ENTRY)};
const char spray_wire_choices[] = "auto" WIRES(CHOICE);
