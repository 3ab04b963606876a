/* The link that a route took, and how fast a healthy route over it is at least. */
#ifndef CLI_DOCTOR_LINK_SPEED_H
#define CLI_DOCTOR_LINK_SPEED_H

#include "doctor/network.h"

struct link {
    char name[128];     /* of the slower end; empty if the route crosses no known link */
    double bytes_per_s; /* 0: unknown */
    bool is_rdma;
    double cpu_share; /* the chance that both ends get a core when they want one */
};

/* What each interface had carried when a test began. */
struct link_marks {
    size_t count;
    struct interface interfaces[MAX_INTERFACES];
    long long bytes[MAX_INTERFACES];
};

void link_marks_take(struct link_marks *marks);

/* Adds what link_find() needs to know of the other host. */
void link_describe_host(char *host_info);

/* `theirs` is the other host's host_info, or NULL within this host. */
struct link link_find(const char *route_reason, const struct link_marks *marks, const char *theirs);

/* For the best request, and for the mean of many, which other load disturbs more. */
double link_least_bytes_per_s(const struct link *link);
double link_least_mean_bytes_per_s(const struct link *link);
/* Whether even a route that fills it is too slow. */
bool link_is_slow_itself(const struct link *link);

#endif
