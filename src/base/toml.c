#include "base/toml.h"

#include "base/error.h"

#include <ctype.h>
#include <stdlib.h>

#define LINE_ENDS "\r\n"
#define MALFORMED(...) KVF_FAIL(KVF_ERR_INVALID, __VA_ARGS__)

static bool take(struct toml *toml, const char *text)
{
    if (strncmp(toml->at, text, strlen(text)) != 0)
        return false;
    toml->at += strlen(text);
    return true;
}

static bool take_line_end(struct toml *toml)
{
    bool taken = take(toml, "\r\n") || take(toml, "\n") || take(toml, "\r");
    toml->line += taken;
    return taken;
}

static void skip_blanks(struct toml *toml)
{
    /* Text that was copied from a web page brings no-break spaces, and each of several files
     * that were joined its byte order mark. */
    while (take(toml, " ") || take(toml, "\t") || take(toml, "\xC2\xA0") ||
           take(toml, "\xEF\xBB\xBF")) {
    }
}

static void skip_comment(struct toml *toml)
{
    skip_blanks(toml);
    if (*toml->at == '#')
        toml->at += strcspn(toml->at, LINE_ENDS);
}

static void skip_empty_lines(struct toml *toml)
{
    do {
        skip_comment(toml);
    } while (take_line_end(toml));
}

static kvf_status unexpected(const struct toml *toml, const char *wanted)
{
    int length = (int)strcspn(toml->at, LINE_ENDS);
    if (!length)
        return MALFORMED("expected %s before the end of the line", wanted);
    return MALFORMED("expected %s, but found '%.*s'", wanted, length < 40 ? length : 40, toml->at);
}

static kvf_status read_code_point(struct toml *toml, size_t digits)
{
    char hex[9] = "";
    if (strspn(toml->at, "0123456789abcdefABCDEF") < digits)
        return unexpected(toml, "hexadecimal digits");
    unsigned long code = strtoul(memcpy(hex, toml->at, digits), NULL, 16);
    if (!code || code > 0x10FFFF)
        return MALFORMED("U+%s cannot be part of a value", hex);
    toml->at += digits;

    unsigned more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    uint8_t byte = (uint8_t)(more ? 0xFF80U >> more | code >> 6 * more : code);
    write_raw(&toml->value, &byte, 1);
    while (more--) {
        byte = 0x80 | (code >> 6 * more & 0x3F);
        write_raw(&toml->value, &byte, 1);
    }
    return KVF_OK;
}

static kvf_status read_escape(struct toml *toml, bool multiline)
{
    static const char names[] = "btnfr\"\\";
    const char *name = *toml->at ? strchr(names, *toml->at) : NULL;
    if (name) {
        write_raw(&toml->value, &"\b\t\n\f\r\"\\"[name - names], 1);
        toml->at++;
        return KVF_OK;
    }
    if (take(toml, "u") || take(toml, "U"))
        return read_code_point(toml, toml->at[-1] == 'u' ? 4 : 8);
    if (!multiline || !isspace((unsigned char)*toml->at))
        return MALFORMED("\\%.1s is no escape; write \\\\, or use single quotes", toml->at);
    do {
        skip_blanks(toml);
    } while (take_line_end(toml));
    return KVF_OK;
}

static kvf_status read_string(struct toml *toml)
{
    const char *quotes = *toml->at == '"' ? "\"\"\"" : "'''";
    bool multiline = take(toml, quotes);
    if (multiline) {
        take_line_end(toml);
    } else {
        quotes += 2;
        toml->at++;
    }
    /* Of four quotes in a row, the first belongs to the text. */
    while ((multiline && strspn(toml->at, quotes) > 3) || !take(toml, quotes)) {
        kvf_status status = KVF_OK;
        if (!*toml->at || (!multiline && strchr(LINE_ENDS, *toml->at))) {
            toml->line = multiline ? toml->entry_line : toml->line;
            status = MALFORMED("the closing %s is missing", quotes);
        } else if (take_line_end(toml)) {
            write_raw(&toml->value, "\n", 1);
        } else if (*quotes == '"' && take(toml, "\\")) {
            status = read_escape(toml, multiline);
        } else {
            write_raw(&toml->value, toml->at++, 1);
        }
        if (status)
            return status;
    }
    return KVF_OK;
}

