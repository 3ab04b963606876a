/* An edit is a byte with its action and how many messages pass first, a u16 offset, a count, and
 * for most actions that many bytes. */
#include "fuzz.h"

enum action {
    OVERWRITE,
    ADD,
    INSERT,
    ERASE,
    TRUNCATE,
    REPLACE,
    SET_EXTREME,
    REPEAT_PART,
    ACTIONS
};

#define NO_ACTION ACTIONS

static uint8_t read_byte(struct reader *reader)
{
    const uint8_t *byte = read_raw(reader, 1);
    return byte ? *byte : 0;
}

static void read_action(struct tamperer *tamperer)
{
    uint8_t byte = read_byte(&tamperer->edits);
    tamperer->action = tamperer->edits.failed ? NO_ACTION : byte % ACTIONS;
    tamperer->messages_to_pass = byte / ACTIONS;
}

struct tamperer tamperer_from(struct kvf_bytes input)
{
    struct tamperer tamperer = {.edits = {.data = input.data, .left = input.length}};
    read_action(&tamperer);
    return tamperer;
}

static void splice(struct writer *message, size_t at, size_t removed, struct kvf_bytes added)
{
    removed = min_u64(removed, message->length - at);
    size_t length = message->length - removed + added.length;
    uint8_t *data = malloc(length + !length);
    require(data);
    char *to = (char *)data;
    keep_bytes(&to, (struct kvf_bytes){message->data, at});
    keep_bytes(&to, added);
    keep_bytes(&to, (struct kvf_bytes){message->data + at + removed, length - at - added.length});
    free(message->data);
    *message = (struct writer){.data = data, .length = length, .capacity = length};
}

static struct kvf_bytes read_some(struct reader *reader, size_t most)
{
    size_t length = min_u64(most, reader->left);
    return (struct kvf_bytes){read_raw(reader, length), length};
}

static void set_extreme(struct writer *message, size_t at, size_t choice)
{
    static const uint64_t extremes[] = {0,         1,          INT32_MAX,         UINT32_MAX,
                                        INT64_MAX, UINT64_MAX, UINT64_C(1) << 32, UINT64_MAX - 63};
    uint8_t bytes[sizeof(uint64_t)];
    store_u64(bytes, extremes[choice % COUNT_OF(extremes)]);
    size_t width = choice / COUNT_OF(extremes) % 2 ? sizeof(uint32_t) : sizeof(uint64_t);
    memcpy(message->data + at, bytes, min_u64(width, message->length - at));
}

static void edit(struct writer *message, enum action action, struct reader *edits)
{
    size_t at = read_byte(edits);
    size_t page = read_byte(edits);
    /* Headers come first, so half of all edits stay near the start. */
    at = (page % 2 ? at + page / 2 * 256 : at) % (message->length + 1);
    size_t count = read_byte(edits);
    size_t rest = message->length - at;
    struct kvf_bytes nothing = {NULL, 0};
    switch (action) {
    case OVERWRITE: {
        struct kvf_bytes bytes = read_some(edits, count % 16 + 1);
        splice(message, at, bytes.length, bytes);
        break;
    }
    case ADD:
        if (rest)
            message->data[at] += (uint8_t)count;
        break;
    case INSERT:
        splice(message, at, 0, read_some(edits, count));
        break;
    case ERASE:
        splice(message, at, count, nothing);
        break;
    case TRUNCATE:
        splice(message, count % 2 ? at : 0, SIZE_MAX, nothing);
        break;
    case REPLACE:
        splice(message, 0, SIZE_MAX, read_some(edits, count));
        break;
    case SET_EXTREME:
        set_extreme(message, at & ~(size_t)(count / 16 % 2 ? 0 : 3), count);
        break;
    default:
        splice(message, at, 0, (struct kvf_bytes){message->data + at, min_u64(count * 8, rest)});
    }
}

struct writer tamper(struct tamperer *tamperer, struct kvf_bytes message)
{
    struct writer result = {.data = malloc(1)};
    require(result.data);
    splice(&result, 0, 0, message);
    for (; tamperer->action != NO_ACTION && !tamperer->messages_to_pass; read_action(tamperer))
        edit(&result, tamperer->action, &tamperer->edits);
    tamperer->messages_to_pass -= tamperer->messages_to_pass > 0;
    return result;
}

struct writer tamper_with_text(struct tamperer *tamperer, const char *text)
{
    struct writer result = tamper(tamperer, (struct kvf_bytes){text, strlen(text)});
    splice(&result, result.length, 0, (struct kvf_bytes){"", 1});
    result.length--;
    return result;
}
