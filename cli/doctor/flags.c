#include "doctor/flags.h"

#include <ctype.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "doctor/checks.h"
#include "fail.h"

#define DEFAULT_PORT 18600
#define DEFAULT_TIMEOUT_S 5
#define LISTENER_WAIT_S 300
#define CALLER_WAIT_S 10

static const struct option known[] = {
    {"listen", no_argument, NULL, 'l'},
    {"connect", required_argument, NULL, 'c'},
    {"bind", required_argument, NULL, 'a'},
    {"port", required_argument, NULL, 'p'},
    {"wait", required_argument, NULL, 'w'},
    {"timeout", required_argument, NULL, 't'},
    {"backend", required_argument, NULL, 'b'},
    {"only", required_argument, NULL, 'o'},
    {"strict", no_argument, NULL, 's'},
    {"help", no_argument, NULL, 'h'},
    {NULL, 0, NULL, 0},
};

void doctor_flags_print_help(const char *sections)
{
    printf("Usage: kvferry doctor [--listen | --connect HOST] [FLAG...]\n"
           "\n"
           "Finds out why transfers are slow or do not connect, and says what to change. Alone it\n"
           "checks this host and tries its routes. Run it with --listen on one host and with\n"
           "--connect on another to try the routes between them, both ways.\n"
           "\n"
           "  --listen           Wait for one other doctor\n"
           "  --connect HOST     Call the doctor that listens there; HOST:PORT works too\n"
           "  --port N           The listener's port; 0 lets it choose (default %d)\n"
           "  --bind ADDRESS     Listen there (default KVFERRY_LISTEN_ADDRESS). With no address\n"
           "                     and no KVFERRY_SECRET, other hosts are refused\n"
           "  --wait SECONDS     For the other doctor (default %d listening, %d connecting)\n"
           "  --timeout SECONDS  Without progress, after which a transfer fails (default %d)\n"
           "  --backend NAMES    Try only these, with commas (default all network backends)\n"
           "  --only SECTIONS    Of %s\n"
           "  --strict           Let warnings fail too\n"
           "\n"
           "The exit status is 0 if nothing failed, 1 if something did, and 2 for a bad flag.\n",
           DEFAULT_PORT, LISTENER_WAIT_S, CALLER_WAIT_S, DEFAULT_TIMEOUT_S, sections);
}

static char *value_of(const char *flag)
{
    if (!optarg || !*optarg || strncmp(optarg, "--", 2) == 0)
        refuse("%s needs a value", flag);
    return optarg;
}

static int parse_whole(const char *name, const char *text, long min, long max)
{
    char *end;
    long number = strtol(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end || number < min || number > max)
        refuse("%s must be a whole number from %ld to %ld, not '%s'", name, min, max, text);
    return (int)number;
}

/* Takes a name or an address, with or without a port, and IPv6 in brackets too. */
static void parse_host(char *text, struct plan *plan)
{
    char *colon = strrchr(text, ':');
    if (colon && colon > text && (colon == strchr(text, ':') || colon[-1] == ']')) {
        plan->port = parse_whole("the port in --connect", colon + 1, 1, UINT16_MAX);
        *colon = '\0';
    }
    size_t length = strlen(text);
    if (length > 2 && *text == '[' && text[length - 1] == ']') {
        text[length - 1] = '\0';
        text++;
    }
    plan->host = text;
}

static void parse_backends(const char *text, struct plan *plan)
{
    if (strlen(text) >= sizeof plan->backends || !text[strspn(text, ", ")])
        refuse("--backend needs a few names, with commas");
    size_t length = 0;
    for (; *text; text++) {
        if (*text != ' ')
            plan->backends[length++] = (char)toupper((unsigned char)*text);
    }
    plan->backends[length] = '\0';
}

static void check_sections(const char *chosen, const char *sections)
{
    do {
        char name[32];
        size_t length = strcspn(chosen, ",");
        snprintf(name, sizeof name, "%.*s", (int)length, chosen);
        if (!list_has(sections, name + strspn(name, " ")))
            refuse("--only takes some of %s, not '%s'", sections, name);
        chosen += length;
    } while (*chosen++);
}

static void settle_roles(struct doctor_flags *flags, const char *bind)
{
    struct plan *plan = &flags->plan;
    bool meets = plan->listens || plan->host;
    if (plan->listens && plan->host)
        refuse("--listen and --connect are for different hosts");
    if (bind && !plan->listens)
        refuse("--bind needs --listen");
    if (!meets && (plan->port >= 0 || plan->wait_s))
        refuse("--port and --wait need --listen or --connect");
    if (plan->host && plan->port == 0)
        refuse("--connect needs the --port that the listener printed, not 0");
    if (meets && flags->only && !list_has(flags->only, "routes"))
        refuse("--only must include routes with --listen or --connect");
    if (plan->listens)
        plan->host = bind;
    if (plan->port < 0)
        plan->port = DEFAULT_PORT;
    if (!plan->wait_s)
        plan->wait_s = plan->listens ? LISTENER_WAIT_S : CALLER_WAIT_S;
}

struct doctor_flags doctor_flags_parse(int argc, char **argv, const char *sections)
{
    struct doctor_flags flags = {.plan = {.timeout_s = DEFAULT_TIMEOUT_S, .port = -1}};
    const char *bind = NULL;
    /* getopt skips the first argument, which is then the command's name. */
    argc++, argv--;
    for (int at = optind, flag; (flag = getopt_long(argc, argv, "+:", known, NULL)) != -1;
         at = optind) {
        switch (flag) {
        case 'l':
            flags.plan.listens = true;
            break;
        case 'c':
            parse_host(value_of(argv[at]), &flags.plan);
            break;
        case 'a':
            bind = value_of(argv[at]);
            break;
        case 'p':
            flags.plan.port = parse_whole("--port", value_of(argv[at]), 0, UINT16_MAX);
            break;
        case 'w':
            flags.plan.wait_s = parse_whole("--wait", value_of(argv[at]), 1, 86400);
            break;
        case 't':
            flags.plan.timeout_s = parse_whole("--timeout", value_of(argv[at]), 1, 3600);
            break;
        case 'b':
            parse_backends(value_of(argv[at]), &flags.plan);
            break;
        case 'o':
            flags.only = value_of(argv[at]);
            check_sections(flags.only, sections);
            break;
        case 's':
            flags.strict = true;
            break;
        case 'h':
            flags.help = true;
            break;
        case ':':
            refuse("%s needs a value", argv[at]);
        default:
            refuse("%s is not supported; see kvferry doctor --help", argv[at]);
        }
    }
    if (optind < argc)
        refuse("unexpected argument '%s'; see kvferry doctor --help", argv[optind]);
    settle_roles(&flags, bind);
    return flags;
}
