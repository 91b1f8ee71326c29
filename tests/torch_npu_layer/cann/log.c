/* CANN's log, which torch_npu writes to as well. When a queued copy fails, its code appears
 * nowhere else: not in an exception, and not on stderr.
 */
#include "stand_in.h"

#include <limits.h>
#include <stdarg.h>
#include <sys/stat.h>

static FILE *open_log(const char *folder) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/debug/plog/plog-%d.log", folder, getpid());
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    return fopen(path, "ae");
}

void aclAppLog(aclLogLevel level, const char *function, const char *source, uint32_t line,
               const char *format, ...) {
    const char *folder = getenv("ASCEND_PROCESS_LOG_PATH");
    FILE *log = folder && level == ACL_ERROR ? open_log(folder) : NULL;
    if (!log) return;
    va_list arguments;
    va_start(arguments, format);
    fprintf(log, "[ERROR] APP(%d,python): [%s:%u] %s: ", getpid(), source, line, function);
    vfprintf(log, format, arguments);
    fputc('\n', log);
    va_end(arguments);
    fclose(log);
}
