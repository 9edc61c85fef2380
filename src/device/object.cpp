#include "device/object.h"

#include "device/context.h"

namespace softhca::device {

void Object::retract_events(pthread_mutex_t& mutex, pthread_cond_t& acknowledgement, const uint32_t& acknowledged) {
  owner_.events().retract(*this);
  await_acknowledgements(mutex, acknowledgement, acknowledged, events_delivered_);
}

// The stock ibv_ack_async_event and ibv_ack_cq_events count under this mutex, which is in the public struct.
void Object::await_acknowledgements(pthread_mutex_t& mutex, pthread_cond_t& acknowledgement,
                                    const uint32_t& acknowledged, uint32_t delivered) const {
  if (owner_.is_closing()) return;
  pthread_mutex_lock(&mutex);
  while (acknowledged != delivered) pthread_cond_wait(&acknowledgement, &mutex);
  pthread_mutex_unlock(&mutex);
}

}  // namespace softhca::device
