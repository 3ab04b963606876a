/* Reads small text files, such as those of sysfs and /proc. This header stands alone, so plugins
 * and the command use it too. */
#ifndef KVF_BASE_TEXT_FILE_H
#define KVF_BASE_TEXT_FILE_H

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

/* Reads up to size - 1 bytes, terminates them and returns their count. On failure it returns -1,
 * sets errno and leaves the text empty. */
__attribute__((format(printf, 3, 4))) static inline ssize_t
read_text_file(char *text, size_t size, const char *path_format, ...)
{
    char path[PATH_MAX];
    va_list arguments;
    va_start(arguments, path_format);
    vsnprintf(path, sizeof path, path_format, arguments);
    va_end(arguments);

    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = 0;
    ssize_t got = -1;
    while (fd >= 0 && (got = read(fd, text + length, size - 1 - (size_t)length)) > 0)
        length += got;
    int error = errno;
    if (fd >= 0)
        close(fd);
    errno = error;
    text[got < 0 ? 0 : length] = '\0';
    return got < 0 ? -1 : length;
}

#endif
