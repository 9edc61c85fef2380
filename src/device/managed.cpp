#include "device/managed.h"

#include "device/qp.h"

namespace softhca::device {

void ManagedQps::connect(uint32_t qp_num, const ManagedConnection& connection) {
  const std::lock_guard lock(mutex_);
  const auto found = qps_.find(qp_num);
  os::require(found != qps_.end(), EINVAL);
  found->second->connect(connection);
}

void ManagedQps::terminate(uint32_t qp_num) {
  const std::lock_guard lock(mutex_);
  if (const auto found = qps_.find(qp_num); found != qps_.end()) found->second->fail();
}

bool ManagedQps::can_connect(uint32_t qp_num) {
  const std::lock_guard lock(mutex_);
  const auto found = qps_.find(qp_num);
  return found != qps_.end() && found->second->state() <= IBV_QPS_INIT;
}

bool ManagedQps::is_connected(uint32_t qp_num) {
  const std::lock_guard lock(mutex_);
  const auto found = qps_.find(qp_num);
  return found != qps_.end() && found->second->state() == IBV_QPS_RTS;
}

void ManagedQps::add(QueuePair& qp) {
  const std::lock_guard lock(mutex_);
  qps_.emplace(qp.qp_base.qp_num, &qp);
}

void ManagedQps::remove(QueuePair& qp) {
  const std::lock_guard lock(mutex_);
  qps_.erase(qp.qp_base.qp_num);
}

}  // namespace softhca::device
