#include "bench/report.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "bench/json/module.h"

static void print_title(const struct flags *flags)
{
    printf("kvferry %s: %s over %s, %s initiator, %s target, %" PRIu64
           " thread(s), consistency check %s",
           kvf_version(), flags->op_type, flags->backend, flags->initiator_seg_type,
           flags->target_seg_type, flags->num_threads, flags->check_consistency ? "on" : "off");
    if (flow_count(flags) > 1)
        printf(", %s %s from %" PRIu64 " to %" PRIu64 " device(s)", flags->scheme, flags->mode,
               flags->num_initiator_dev, flags->num_target_dev);
    if (flags->scattered)
        fputs(", scattered blocks", stdout);
    if (*flags->model_summary)
        printf("; %s", flags->model_summary);
    if (flags->output == FORMAT_TABLE && !flags_name_storage(flags) && !flags_name_vram(flags))
        fputs("; --format=wide adds the machine's limit", stdout);
    puts("\n");
}

static void print_table_heading(const struct record *record)
{
    int width = 0;
    for (const struct field *field = record->fields; field < record->fields + record->count;
         field++)
        width += field->heading ? printf("%-*s", field->width, field->heading) : 0;
    putchar('\n');
    while (width-- > 0)
        putchar('-');
    putchar('\n');
}

static void print_table_row(const struct record *record)
{
    for (const struct field *field = record->fields; field < record->fields + record->count;
         field++) {
        if (!field->heading)
            continue;
        if (field->is_blank)
            printf("%-*s", field->width, "-");
        else if (field->kind == FIELD_TEXT)
            printf("%-*s", field->width, field->text);
        else if (field->kind == FIELD_REAL)
            printf("%-*.*f ", field->width - 1, field->decimals, field->real);
        else
            printf("%-*" PRIu64 " ", field->width - 1, field->count);
    }
    putchar('\n');
}

static void print_csv_text(const char *text)
{
    putchar('"');
    /* A spreadsheet would take such text for a formula. */
    if (strspn(text + strspn(text, " "), "=+-@\t\r\n") > 0)
        putchar('\'');
    for (; *text; text++) {
        if (*text == '"')
            putchar('"');
        putchar(*text);
    }
    putchar('"');
}

static void print_csv_value(const struct field *field)
{
    if (field->kind == FIELD_TEXT)
        print_csv_text(field->text);
    else if (field->kind == FIELD_REAL)
        printf("%.9g", field->real);
    else if (field->kind == FIELD_BOOLEAN)
        fputs(field->count ? "true" : "false", stdout);
    else
        printf("%" PRIu64, field->count);
}

static void print_csv_row(const struct record *record, bool is_heading)
{
    for (size_t i = 0; i < record->count; i++) {
        if (is_heading)
            fputs(record->fields[i].key, stdout);
        else if (!record->fields[i].is_blank)
            print_csv_value(&record->fields[i]);
        putchar(i + 1 < record->count ? ',' : '\n');
    }
}

void report_begin(struct report *report)
{
    const struct flags *flags = report->flags;
    struct record empty =
        record_create(flags, &(struct row){0}, &(struct measurement){0}, 1, (struct limit){0});
    if (flags->output == FORMAT_JSON) {
        report->records = allocate(sweep_row_count(flags), sizeof *report->records);
    } else if (flags->output == FORMAT_CSV) {
        print_csv_row(&empty, true);
    } else {
        print_title(flags);
        print_table_heading(&empty);
    }
    flush_output();
}

void report_row(struct report *report, const struct row *row, const struct measurement *all,
                size_t ranks, struct limit limit)
{
    struct record record = record_create(report->flags, row, all, ranks, limit);
    if (report->flags->output == FORMAT_JSON)
        report->records[report->count++] = record;
    else if (report->flags->output == FORMAT_CSV)
        print_csv_row(&record, false);
    else
        print_table_row(&record);
    flush_output();
}

void report_end(struct report *report)
{
    if (report->flags->output != FORMAT_JSON)
        return;
    char *text = json_module_load("--format json")->format_records(report->records, report->count);
    if (!text)
        fail("out of memory for the results");
    puts(text);
    flush_output();
    free(text);
    free(report->records);
}
