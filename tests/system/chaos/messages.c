/* Standalone notifications, which must keep their order, and hearing any kind. */
#include "member.h"

#define MAX_PADDING_BYTES (600 * KIB)

static const unsigned char *padding_of(const struct notice *notice)
{
    return pattern(UINT32_MAX, notice->serial);
}

static void send_one(struct neighbour *other)
{
    static unsigned char message[sizeof(struct notice) + MAX_PADDING_BYTES];
    unsigned stamp = calm_stamp(me.index, other->index);
    struct notice notice = {.incarnation = me.incarnation,
                            .serial = ++other->messages_sent,
                            .length = (uint32_t)draw(draw(16) ? 100 : MAX_PADDING_BYTES),
                            .stamp = other->proven_stamps[0] == stamp ? stamp : 0};
    memcpy(message, &notice, sizeof notice);
    memcpy(message + sizeof notice, padding_of(&notice), notice.length);
    if (kvf_notification_send(me.agent, other->name, message, sizeof notice + notice.length, NULL))
        report_fault(other, "an error on sending a notification: %s", kvf_last_error());
}

void messages_send(struct neighbour *other)
{
    for (uint64_t count = other->record_version ? 1 + draw(8) : 0; count--;) {
        send_one(other);
        if (!draw(60))
            forget_and_meet_again(other);
    }
}

static void hear_standalone(struct neighbour *other, const struct notice *notice,
                            const unsigned char *padding, size_t padding_length)
{
    const struct notice *last = &other->last_message;
    if (padding_length != notice->length ||
        memcmp(padding, padding_of(notice), padding_length) != 0)
        report_fault(other, "a wrong byte in notification %u", notice->serial);
    if (notice->incarnation < last->incarnation)
        return;
    if (notice->incarnation == last->incarnation && notice->serial <= last->serial)
        report_fault(other, "a duplicate or overtaken notification: %u came after %u",
                     notice->serial, last->serial);
    if (last->stamp && last->stamp == notice->stamp && notice->serial != last->serial + 1 &&
        last->stamp == calm_stamp(other->index, me.index))
        report_fault(other, "a lost notification on a healthy pair: %u came after %u",
                     notice->serial, last->serial);
    other->last_message = *notice;
}

static void hear_attached(struct neighbour *other, const struct notice *notice)
{
    uint64_t identity = (uint64_t)notice->incarnation << 32 | notice->serial;
    uint64_t *seen = &other->notices_seen[notice->serial % COUNT_OF(other->notices_seen)];
    if (*seen == identity)
        report_fault(other, "a duplicate notification of request %u", notice->serial);
    *seen = identity;
    target_hear(other, notice);
}

static struct neighbour *neighbour_named(const char *name)
{
    EACH_NEIGHBOUR (other) {
        if (strcmp(other->name, name) == 0)
            return other;
    }
    report_fault(NULL, "a notification came from '%s', which does not exist", name);
}

void messages_receive(void)
{
    for (struct kvf_notification *one; kvf_notification_receive(me.agent, 0, &one) == KVF_OK;) {
        struct neighbour *other = neighbour_named(one->sender);
        struct notice notice;
        if (one->length < sizeof notice)
            report_fault(other, "a notification was cut to %zu bytes", one->length);
        memcpy(&notice, one->message, sizeof notice);
        if (notice.offer_id)
            hear_attached(other, &notice);
        else
            hear_standalone(other, &notice, (const unsigned char *)one->message + sizeof notice,
                            one->length - sizeof notice);
        kvf_free(one);
        count_event(COUNTER_NOTIFIED);
    }
}
