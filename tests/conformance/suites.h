/* Each runs a group of tests on pair_setup, and returns how many failed. */
#ifndef KVF_TESTS_SUITES_H
#define KVF_TESTS_SUITES_H

int test_transfers(void);
int test_registration(void);
int test_notifications(void);
int test_faults(void);
int test_allocated(void);
int test_gpu(void);
int test_storage(void);

#endif
