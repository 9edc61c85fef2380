#pragma once

#include <span>
#include <vector>

#include "device/send_queue.h"

namespace softhca::device {

// Turns the calls of the ibv_wr_* API into requests for a send queue. A request is staged when the next begins.
class WrBuilder {
 public:
  WrBuilder(const ibv_qp_ex& qp, SendQueue& queue);

  void reset();
  // Takes the id and the flags from the QP's public fields. The caller fills in what the opcode needs.
  ibv_send_wr& begin(ibv_wr_opcode opcode);
  [[nodiscard]] ibv_send_wr& current() { return request_; }
  void set_sges(std::span<const ibv_sge> sges);
  void set_inline(std::span<const ibv_data_buf> buffers);
  void refuse(int error) { error_ = error_ != 0 ? error_ : error; }

  // Stages the last request. Returns the batch's first error, or 0.
  int finish();

 private:
  const ibv_qp_ex& qp_;
  SendQueue& queue_;
  ibv_send_wr request_{};
  bool building_ = false;
  int error_ = 0;
  // The program may reuse what it passed as soon as the call returns.
  std::vector<ibv_sge> sges_;
  std::vector<std::byte> inline_data_;
};

}  // namespace softhca::device
