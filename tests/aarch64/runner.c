/* Executed as PROGRAM.qemu, this runs the aarch64 PROGRAM under qemu-user, with no binfmt handler in the kernel.
 *
 * LD_PRELOAD is meant for PROGRAM, and this machine's loader would complain of it on stderr. So the runner is a static
 * program and not a script, and it moves the variable out of qemu's own environment.
 */
#define _GNU_SOURCE
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

int main(int count, char **arguments) {
  const char *own_path = (const char *)getauxval(AT_EXECFN), *preload = getenv("LD_PRELOAD");
  char *command[count + 4], **next = command;
  *next++ = QEMU;
  if (preload) {
    *next++ = "-E";
    if (asprintf(next++, "LD_PRELOAD=%s", preload) < 0) err(127, "asprintf");
    unsetenv("LD_PRELOAD");
  }
  *next++ = strndup(own_path, strlen(own_path) - strlen(".qemu"));
  memcpy(next, arguments + 1, count * sizeof *arguments);
  execv(QEMU, command);
  err(127, QEMU);
}
