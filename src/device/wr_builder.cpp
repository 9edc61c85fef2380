#include "device/wr_builder.h"

namespace softhca::device {

WrBuilder::WrBuilder(const ibv_qp_ex& qp, SendQueue& queue)
    : qp_(qp), queue_(queue), sges_(std::max(queue.cap().max_send_sge, 1U)), inline_data_(queue.cap().max_inline_data) {
  request_.sg_list = sges_.data();
}

void WrBuilder::reset() {
  building_ = false;
  error_ = 0;
}

ibv_send_wr& WrBuilder::begin(ibv_wr_opcode opcode) {
  finish();
  building_ = true;
  request_.wr_id = qp_.wr_id;
  request_.num_sge = 0;
  request_.opcode = opcode;
  request_.send_flags = qp_.wr_flags & ~IBV_SEND_INLINE;
  request_.wr.ud.ah = nullptr;
  request_.qp_type.xrc.remote_srqn = 0;
  return request_;
}

// Here and below, what exceeds the grant is counted and not copied. The queue then refuses the request unread.
void WrBuilder::set_sges(std::span<const ibv_sge> sges) {
  request_.num_sge = static_cast<int>(std::min(sges.size(), sges_.size() + 1));
  for (size_t i = 0; i < std::min(sges.size(), sges_.size()); ++i) sges_[i] = sges[i];
}

void WrBuilder::set_inline(std::span<const ibv_data_buf> buffers) {
  size_t length = 0;
  for (const ibv_data_buf& buffer : buffers) {
    if (buffer.length > inline_data_.size() - length) {
      length = inline_data_.size() + 1;
      break;
    }
    std::copy_n(static_cast<const std::byte*>(buffer.addr), buffer.length, inline_data_.data() + length);
    length += buffer.length;
  }
  sges_[0] = {os::address_of(inline_data_.data()), static_cast<uint32_t>(length)};
  request_.num_sge = length == 0 ? 0 : 1;
  request_.send_flags |= IBV_SEND_INLINE;
}

int WrBuilder::finish() {
  if (std::exchange(building_, false) && error_ == 0) error_ = queue_.stage(request_);
  return error_;
}

}  // namespace softhca::device
