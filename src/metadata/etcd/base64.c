#include "metadata/etcd/base64.h"

#include <stdlib.h>

static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

json_t *base64_encode(const void *data, size_t length)
{
    const uint8_t *bytes = data;
    char *text = malloc(length / 3 * 4 + 4);
    if (!text)
        return NULL;
    size_t count = 0;
    for (size_t at = 0; at < length; at += 3) {
        uint32_t group = 0;
        for (size_t i = 0; i < 3; i++)
            group = group << 8 | (at + i < length ? bytes[at + i] : 0U);
        for (size_t i = 0; i < 4; i++)
            text[count++] = (char)(at + i <= length ? digits[group >> (18 - 6 * i) & 63] : '=');
    }
    json_t *string = json_stringn_nocheck(text, count);
    free(text);
    return string;
}

bool base64_decode(const json_t *string, struct writer *bytes)
{
    const char *text = json_string_value(string);
    if (!text)
        return false;
    uint32_t group = 0;
    for (unsigned bits = 0; *text && *text != '='; text++) {
        const char *digit = strchr(digits, *text);
        if (!digit)
            return false;
        group = group << 6 | (uint32_t)(digit - digits);
        bits += 6;
        if (bits >= 8) {
            bits -= 8;
            write_raw(bytes, &(uint8_t){(uint8_t)(group >> bits)}, 1);
        }
    }
    return !bytes->failed;
}
