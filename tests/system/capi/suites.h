#ifndef KVF_TESTS_CAPI_SUITES_H
#define KVF_TESTS_CAPI_SUITES_H

/* Each returns how many of its tests failed. */
int run_containers(void);
int run_backends(void);
int run_metadata(void);
int run_transfers(void);
int run_notifications(void);

#endif
