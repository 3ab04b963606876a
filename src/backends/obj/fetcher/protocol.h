/* What OBJ and the program that fetches its credentials tell each other.
 *
 * The arguments are those of `enum fetcher_argument`, and then of `enum step_argument` for each
 * step. The first step gives credentials, and each later one assumes a role with them. An argument
 * that has no value is empty. Secrets go in the environment, which other users cannot read.
 *
 * Standard output is a socket. The answer is the fields of `enum answer_field`, each with its
 * terminator, or an error's text without one. When the other end is shut or closed, the program
 * ends, with all that it has started. */
#ifndef KVF_BACKENDS_OBJ_FETCHER_PROTOCOL_H
#define KVF_BACKENDS_OBJ_FETCHER_PROTOCOL_H

#define FETCHER_NAME "kvferry-aws-credentials"
#define FETCHER_TIMEOUT_S 60
#define MAX_ANSWER_BYTES 32768

enum fetcher_argument {
    ARG_PROGRAM,
    ARG_REGION,
    ARG_STS_URL,
    ARG_CA_BUNDLE,
    ARG_STEPS
};

enum step_argument {
    STEP_KIND,        /* one of those below */
    STEP_DESCRIPTION, /* for errors */
    STEP_INPUT,       /* as its kind says */
    STEP_ROLE,
    STEP_SESSION_NAME,
    STEP_SECONDS,
    STEP_ARGUMENTS
};

#define KIND_KEYS "keys"                 /* from AWS_ACCESS_KEY_ID and its companions */
#define KIND_PROCESS "process"           /* the input is a command */
#define KIND_CONTAINER "container"       /* from the AWS_CONTAINER_ variables */
#define KIND_INSTANCE "instance"         /* the input is the metadata service's URL */
#define KIND_WEB_IDENTITY "web-identity" /* the input is the token's file */
#define KIND_ROLE "role"                 /* the input is the external id */

enum answer_field {
    ANSWER_ACCESS_KEY,
    ANSWER_SECRET_KEY,
    ANSWER_SESSION_TOKEN,
    ANSWER_EXPIRY, /* in seconds since 1970 */
    ANSWER_FIELDS
};

#endif
