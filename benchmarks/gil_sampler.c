/* Asks, many times a second, whether the one running thread holds Python's GIL. */
#define _XOPEN_SOURCE 700
#include <signal.h>
#include <stddef.h>
#include <sys/time.h>

int PyGILState_Check(void);

static volatile long held;

static void sample(int signal_number) {
    (void)signal_number;
    held += PyGILState_Check() != 0;
}

/* An interval of 0 stops. Returns how many samples have found the GIL held so far. */
long sample_every(long microseconds) {
    struct sigaction action = {.sa_handler = sample, .sa_flags = SA_RESTART};
    struct itimerval timer = {{0, microseconds}, {0, microseconds}};
    sigaction(SIGALRM, &action, NULL);
    setitimer(ITIMER_REAL, &timer, NULL);
    return held;
}
