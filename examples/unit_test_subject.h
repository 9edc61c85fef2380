// The code that unit_test.cpp tests: it sends one message, and after an error reconnects and sends it again.
#pragma once

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

struct Sender* sender_open(void);
void sender_close(struct Sender* sender);
int sender_send(struct Sender* sender);
bool sender_is_done(struct Sender* sender);
int sender_reconnections(const struct Sender* sender);
struct ibv_qp* sender_qp(const struct Sender* sender);

#ifdef __cplusplus
}
#endif
