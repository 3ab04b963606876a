#include <jansson.h>
#include <stdlib.h>

#include "bench/json/module.h"

/* JSON holds only Unicode, and a path may be any bytes. */
static json_t *encode_text(const char *text)
{
    json_t *string = json_string(text);
    char *ascii = string ? NULL : strdup(text);
    if (!ascii)
        return string;
    for (char *at = ascii; *at; at++) {
        if ((unsigned char)*at > 0x7f)
            *at = '?';
    }
    string = json_string(ascii);
    free(ascii);
    return string;
}

static json_t *encode_field(const struct field *field)
{
    if (field->is_blank)
        return json_null();
    if (field->kind == FIELD_TEXT)
        return encode_text(field->text);
    if (field->kind == FIELD_REAL)
        return json_real(field->real);
    return field->kind == FIELD_BOOLEAN ? json_boolean(field->count)
                                        : json_integer((json_int_t)field->count);
}

static char *format_records(const struct record *records, size_t count)
{
    json_t *array = json_array();
    int errors = 0;
    for (const struct record *record = records; record < records + count; record++) {
        json_t *object = json_object();
        for (size_t i = 0; i < record->count; i++)
            errors |= json_object_set_new(object, record->fields[i].key,
                                          encode_field(&record->fields[i]));
        errors |= json_array_append_new(array, object);
    }
    char *text = errors ? NULL : json_dumps(array, JSON_INDENT(2) | JSON_REAL_PRECISION(9));
    json_decref(array);
    return text;
}

const struct json_module kvf_bench_json_1 = {model_read, format_records};
