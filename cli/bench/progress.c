#include "bench/progress.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "bench/channel.h"
#include "bench/util.h"

#define BAR "####################"
#define BAR_WIDTH ((int)sizeof BAR - 1)
#define REDRAW_MS 200

/* The cursor rests at the start of the line, so that an error is written over the bar. */
static void *draw(void *argument)
{
    const struct progress *progress = argument;
    int width;
    do {
        double done = progress->fraction_done(progress->context);
        width = fprintf(stderr, "row %" PRIu64 "/%" PRIu64 " [%-*.*s] %3d%%\r", progress->row,
                        progress->row_count, BAR_WIDTH, (int)(done * BAR_WIDTH), BAR,
                        (int)(done * 100));
    } while (!channel_is_ready(progress->stop_fd, REDRAW_MS));
    fprintf(stderr, "%*s\r", width, "");
    return NULL;
}

void progress_show(struct progress *progress)
{
    progress->stop_fd = isatty(STDERR_FILENO) ? eventfd(0, EFD_CLOEXEC) : -1;
    progress->is_shown = progress->stop_fd >= 0;
    if (progress->is_shown)
        progress->thread = start_thread(draw, progress);
}

void progress_hide(struct progress *progress)
{
    if (!progress->is_shown)
        return;
    eventfd_write(progress->stop_fd, 1);
    pthread_join(progress->thread, NULL);
    close(progress->stop_fd);
}
