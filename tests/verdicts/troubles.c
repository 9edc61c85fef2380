// Programs that make a record hard to keep, and then have an error finding or, as `fixed`, none. All exit 0.
#include <fcntl.h>
#include <softhca/testing.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "harness.h"

static void request_and_exit(void) {
  POST(.lkey = bug ? 0x7700 : 0);
  finish();
  exit(0);
}

static void set_limit(int resource, rlim_t value) {
  require(setrlimit(resource, &(struct rlimit){value, value}) == 0, "setrlimit");
}

CASE(idle) {}

CASE(plain) {
  CONNECT();
  request_and_exit();
}

CASE(uses_up_descriptors) {
  CONNECT();
  set_limit(RLIMIT_NOFILE, 64);
  while (dup(STDIN_FILENO) >= 0) {
  }
  request_and_exit();
}

CASE(closes_descriptors_and_can_open_none) {
  CONNECT();
  closefrom(3);
  set_limit(RLIMIT_NOFILE, 3);
  request_and_exit();
}

CASE(takes_over_descriptors) {
  CONNECT();
  const int own = open("own", O_WRONLY | O_CREAT, 0600);
  for (int fd = own + 1; fd < 1000; ++fd) dup2(own, fd);
  request_and_exit();
}

CASE(may_not_grow_files) {
  CONNECT();
  set_limit(RLIMIT_FSIZE, 0);
  request_and_exit();
}

// Runs $MEANWHILE first.
CASE(is_disturbed) {
  CONNECT();
  require(system("eval \"$MEANWHILE\"") == 0, "the command");
  request_and_exit();
}

CASE(expects_its_finding) {
  CONNECT();
  POST(.lkey = 0x7700);
  finish();
  softhca_expected_findings();
}
