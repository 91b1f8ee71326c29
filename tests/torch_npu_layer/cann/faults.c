/* STAND_IN_FAULTS holds faults as POINT:ACTION[@CARD], with commas between them.
 *
 * docs/torch-npu.md lists the points and actions. No error text comes from here: what the tests
 * read is what torch_npu itself makes of a code.
 */
#include "stand_in.h"

static const char *const POINTS[] = {"open",     "copy", "peer-copy", "operator",
                                     "prefetch", "wait", "ipc",       "all-reduce"};

static struct {
    char point[32], action[32];
    int card;
} faults[16];
static int fault_count;
static _Atomic aclError late_errors[MAX_CARDS];
static atomic_bool stuck;

static bool is_point(const char *name) {
    for (size_t i = 0; i < sizeof POINTS / sizeof *POINTS; i++)
        if (!strcmp(name, POINTS[i])) return true;
    return false;
}

static void read_faults(void) {
    char *rest = strdup(setting("STAND_IN_FAULTS", ""));
    for (char *text; (text = strtok_r(rest, ",", &rest));) {
        if (fault_count == sizeof faults / sizeof *faults) give_up("too many faults");
        typeof(*faults) *fault = &faults[fault_count++];
        fault->card = NO_CARD;
        int parts = sscanf(text, " %31[^:]:%31[^@]@%d", fault->point, fault->action, &fault->card);
        if (parts != (strchr(text, '@') ? 3 : 2) || !is_point(fault->point))
            give_up("STAND_IN_FAULTS: '%s' is not POINT:ACTION[@CARD]", text);
    }
}

static Fault act(const char *action, int card) {
    aclError code;
    if (!strcmp(action, "abort")) abort();
    while (!strcmp(action, "hang")) pause();
    if (!strcmp(action, "nothing")) return (Fault){true, ACL_SUCCESS};
    if (sscanf(action, "late-%d", &code) == 1) {
        late_errors[card] = code;
        return (Fault){true, ACL_SUCCESS};
    }
    if (sscanf(action, "stuck-%d", &code) == 1) {
        stuck = true;
        sleep(1); /* By then the caller has queued its work and is waiting, as for a dead link. */
        return (Fault){true, code};
    }
    if (sscanf(action, "%d", &code) == 1) return (Fault){true, code};
    give_up("STAND_IN_FAULTS: unknown action '%s'", action);
}

Fault fault_at(const char *point, int card) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_faults);
    for (int i = 0; card != NO_CARD && i < fault_count; i++)
        if (!strcmp(faults[i].point, point) && (faults[i].card == NO_CARD || faults[i].card == card))
            return act(faults[i].action, card);
    return (Fault){false, ACL_SUCCESS};
}

aclError synchronised(int card) {
    while (stuck) pause();
    return late_errors[card];
}
