// What real hosts do to a preloaded library, each in the middle of a forward pass.
#pragma once

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "llama.h"

namespace atb_speed {
inline std::atomic<int> launchesLeft;
inline void (*plannedMishap)();
// A shell command to wait for just before the mishap.
inline const char *hold;

inline void plan(void (*mishap)()) {
    // The second layer is then running.
    launchesLeft = 20;
    plannedMishap = mishap;
    runtime.afterLaunch = [] {
        if (--launchesLeft != 0) return;
        if (hold && system(hold) != 0) abort();
        plannedMishap();
    };
}

// An operation with tensors that are easy to get wrong. It is executed twice for its one Setup.
inline void runOddOperation() {
    Tensor packed{29, ND, {2, 3}, {0x21, 0x43, 0x65}}, unknown{77, 52, {2}, {1, 2, 3, 4}};
    Tensor lost{FLOAT, ND, {1}, {0, 0, 0, 0}, true}, scalar{INT32, ND, {}, {7, 0, 0, 0}};
    Tensor empty{FLOAT16, ND, {0, 4}, {}}, padded{FLOAT16, FRACTAL_NZ, {1, 1}, {0, 60, 0, 0}};
    Tensor hollow{FLOAT, ND, {5}, {}}, result;
    auto infer = [](Pack &p) { p.out[0]->allocate(INT32, {}); };
    auto launch = [](Pack &p) { *as<int32_t>(p.out[0]) = ++*as<int32_t>(p.in[3]); };
    Operation odd("Odd_Operation", "", {"a", "b", "c", "d", "e", "f", "g"}, {"y"}, "OddKernel", infer, launch);
    odd.setup({{&packed, &unknown, &lost, &scalar, &empty, &padded, &hollow}, {&result}});
    odd.execute();
    odd.execute();
}

inline void forkAndWait(void (*inChild)()) {
    pid_t child = fork();
    if (child == 0) inChild();
    int status = 0;
    if (waitpid(child, &status, 0) != child || status != 0) abort();
}

// False if there is no mishap of that name.
inline bool planMishap(const std::string &name) {
    if (name == "fork") {
        plan([] { forkAndWait([] { runOddOperation(), exit(0); }); });
    } else if (name == "exec") {
        plan([] { execlp("echo", "echo", "replaced", nullptr); });
    } else if (name == "exit") {
        plan([] { std::thread([] { exit(7); }).detach(); });
    } else if (name == "terminate") {
        plan([] { raise(SIGTERM); });
    } else if (name == "handled-signal") {
        struct sigaction action = {};
        action.sa_handler = [](int) { (void)!write(1, "handled\n", 8); };
        sigaction(SIGUSR1, &action, nullptr);
        plan([] { kill(getpid(), SIGUSR1); });
    } else {
        return false;
    }
    return true;
}
}  // namespace atb_speed