static kvf_status read_bare(struct toml *toml, const char *ends)
{
    size_t length = strcspn(toml->at, ends);
    while (length && isblank((unsigned char)toml->at[length - 1]))
        length--;
    if (!length)
        return unexpected(toml, "a value");
    for (size_t i = 0; i < length; i++) {
        if (toml->at[i] == '$')
            return MALFORMED("variables are not expanded here; write the value out");
        if ((unsigned char)toml->at[i] > '~' || strchr("\"';", toml->at[i]))
            return unexpected(toml, "a value in straight quotes");
    }
    write_raw(&toml->value, toml->at, length);
    toml->at += length;
    return KVF_OK;
}

static bool at_quote(const struct toml *toml)
{
    return *toml->at == '"' || *toml->at == '\'';
}

/* Arrays and inline tables, however they nest, become one flat list. */
static kvf_status read_list(struct toml *toml)
{
    size_t depth = 0;
    kvf_status status = KVF_OK;
    do {
        skip_empty_lines(toml);
        if (!*toml->at) {
            toml->line = toml->entry_line;
            return MALFORMED("the closing bracket is missing");
        }
        if (strchr("[{]},=", *toml->at)) {
            depth += *toml->at == '[' || *toml->at == '{';
            depth -= *toml->at == ']' || *toml->at == '}';
            toml->at++;
            continue;
        }
        write_raw(&toml->value, ",", toml->value.length ? 1 : 0);
        status = at_quote(toml) ? read_string(toml) : read_bare(toml, "#[{]},=" LINE_ENDS);
    } while (depth && !status);
    return status;
}

static kvf_status read_key(struct toml *toml, struct word *key)
{
    const char *start = toml->at;
    const char *end = NULL;
    do {
        skip_blanks(toml);
        const char *part = toml->at;
        kvf_status status = at_quote(toml) ? read_string(toml) : KVF_OK;
        if (status)
            return status;
        while (isalnum((unsigned char)*toml->at) || *toml->at == '_' || *toml->at == '-')
            toml->at++;
        if (toml->at == part)
            return unexpected(toml, "a name");
        end = toml->at;
        skip_blanks(toml);
    } while (take(toml, "."));
    bool quoted = (*start == '"' || *start == '\'') && end[-1] == *start;
    *key = (struct word){start + quoted, (int)(end - start) - 2 * quoted};
    return KVF_OK;
}

static kvf_status read_table_header(struct toml *toml)
{
    const char *closing = take(toml, "[") ? "]]" : "]";
    skip_blanks(toml);
    kvf_status status = read_key(toml, &toml->table);
    return status || take(toml, closing) ? status : unexpected(toml, "a closing bracket");
}

static kvf_status read_entry(struct toml *toml)
{
    if (strncmp(toml->at, "export ", 7) == 0 && isalpha((unsigned char)toml->at[7]))
        toml->at += 7;
    kvf_status status = read_key(toml, &toml->key);
    if (status)
        return status;
    if (!take(toml, "="))
        return unexpected(toml, "= after the name");
    skip_blanks(toml);
    toml->value.length = 0;
    if (at_quote(toml))
        status = read_string(toml);
    else if (*toml->at == '[' || *toml->at == '{')
        status = read_list(toml);
    else
        status = read_bare(toml, "#" LINE_ENDS);
    write_raw(&toml->value, "", 1);
    return toml->value.failed ? FAIL_NO_MEMORY("a setting") : status;
}

kvf_status toml_next(struct toml *toml)
{
    for (;;) {
        skip_empty_lines(toml);
        if (!*toml->at)
            return KVF_IN_PROGRESS;
        toml->entry_line = toml->line;
        bool is_header = take(toml, "[");
        kvf_status status = is_header ? read_table_header(toml) : read_entry(toml);
        skip_comment(toml);
        if (!status && *toml->at && !strchr(LINE_ENDS, *toml->at))
            status = unexpected(toml, "the end of the line");
        if (status || !is_header)
            return status;
    }
}
