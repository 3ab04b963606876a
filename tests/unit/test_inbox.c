#include "conn/inbox.h"
#include "support/testing.h"
#include "sys/poller.h"

#include <poll.h>

static bool is_readable(int fd)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) == 1;
}

static void clearing_in_the_middle_of_raising_does_not_leave_the_descriptor_stuck(void **state)
{
    (void)state;
    struct inbox inbox;
    inbox_init(&inbox);
    expect_ok(event_open(&inbox.event_fd));
    inbox.event_wanted = true;

    /* The two steps of inbox_raise_event(), with another thread's call between them. */
    inbox.event_raised = true;
    inbox_clear_event(&inbox);
    event_raise(inbox.event_fd);

    inbox_clear_event(&inbox);
    assert_false(is_readable(inbox.event_fd));
    inbox_raise_event(&inbox);
    assert_true(is_readable(inbox.event_fd));
    inbox_destroy(&inbox);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(clearing_in_the_middle_of_raising_does_not_leave_the_descriptor_stuck),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
